"""`load_weights` and `save_weights`, against the safetensors library and PyTorch."""

import contextlib
import json
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from safetensors.numpy import load_file, save_file

import jaxflow as jf
from jaxflow.core.paths.local import LocalPath
from tests.train.cases import Crash, assert_same_bits, blobs, linear, linear_model, noisy, noisy_model
from tests.train.test_adapters import from_equinox, from_linen, from_nnx


@pytest.fixture
def file(tmp_path):
    return tmp_path / "weights.safetensors"


def holding(params, state=None):
    return jf.Model.stateful(noisy, params, state)


def layers(seed, count=5):
    rng = np.random.default_rng(seed)
    return holding({"layers": [{"w": rng.normal(size=(8, 4)).astype("f4")} for _ in range(count)]})


def test_the_library_reads_what_is_saved_and_the_model_is_unchanged_by_a_load(file):
    model = noisy_model().replace(state={"mean": np.arange(8, dtype=">f4")[::2]})
    model.save_weights(file)
    found = load_file(file)
    assert sorted(found) == ["b", "mean", "w"] and found["mean"].tolist() == [0, 2, 4, 6]
    assert_same_bits(found["w"], model.params["w"])
    other = noisy_model(seed=1)
    loaded = other.load_weights(file)
    assert_same_bits([loaded.params, other.params], [model.params, noisy_model(seed=1).params])
    assert loaded.state["mean"].tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: jf.models.mlp([2, 3, 1]), "0.bias 0.kernel 1.bias 1.kernel"),
        (lambda: holding(jnp.ones(2), jnp.ones(1)), "params state"),
        (lambda: holding([jnp.ones(2)], (jnp.ones(1), jnp.ones(3))), "0 state.0 state.1"),
        (from_nnx, "first.kernel norm.bias norm.mean norm.scale norm.var"),
        (
            from_linen,
            "BatchNorm_0.bias BatchNorm_0.scale Dense_0.kernel batch_stats.BatchNorm_0.mean "
            "batch_stats.BatchNorm_0.var",
        ),
        (
            from_equinox,
            "norm.batch_counter norm.batch_state_index.0 norm.batch_state_index.1 norm.bias norm.weight order "
            "pair.pytree.0.weight",
        ),
    ],
)
def test_names_are_pinned(make, names, file):
    numbers = iter(range(1, 100))
    with jax.numpy_rank_promotion("allow"):
        model = jax.tree.map(lambda x: np.asarray(x) + next(numbers), make())
    model.save_weights(file)
    assert sorted(load_file(file)) == names.split()
    assert_same_bits(jax.tree.map(np.zeros_like, model).load_weights(file), model)


def test_a_box_of_linen_is_no_part_of_a_name(file):
    module = linen.Dense(2, False, kernel_init=linen.with_partitioning(linen.initializers.ones, (None, None)))
    jf.Model.from_flax(module, module.init(jax.random.key(0), jnp.ones((1, 3)))).save_weights(file)
    assert list(load_file(file)) == ["kernel"]


def test_every_kind_of_leaf_comes_back(file):
    dtypes = [jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, np.complex64, np.int8, np.uint32, bool]
    params = [np.arange(3).astype(dtype) for dtype in dtypes] + [np.zeros((0, 2), "f4"), 2.5, 3]
    holding(params, {"key": jax.random.key(7)}).save_weights(file)
    empty = [*map(np.zeros_like, params[:-2]), 0.0, 0]
    loaded = holding(empty, {"key": jax.random.key(0)}).load_weights(file)
    assert_same_bits(loaded.params, [*params[:-2], np.float32(2.5), np.int32(3)])
    assert loaded.state["key"] == jax.random.key(7)


def test_dtypes_become_the_models_unless_a_value_would_be_lost(file):
    def load(array, dtype):
        save_file({"params": array}, file)
        return holding(np.zeros(1, dtype)).load_weights(file).params

    assert_same_bits(load(np.array([1.5], jnp.bfloat16), "f4"), np.float32([1.5]))
    assert_same_bits(load(np.float64([-np.inf]), jnp.bfloat16), np.array([-np.inf], jnp.bfloat16))
    assert_same_bits(load(np.int64([-5]), "i4"), np.int32([-5]))
    for array, dtype in [(np.int64([2**31]), "i4"), (np.int32([-1]), "u4"), (np.float32([1e5]), "f2")]:
        with pytest.raises(jf.DataError, match=r"params in .* does not fit the model's"):
            load(array, dtype)
    with pytest.raises(jf.StateError, match=r"int8\[1\] given, float32\[1\] needed"):
        load(np.int8([1]), "f4")


@pytest.mark.parametrize("rename", [None, lambda name, array: (name, array)])
def test_one_error_lists_all_that_does_not_fit(rename, file):
    save_file({"w": np.ones((3, 4), "f4"), "means": np.ones(4, "f4"), "scale": np.ones(1, "f4")}, file)
    with pytest.raises(jf.StateError) as caught:
        noisy_model().load_weights(file, rename=rename)
    assert str(caught.value).splitlines()[1:5] == [
        "  2 missing from the file: b, mean",
        "  2 not in the model: means, scale",
        "  1 misshapen: w (float32[3, 4] given, float32[4, 3] needed)",
        "Perhaps the file's means is the model's mean.",
    ]


def test_a_file_of_model_checkpoint_is_sent_to_its_own_reader():
    with pytest.raises(jf.StateError, match="read by that class's own load"):
        linear_model().load_weights(Path(__file__).parents[1] / "stored" / "weights-v1.safetensors")


def test_without_strict_what_is_missing_is_kept(file):
    model = linear_model()
    save_file({"b": np.ones(3, "f4"), "other": np.ones(1, "f4")}, file)
    loaded = model.load_weights(file, strict=False)
    assert loaded.params["w"] is model.params["w"] and loaded.params["b"].tolist() == [1, 1, 1]
    with pytest.raises(jf.StateError, match="1 missing from the file: w"):
        jax.eval_shape(lambda: model).load_weights(file, strict=False)
    with pytest.raises(jf.StateError, match="1 misshapen: b"):
        linear_model(outputs=2).load_weights(file, strict=False)
    with pytest.raises(jf.StateError, match="5 missing"):  # nothing at all would be loaded
        layers(0).load_weights(file, strict=False)


def test_rename_renames_splits_and_drops(file):
    joined = np.arange(15, dtype="f4").reshape(3, 5)
    save_file({"joined": joined, "norm.mean": np.ones(4, "f4"), "unused": np.ones(1, "f4")}, file)

    def rename(name, array):
        if name == "joined":
            return {"w": array[:, :4].T, "b": jnp.asarray(array[:, 4])}
        return None if name == "unused" else (name.removeprefix("norm."), array)

    loaded = noisy_model().load_weights(file, rename=rename)
    assert_same_bits(loaded, [joined[:, 4], joined[:, :4].T, np.ones(4, "f4")])
    for bad, message in [
        (lambda name, array: name, "must return .* for joined it returned a str"),
        (lambda name, array: ("w", array), "'w' to both joined and norm.mean"),
        ({"joined": "w"}, "must be a function"),
    ]:
        with pytest.raises(jf.UsageError, match=message):
            noisy_model().load_weights(file, rename=bad)
    with pytest.raises(KeyError, match=r"rename was given joined, which is float32\[3, 5\]"):
        noisy_model().load_weights(file, rename=lambda name, array: {}[name])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_each_tensor_goes_to_its_own_sharding(axis_type, file, tmp_path):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    rows = NamedSharding(mesh, PartitionSpec("data"))
    shardings = [rows, rows.with_memory_kind("pinned_host"), NamedSharding(mesh, PartitionSpec())]
    saved = layers(0, 3)
    saved.save_weights(file)
    shapes = holding({"layers": [{"w": jax.ShapeDtypeStruct((8, 4), "f4", sharding=s)} for s in shardings]})
    with jax.transfer_guard("disallow"), jax.set_mesh(mesh):
        loaded = shapes.load_weights(file).load_weights(file)
        loaded.save_weights(tmp_path / "again.safetensors")
    assert [leaf.sharding for leaf in jax.tree.leaves(loaded)] == shardings
    assert (tmp_path / "again.safetensors").read_bytes() == file.read_bytes()


def test_fsdp_splits_what_its_function_loads(file):
    layers(0).save_weights(file)
    model = jf.fsdp(lambda: jax.tree.map(jnp.negative, layers(1)).load_weights(file), min_size=0)
    assert_same_bits(model, layers(0))
    assert {leaf.addressable_data(0).shape for leaf in jax.tree.leaves(model)} == {(2, 4)}


def test_the_host_holds_few_tensors_at_a_time(file, monkeypatch):
    monkeypatch.setattr("jaxflow.core.tensor_files._READ_AT_ONCE", 2**16)
    model = jf.fsdp(holding([np.full((256, 256), n, "f4") for n in range(32)]))
    holding([model.params[0]]).save_weights(file)  # compiles
    tracemalloc.start()
    model.save_weights(file)
    loaded = model.load_weights(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 256 * 256 * 4
    assert_same_bits(loaded, model)


def test_a_folder_is_laid_out_as_hugging_face_does(tmp_path):
    model = layers(0)
    model.save_weights(tmp_path, max_shard_bytes=256)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    homes = {f"layers.{n}.w": f"model-{n // 2 + 1:05d}-of-00003.safetensors" for n in range(5)}
    assert index == {"metadata": {"total_size": 640}, "weight_map": homes}
    assert_same_bits([load_file(tmp_path / home)[name] for name, home in homes.items()], model)
    for path in (tmp_path, tmp_path / "model.safetensors.index.json", tmp_path / "*.safetensors"):
        assert_same_bits(layers(1).load_weights(path), model)


@pytest.mark.parametrize("before", [256, 10**6])
@pytest.mark.parametrize("after", [256, 10**6])
def test_a_save_that_is_cut_off_leaves_the_old_weights_or_the_new(before, after, tmp_path, monkeypatch):
    def failing(action):
        def act(self):
            if next(countdown) == 0:
                raise Crash
            return action(self)

        return act

    for name in ("write", "remove"):
        monkeypatch.setattr(LocalPath, name, failing(getattr(LocalPath, name)))
    (tmp_path / "config.json").write_text("{}")
    seeds = {layers(seed).params["layers"][0]["w"].tobytes(): seed for seed in (0, 1)}
    found = []
    for allowed in range(9):
        countdown = iter(range(1, 100))
        layers(0).save_weights(tmp_path, max_shard_bytes=before)
        assert len(list(tmp_path.iterdir())) == (5 if before == 256 else 2)
        countdown = iter(range(-allowed, 100))
        with contextlib.suppress(Crash):
            layers(1).save_weights(tmp_path, max_shard_bytes=after)
        loaded = layers(2).load_weights(tmp_path)
        found.append(seeds[np.asarray(loaded.params["layers"][0]["w"]).tobytes()])
        assert_same_bits(loaded, layers(found[-1]))
    assert found == sorted(found) and set(found) == {0, 1}


@pytest.mark.slow
def test_urls(bucket):
    model = layers(0)
    for name, most in [("one.safetensors", 256), ("whole", 10**6), ("shards", 256)]:
        model.save_weights(bucket / name, max_shard_bytes=most, storage_options=bucket.options)
        assert_same_bits(layers(1).load_weights(bucket / name, storage_options=bucket.options), model)
    url = bucket / "large.safetensors"
    holding({"b": np.ones(3, "f4"), "large": np.ones(10**5, "f4")}).save_weights(
        url, storage_options=bucket.options
    )
    bucket.requests.clear()
    loaded = linear_model().load_weights(url, strict=False, storage_options=bucket.options)
    assert loaded.params["b"].tolist() == [1, 1, 1] and bucket.fetched_bytes < 1000


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "not a safetensors file"),
        (lambda data: data[:20], "has 20 bytes"),
        (lambda data: data[:-1], "Copy it again"),
        (lambda data: data + b"\n", "Copy it again"),
        (lambda data: data.replace(b"shape", b"\xffhape"), "header .* cannot be read"),
        (lambda data: b"PK\x03\x04" + data, "torch.save"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: with_header({"w": 3}), "header .* cannot be read"),
        (lambda data: with_header({"w": {"dtype": "F4", "shape": [16], "data_offsets": [0, 8]}}), "dtype F4"),
        (
            lambda data: with_header({"w": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}}),
            "shape of w",
        ),
        (
            lambda data: with_header({"w": {"dtype": "U8", "shape": [-2, -4], "data_offsets": [0, 8]}}),
            "shape of w",
        ),
        (
            lambda data: with_header({"w": {"dtype": "F32", "shape": [], "data_offsets": [4, 8]}}),
            "does not start",
        ),
    ],
)
def test_a_bad_file_is_named(change, message, file):
    linear_model().save_weights(file)
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(jf.FormatError, match=message) as caught:
        linear_model().load_weights(file)
    assert str(file) in str(caught.value)


def test_a_bad_folder_is_named(tmp_path):
    def refused(kind, message, path=tmp_path):
        with pytest.raises(kind, match=message):
            layers(0).load_weights(path)

    refused(FileNotFoundError, "no file has that name", tmp_path / "absent")
    (tmp_path / "pytorch_model.bin").touch()
    refused(FileNotFoundError, r"no safetensors file. It holds: pytorch_model\.bin")
    layers(0).save_weights(tmp_path, max_shard_bytes=256)
    index = tmp_path / "model.safetensors.index.json"
    for homes, message in [
        ([], "not an index"),
        ({"w": 1}, "not an index"),
        ({"w": "../model.safetensors"}, "outside its folder"),
        ({"w": "model-00001-of-00003.safetensors"}, "says that w is in"),
    ]:
        index.write_text(json.dumps({"weight_map": homes}))
        refused(jf.FormatError, message)
    index.write_text(json.dumps({"weight_map": {"w": "lost.safetensors"}}))
    refused(FileNotFoundError, r"lost\.safetensors")
    index.unlink()
    refused(FileNotFoundError, "a save that did not end")
    layers(0).save_weights(tmp_path / "copy.safetensors")
    refused(jf.FormatError, r"both hold layers\.0\.w", tmp_path / "*.safetensors")


def test_what_cannot_be_saved_is_refused(file):
    with pytest.raises(jf.UsageError, match=r"2 arrays .* 'a\.b'"):
        holding({"a.b": 1.0, "a": {"b": 2.0}}).save_weights(file)
    with pytest.raises(jf.UsageError, match="needs values"):
        jax.eval_shape(linear_model).save_weights(file)
    with pytest.raises(jf.DataError, match="cannot store params"):
        holding(np.zeros(2, jnp.int4)).save_weights(file)
    assert not file.exists()


def test_the_stored_folder_opens():
    folder = Path(__file__).parents[1] / "stored" / "plain-weights"
    assert_same_bits(layers(1, 2).load_weights(folder), layers(0, 2))


@pytest.mark.peer
def test_pytorch_reads_what_is_saved_and_its_own_files_load(file):
    torch = pytest.importorskip("torch")
    from safetensors import torch as files

    torch.manual_seed(0)
    x, module = blobs(5)[0], torch.nn.Sequential(torch.nn.Linear(4, 3))
    files.save_model(module.bfloat16(), file)
    names = {"0.weight": "w", "0.bias": "b"}
    model = linear_model().load_weights(file, rename=lambda name, array: (names[name], array.T))
    np.testing.assert_allclose(model(x), module.float()(torch.tensor(x)).detach(), atol=1e-6)

    w, b = linear_model(seed=3).params["w"], jnp.arange(3.0)
    holding([{"weight": w.T, "bias": b.astype(jnp.bfloat16)}]).save_weights(file)
    module.load_state_dict(files.load_file(file))
    np.testing.assert_allclose(linear({"w": w, "b": b}, x), module(torch.tensor(x)).detach(), atol=1e-6)
