"""Published and generated graphs against the outputs that TensorFlow gave for them."""

import jax
import numpy as np
import optax
import pytest

import jaxflow as jf


def stored(path):
    with np.load(path.with_suffix(".npz")) as arrays:
        return [
            {key.removeprefix(side).replace("|", "/"): arrays[key] for key in arrays if key.startswith(side)}
            for side in ("in__", "out__")
        ]


def close(actual, expected, name=""):
    tolerance = 1e-2 if expected.dtype == np.float16 else 1e-4
    assert (actual.shape, actual.dtype) == (expected.shape, jax.dtypes.canonicalize_dtype(expected.dtype)), (
        name
    )
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=name)


def test_every_sample_gives_its_stored_outputs(samples):
    paths = sorted((samples / "graphdef").rglob("*.pb"))
    assert len(paths) >= 34
    for path in paths:
        feeds, expected = stored(path)
        for name, actual in zip(expected, jf.load_graphdef(path).run(feeds, list(expected)), strict=True):
            close(actual, expected[name], f"{path.name} {name}")


@pytest.mark.parametrize("name", ["inception_like", "slices_dynamic_batch", "lstm_unrolled", "lstm_while_v1"])
def test_a_graph_composes_and_saves(samples, tmp_path, name):
    path = samples / "graphdef" / "generated" / f"{name}.pb"
    feeds, expected = stored(path)
    (x,), (output, y) = feeds.values(), expected.popitem()
    graph = jf.load_graphdef(path, outputs=output)
    close(jax.jit(graph)(x), y)
    close(jax.vmap(graph)(np.stack([x, x]))[1], y)
    jf.save(graph, tmp_path / "graph.jf")
    loaded = jf.load(tmp_path / "graph.jf")
    close(loaded.run({"input": x}, output.removesuffix(":0")), y)
    direction = np.random.default_rng(0).normal(size=x.shape).astype(np.float32)
    slope = (graph(x + 1e-3 * direction) ** 2 - graph(x - 1e-3 * direction) ** 2).sum() / 2e-3
    for function in (graph, loaded):
        gradient = jax.grad(lambda x, function=function: (function(x) ** 2).sum())(x)
        np.testing.assert_allclose((gradient * direction).sum(), slope, rtol=0.05, atol=1e-3)


def test_a_published_classifier_predicts_splits_and_fine_tunes(samples, tmp_path):
    path = samples / "graphdef" / "cifar10_cnn.pb"
    feeds, expected = stored(path)
    graph = jf.load_graphdef(path, outputs="fully_connect_2/logits")
    x, logits = np.tile(feeds["Placeholder:0"], (4, 1, 1, 1)), expected["fully_connect_2/logits:0"]
    close(graph.predict(x, batch_size=3)[6:], logits)
    close(jf.Dataset.from_tensor_slices(x).map(lambda image: graph(image[None])[0]).to_arrays()[:2], logits)
    spread = graph.to(jax.make_mesh((4,), ("data",)))(x)
    assert len(spread.addressable_shards) == 4 and spread.addressable_shards[0].data.shape == (2, 10)
    close(spread[:2], logits)

    labels = np.tile((logits.argmax(1) + np.array([1, 2])) % 10, 4)
    trainer = jf.Trainer(optax.adam(0.02), optax.softmax_cross_entropy_with_integer_labels)
    run = trainer.fit(graph.as_model(trainable="fully_connect_2/*"), (x, labels), epochs=60, verbose=0)
    tuned = graph.replace(params=run.model.params)
    assert tuned(x).argmax(1).tolist() == labels.tolist()
    changed = {name for name in graph.params if not np.array_equal(graph.params[name], tuned.params[name])}
    assert changed and all(name.startswith("fully_connect_2/") for name in changed)
    jf.save(run.model, tmp_path / "tuned.jf", x)
    close(jf.load(tmp_path / "tuned.jf")(x[:3]), np.asarray(tuned(x[:3])))


def test_the_training_flag_can_be_fed(samples):
    graph = jf.load_graphdef(samples / "graphdef" / "generated" / "learning_phase_cond.pb")
    (flag,) = [line.split()[0] for line in graph.summary().splitlines() if "(optional)" in line]
    x = np.ones((2, 3), np.float32)
    draws = [graph.run({"input": x, flag: True}, "output", seed=seed) for seed in (0, 0, 1, 2, 3)]
    assert np.array_equal(draws[0], draws[1]) and len({d.tobytes() for d in draws}) > 2
    assert 0 < np.mean(np.array(draws) == 0) < 1
    close(graph.run({"input": x, flag: False}, "output"), np.asarray(graph.run({"input": x}, "output")))


def test_damaged_samples_give_only_clear_errors(samples, tmp_path):
    rng, path, refused = np.random.default_rng(0), tmp_path / "damaged.pb", 0
    for name in ("lstm_while_v1", "learning_phase_cond", "same_padding"):
        source = samples / "graphdef" / "generated" / f"{name}.pb"
        feeds, expected = stored(source)
        for _ in range(40):
            content = bytearray(source.read_bytes())
            content[rng.integers(len(content))] ^= 1 << rng.integers(8)
            path.write_bytes(content[: rng.integers(len(content))] if rng.random() < 0.2 else content)
            try:
                graph = jf.load_graphdef(path)
                graph.summary()
                jax.eval_shape(lambda: graph.run(feeds, list(expected)))  # noqa: B023
            except jf.Error:
                refused += 1
    assert refused > 60
