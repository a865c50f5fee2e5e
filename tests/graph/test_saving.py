import dataclasses
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import jaxflow as jf
from jaxflow.core.storage import load_arrays, save_arrays

X = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)
PARAMS = {"layers": [{"w": np.arange(6, dtype=np.float32).reshape(3, 2) / 10}], "shift": np.float32(0.5)}


def close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6), actual, expected)


def linear():
    return jf.Model(lambda p, x: x @ p["layers"][0]["w"] + p["shift"], jax.tree.map(jnp.asarray, PARAMS))


def noisy():
    def apply(params, state, x, *, key, training):
        if training:
            state = {
                "mean": 0.9 * state["mean"] + 0.1 * x.mean(0),
                "key": jax.random.fold_in(state["key"], 1),
            }
            x = x * jax.random.bernoulli(key, 0.8, x.shape)
        return (x - state["mean"][None]) @ params, state

    return jf.Model.stateful(apply, jnp.ones((3, 2)), {"mean": jnp.zeros(3), "key": jax.random.key(3)})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "linear.jf"
    jf.save(linear(), path, X[:1], class_names=["no", "yes"], metadata={"note": [1, 2]})
    return path


@pytest.fixture
def reloaded(tmp_path):
    def reload(model, *example, **options):
        jf.save(model, tmp_path / "model.jf", *example, **options)
        return jf.load(tmp_path / "model.jf")

    return reload


def rewritten(saved, path, change):
    stored = load_arrays(saved, "model", 1)
    change(stored.info, stored.arrays)
    save_arrays(path, "model", 1, stored.info, stored.arrays)
    return path


def test_any_batch_size_and_what_was_saved_beside_it(saved):
    model = jf.load(saved)
    for count in (1, 5, 12):
        close(model(X[:count]), linear()(X[:count]))
    close(model.params, PARAMS)
    assert (model.class_names, model.metadata, model.preprocessing) == (["no", "yes"], {"note": [1, 2]}, None)
    assert model.input_spec == jf.Spec((None, 3), "float32")
    with pytest.raises(jf.DataError, match=r"shape \(None, 3\)"):
        model(X[:, :2])


def test_the_file_is_safetensors_for_every_platform_and_names_no_source_file(saved):
    arrays = safetensors.numpy.load_file(saved)
    close(arrays["params/layers/0/w"], PARAMS["layers"][0]["w"])
    exported = jax.export.deserialize(bytearray(arrays["program/inference"]))
    assert set(exported.platforms) == {"cpu", "cuda", "rocm", "tpu"}
    assert b".py" not in saved.read_bytes()


def test_transformations(saved):
    def under(model):
        total = lambda model, x: (model(x) ** 2).sum()  # noqa: E731
        stacked = X.reshape(3, 4, 3)
        return [
            jax.vmap(model)(stacked),
            jax.jit(jax.grad(total))(model, X).params,
            jax.vmap(jax.grad(total), (None, 0))(model, stacked).params,
            jax.grad(lambda x: jax.vmap(model)(x).sum())(stacked),
            jf.Dataset.from_tensor_slices(X).map(lambda x: model(x[None])[0]).to_arrays(),
        ]

    close(under(jf.load(saved)), under(linear()))


@pytest.mark.parametrize("make", [linear, noisy])
def test_it_trains_and_evaluates_like_the_original(make, reloaded):
    trainer, data = jf.Trainer(optax.sgd(0.1), optax.l2_loss), (X, X[:, :2])
    runs = [
        trainer.fit(m, data, batch_size=5, epochs=2, seed=0, verbose=0) for m in (make(), reloaded(make(), X))
    ]
    close(runs[1].history, runs[0].history)
    again = reloaded(runs[1].model)
    close(again.predict(X, batch_size=5), runs[0].model(X))
    close(trainer.evaluate(again, data, verbose=0), trainer.evaluate(runs[0].model, data, verbose=0))


def test_saving_again_keeps_the_class_names(saved, reloaded):
    assert reloaded(jf.load(saved)).class_names == ["no", "yes"]


def test_a_function_keeps_its_names_and_needs(reloaded):
    spec = jf.Spec((None, None), "float32")
    scale = np.full((1, 1), 2, np.float32)
    f = reloaded(jf.trace(lambda y, x: {"double": x * scale, "sum": x + y}, spec, spec))
    assert (list(f.inputs), f.outputs) == (["y", "x"], ("double", "sum"))
    close(f.run({"x": X[:2]}, "double"), 2 * X[:2])
    close(f(X.T, x=X.T)["sum"], 2 * X.T)


def test_own_pytree_types_become_dicts(reloaded):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Weights:
        scale: jax.Array
        offset: jax.Array

    class Pair(NamedTuple):
        text: jf.Padded
        extra: jax.Array

    def apply(weights, x):
        return Pair((x.text.data * x.text.mask).sum(1) * weights.scale + weights.offset, x.extra)

    x = Pair(jf.Padded(np.ones((2, 3), np.float32), np.array([1, 3])), np.array([7, 8]))
    model = reloaded(jf.Model(apply, Weights(jnp.bfloat16(2), jnp.float32(1))), x)
    assert model.params == {"scale": 2, "offset": 1}
    close(model(x), {"text": np.array([3, 7]), "extra": np.array([7, 8])})


def test_a_dataset_as_the_example_and_fitted_preprocessing(reloaded):
    layers = {
        "numbers": jf.preprocessing.Normalization().adapt(X),
        "words": jf.preprocessing.StringLookup().adapt(["b", "a", "b"]),
    }
    batches = jf.Dataset.from_tensor_slices(X, X[:, 0]).batch(4)
    model = reloaded(linear(), batches, preprocessing=layers)
    close(model(model.preprocessing["numbers"](X)), linear()((X - X.mean(0)) / X.std(0)))
    close(model.preprocessing["words"](["a", "b", "c"]), layers["words"](["a", "b", "c"]))


def test_numeric_custom_calls_are_allowed(reloaded):
    def apply(w, x):
        return jax.lax.top_k(jax.nn.gelu(x @ jnp.linalg.inv(w), approximate=False), 2)[0]

    model = jf.Model(apply, jnp.eye(3) + 0.1)
    close(reloaded(model, X)(X), model(X))


def test_a_program_without_a_gradient_predicts_and_says_so(reloaded):
    model = reloaded(
        jf.Model(lambda w, x: jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x * w, x), 2.0), X
    )
    assert model(np.ones((1, 3), np.float32)).sum() == 12
    with pytest.raises(jf.UsageError, match="holds no gradient"):
        jax.grad(lambda model: model(X).sum())(model)


def test_what_cannot_be_saved(tmp_path):
    def chatty(w, x):
        jax.debug.print("{}", x)
        return x

    path = tmp_path / "model.jf"
    for arguments, options, message in [
        ((linear(), path), {}, "needs an example"),
        ((PARAMS, path, X), {}, "jf.Model or a jf.Function"),
        ((jf.Model(chatty, 1.0), path, X), {}, "Remove callbacks"),
        ((jf.Model(lambda w, x: sum(x[i] for i in range(x.shape[0])), 1.0), path, X), {}, "open size"),
        ((linear(), path, X), {"metadata": {"a": X}}, "JSON"),
        ((linear(), path, X), {"class_names": "ab"}, "list of names"),
        ((linear(), tmp_path / "absent" / "model.jf", X), {}, "Cannot write"),
    ]:
        with pytest.raises(jf.Error, match=message):
            jf.save(*arguments, **options)
    assert not list(tmp_path.iterdir())


def test_damage_is_a_clear_error(saved, tmp_path):
    whole, path, rng = saved.read_bytes(), tmp_path / "damaged.jf", np.random.default_rng(0)
    for position in rng.integers(len(whole), size=40):
        for content in (
            whole[:position],
            whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :],
        ):
            path.write_bytes(content)
            with pytest.raises(jf.FormatError, match=r"damaged\.jf"):
                jf.load(path)
    with pytest.raises(jf.FormatError, match="makes no sense"):
        jf.load(rewritten(saved, path, lambda info, arrays: info.pop("programs")))
    with pytest.raises(jf.MissingFileError):
        jf.load(tmp_path / "absent.jf")


def test_the_weights_and_preprocessing_outlive_the_program(saved, tmp_path):
    scale = jf.preprocessing.Normalization().adapt(np.arange(8.0).reshape(4, 2))
    jf.save(jf.load(saved), tmp_path / "scaled.jf", preprocessing=scale, class_names=["a", "b"])

    def age(info, arrays):
        exported = jax.export.deserialize(bytearray(arrays["program/inference"]))
        blob = dataclasses.replace(exported, calling_convention_version=3).serialize()
        arrays["program/inference"] = np.frombuffer(blob, np.uint8)

    path = rewritten(tmp_path / "scaled.jf", tmp_path / "old.jf", age)
    with pytest.raises(jf.FormatError, match=r"(?s)cannot run the program.*weights_only=True"):
        jf.load(path)
    contents = jf.load(path, weights_only=True)
    close(contents["params"], PARAMS)
    assert contents["preprocessing"] == scale and contents["class_names"] == ["a", "b"]


def test_a_program_with_an_unknown_custom_call_is_refused(saved, tmp_path):
    def swap(info, arrays):
        call = jax.ffi.ffi_call("not_arithmetic", jax.ShapeDtypeStruct((), np.float32))
        allowed = [jax.export.DisabledSafetyCheck.custom_call("not_arithmetic")]
        exported = jax.export.export(jax.jit(call), disabled_checks=allowed)(np.float32(0))
        arrays["program/inference"] = np.frombuffer(exported.serialize(), np.uint8)

    with pytest.raises(jf.FormatError, match="custom call 'not_arithmetic'"):
        jf.load(rewritten(saved, tmp_path / "foreign.jf", swap))


def test_float64_says_what_it_needs(tmp_path):
    with jax.enable_x64():
        jf.save(jf.Model(lambda w, x: w * x, jnp.float64(1 / 3)), tmp_path / "wide.jf", np.zeros(1))
        assert jf.load(tmp_path / "wide.jf")(np.ones(2))[0] == 1 / 3
    with pytest.raises(jf.DataError, match="jax_enable_x64"):
        jf.load(tmp_path / "wide.jf")


def test_version_1_opens():
    model = jf.load(Path(__file__).parents[1] / "stored" / "model-v1.jf")
    close(model(X), X @ PARAMS["layers"][0]["w"] + 0.5)
    close(jax.grad(lambda model: model(X).sum())(model).params["shift"], 24)
    assert model.class_names == ["no", "yes"]


@pytest.mark.slow
def test_a_fresh_process_needs_no_model_code(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(
        nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )
    model = jf.Model.from_flax(module)
    jf.save(model, tmp_path / "flax.jf", X)
    np.save(tmp_path / "x.npy", X)
    script = (
        "import sys, numpy as np, optax, jaxflow as jf\n"
        "model, x = jf.load('flax.jf'), np.load('x.npy')\n"
        "np.save('y.npy', model.predict(x, batch_size=5))\n"
        "run = jf.Trainer(optax.sgd(0.3), optax.l2_loss).fit(model, (x, np.ones((12, 4))), epochs=20, verbose=0)\n"
        "assert run.history['loss'][-1] < run.history['loss'][0] and 'flax' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)
    close(np.load(tmp_path / "y.npy"), model(X))
