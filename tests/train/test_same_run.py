"""Whether a checkpoint belongs to a run, and what a run may do with its folder."""

import itertools
import json
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors

import jaxflow as jf
from jaxflow import Dataset
from jaxflow.data.saved import identity
from tests.train.cases import Crash, CrashAt, blobs, classifier, linear_model, nothing_seen, record, seen


def run(data, folder, *callbacks, allow=(), step=record, **options):
    checkpoint = jf.Checkpoint(folder, every_steps=2, allow_changes=allow)
    options = {"epochs": 2, "verbose": 0, "callbacks": callbacks} | options
    return seen(jf.loop(step, nothing_seen(400), data, checkpoint=checkpoint, **options))


def begin(data, folder, **options):
    """Leave a checkpoint two steps in."""
    with pytest.raises(Crash):
        run(data, folder, CrashAt(3), **options)


def resume(data, folder, **options):
    return run(data, folder, CrashAt(2), **{"epochs": 1} | options)


def test_functions_see_only_real_data(tmp_path):
    given = set()

    def collatz_steps(n):
        jax.debug.callback(lambda n: given.add(int(n)), n)
        return jax.lax.while_loop(
            lambda s: s[0] != 1, lambda s: (jnp.where(s[0] % 2, 3 * s[0] + 1, s[0] // 2), s[1] + 1), (n, 0)
        )[1]

    data = Dataset.range(1, 9).map(collatz_steps).batch(2)
    begin(data, tmp_path)
    assert resume(data, tmp_path) == [0, 1, 7, 2, 5, 8, 16, 3]
    assert given == set(range(1, 9))


def test_other_text_and_another_tokeniser_are_refused_but_a_copy_is_not(tmp_path):
    def lines(name, tokenise=len):
        return jf.io.read_text_lines(tmp_path / name).host_map(tokenise).shuffle().batch(10)

    text = [f"line {n}" for n in range(300)]
    (tmp_path / "a.txt").write_text("\n".join(text))
    (tmp_path / "b.txt").write_text("\n".join([*text[:123], "LINE 123", *text[124:]]))
    begin(lines("a.txt"), tmp_path / "run")
    with pytest.raises(
        jf.StateError, match=r"data differs: from_tensor_slices\(300 rows\) holds other values"
    ):
        resume(lines("b.txt"), tmp_path / "run")
    with pytest.raises(jf.StateError, match=r"host_map\(<lambda>\) gives other results"):
        resume(lines("a.txt", lambda line: len(line.split())), tmp_path / "run")
    shutil.copy(tmp_path / "a.txt", tmp_path / "copy.txt")
    assert len(resume(lines("copy.txt", lambda line: sum(1 for _ in line)), tmp_path / "run")) == 300


def test_a_folder_of_files_may_move(tmp_path):
    for number in range(8):
        (tmp_path / "here" / "a").mkdir(parents=True, exist_ok=True)
        (tmp_path / "here" / "a" / f"{number}.txt").write_text("x" * number)

    def lengths(folder):
        return jf.io.read_text_folder(tmp_path / folder).host_map(lambda text, label: len(text)).batch(2)

    begin(lengths("here"), tmp_path / "run")
    (tmp_path / "here").rename(tmp_path / "there")
    assert resume(lengths("there"), tmp_path / "run") == list(range(8))


X = np.random.default_rng(0).normal(size=(40, 50)).astype(np.float32)


@pytest.mark.parametrize(
    "source",
    [
        Dataset.from_tensor_slices,
        lambda x: Dataset.from_source(list(x)),
        lambda x: Dataset.from_tensor_slices(jf.Ragged.from_list(x)),
        lambda x: Dataset.from_generator(lambda: iter(x)),
    ],
    ids=["device", "records", "ragged", "generator"],
)
def test_floats_may_differ_by_rounding_and_no_more(source, tmp_path, recwarn):
    def data(x):
        return source(x).host_map(lambda row: len(row)).batch(4)

    begin(data(X), tmp_path)
    nudged = X.copy()
    nudged[0, 7] += 0.1
    for other in (nudged, X * 1.004, X[::-1]):
        with pytest.raises(jf.StateError, match="holds other values"):
            resume(data(other), tmp_path)
    assert resume(data(np.nextafter(X, np.float32(9))), tmp_path) == [50] * 40
    assert not recwarn


@pytest.mark.parametrize("kind", ["host_map", "generator"])
def test_what_is_not_deterministic_warns_and_goes_on(kind, tmp_path):
    ticks, starts = itertools.count(), []

    def generate():
        starts.append(1)
        return (next(ticks) for _ in range(8))

    data = (
        Dataset.from_generator(generate)
        if kind == "generator"
        else Dataset.range(8).host_map(lambda n: next(ticks))
    )
    begin(data.batch(2), tmp_path)
    with pytest.warns(UserWarning, match="not deterministic"):
        assert len(resume(data.batch(2), tmp_path)) == 8
    assert len(starts) == (2 if kind == "generator" else 0)


def test_a_bad_record_is_left_to_ignore_errors(tmp_path):
    data = Dataset.range(9).host_map(lambda n: 8 // int(n)).ignore_errors().batch(2)
    begin(data, tmp_path)
    assert resume(data, tmp_path) == [8 // n for n in range(1, 9)]


def images(scale=1):
    rows = Dataset.from_tensor_slices(np.arange(16).reshape(8, 1, 2, 1))
    return rows.random_map(lambda key, x: jf.image.random_flip(key, x).ravel()[0] * (scale + 0.5)).batch(2)


def test_another_backend_is_no_change_but_another_constant_still_is(tmp_path, monkeypatch):
    expected = run(images(), tmp_path / "whole", epochs=1)
    begin(images(), tmp_path / "run")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # which traces no barriers
    with pytest.raises(jf.StateError, match=r"constants \[1.5\] where it now has \[2.5\]"):
        resume(images(2), tmp_path / "run")
    assert resume(images(), tmp_path / "run") == expected


@pytest.mark.parametrize("moved", ["jax", "jaxflow"])
def test_after_an_upgrade_elements_decide_and_digests_only_warn(moved, tmp_path, monkeypatch):
    def fit(rate, scale):
        data = Dataset.from_tensor_slices(blobs(16)).map(lambda x, y: (x / scale, y)).batch(8)
        classifier(optax.sgd(rate)).fit(linear_model(), data, checkpoint=tmp_path, verbose=0)

    fit(0.25, 255.0)
    upgraded = identity.environment() | {moved: "99"}
    monkeypatch.setattr(identity, "environment", lambda: upgraded)
    with pytest.raises(jf.StateError, match=r"map\(<lambda>\) gives other results"):
        fit(0.25, 256.0)
    with pytest.warns(UserWarning, match=rf"optimizer was traced with {moved} .*now 99.*0.25.*0.125"):
        fit(0.125, 255.0)


def test_a_new_epoch_length_keeps_the_place(tmp_path):
    data = Dataset.range(10**6).batch(1)
    run(data, tmp_path, epochs=3, steps_per_epoch=100)
    assert run(data, tmp_path, epochs=4, steps_per_epoch=50, allow=["data"]) == list(range(350))


@pytest.mark.parametrize(("length", "total"), [(1, 3), (2, 2), (5, 5)])
def test_a_new_epoch_length_in_the_middle_of_an_epoch(length, total, tmp_path):
    begin(Dataset.range(99).batch(1), tmp_path, steps_per_epoch=9)
    assert run(
        Dataset.range(99).batch(1), tmp_path, epochs=1, steps_per_epoch=length, allow=["data"]
    ) == list(range(total))


@pytest.mark.parametrize(
    "make",
    [
        lambda f: Dataset.range(12).shuffle().map(f),
        lambda f: Dataset.range(12).host_map(f).shuffle(),
        lambda f: Dataset.range(14).shuffle().filter(lambda n: n < 12).map(f),
        lambda f: Dataset.from_generator(lambda: iter(range(12))).map(f).shuffle(5),
        lambda f: Dataset.range(12).shuffle().map(f).random_map(lambda key, n: n).repeat().take(12),
    ],
)
def test_a_new_map_keeps_the_place(make, tmp_path):
    order = [int(n) for n in make(lambda n: n).as_numpy_iterator()]
    begin(make(lambda n: n).batch(2), tmp_path)
    expected = order[:4] + [n + 100 for n in order[4:]]
    assert resume(make(lambda n: n + 100).batch(2), tmp_path, allow=["data"]) == expected


@pytest.mark.parametrize(
    ("data", "seed", "rest"),
    [
        (Dataset.range(8).filter(lambda n: n != 7), 1, [4, 5, 6]),
        (Dataset.range(8).filter(lambda n: n != 7).map(jnp.negative), 0, [-4, -5, -6]),
        (Dataset.range(8).filter(lambda n: n != 0), 0, [1, 2, 3, 4, 5, 6, 7]),
    ],
    ids=["unused seed", "added map", "other rows"],
)
def test_only_another_order_starts_the_epoch_again(data, seed, rest, tmp_path):
    begin(Dataset.range(8).filter(lambda n: n != 7).batch(2), tmp_path)
    assert run(data.batch(2), tmp_path, epochs=1, seed=seed, allow=["data", "seed"]) == [0, 1, 2, 3, *rest]


@pytest.mark.parametrize("fill", [lambda n: np.full(10_000, n, np.int32), lambda n: str(n).ljust(40_000)])
def test_buffers_are_tensors(fill, tmp_path):
    records = Dataset.from_generator(lambda: map(fill, range(40))).shuffle(20)
    data = records.host_map(lambda x: int(x if isinstance(x, str) else x[0])).batch(4)
    begin(data, tmp_path, steps_per_execution=1)
    (path,) = tmp_path.iterdir()
    with safetensors.safe_open(path, "np") as file:
        assert len(json.dumps(file.metadata())) < 10_000 and path.stat().st_size > 20 * 40_000
    assert resume(data, tmp_path) == np.concatenate(list(data.as_numpy_iterator())).tolist()


def test_float8_resumes_and_what_cannot_be_stored_is_refused_before_a_step(tmp_path):
    def double(dtype, epochs, folder):
        def step(state, batch, key):
            traced.append(dtype)
            return (state.astype(jnp.float32) * 2).astype(dtype), {}

        return jf.loop(
            step, jnp.ones(2, dtype), Dataset.range(1), epochs=epochs, checkpoint=folder, verbose=0
        )

    traced = []
    with pytest.raises(jf.DataError, match=r"cannot store state.*int4"):
        double(jnp.int4, 1, tmp_path / "int4")
    assert not traced
    double(jnp.float8_e4m3fn, 1, tmp_path)
    assert double(jnp.float8_e4m3fn, 3, tmp_path).state.tolist() == [8, 8]


@pytest.mark.skipif(sys.platform == "win32", reason="folders cannot be locked")
def test_a_second_run_in_a_folder_is_refused_while_the_first_lasts(tmp_path):
    data = Dataset.range(8).batch(2)

    class Rival(jf.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            with pytest.raises(jf.StateError, match="Another run is using"):
                run(data, tmp_path)

    assert run(data, tmp_path, Rival()) == run(data, tmp_path) == list(range(8)) * 2


def test_a_leak_names_the_way_round():
    def cut(function):
        return Dataset.range(64).map(function).shuffle().take(32)

    with pytest.raises(jf.ArgumentError, match="allow_overlap=True"):
        identity.check_no_leak(cut(jnp.sin), cut(jnp.cos))
