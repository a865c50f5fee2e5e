"""When `cache(filename)` reuses its file."""

import contextlib
import importlib
import itertools
import os
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset
from jaxflow.data.saved import cache_file
from tests.data.pipelines import listed

RARE = 77
HELPERS = """
import functools, time
STARTED = time.time_ns()
RARE = {rare}

def scale(x):
    return x * (RARE if x == 77 else 1)

@functools.cache
def remembered(x):
    return x * ({rare} if x == 77 else 1)

class Base:
    rare = {rare}

    @staticmethod
    def static(x):
        return scale(x)

    @property
    def factor(self):
        return RARE

class Config(Base):
    def __call__(self, x):
        return x * (self.factor if x == 77 else 1)
"""


def importing(x):
    from edited_helpers import scale

    return scale(x)


WAYS = {
    "function": lambda helpers: lambda x: helpers.scale(x),
    "constant": lambda helpers: lambda x: x * (helpers.RARE if x == RARE else 1),
    "computed name": lambda helpers: lambda x: getattr(helpers, "elacs"[::-1])(x),
    "import in the body": lambda helpers: importing,
    "wrapped": lambda helpers: helpers.remembered,
    "inherited attribute": lambda helpers: lambda x, cls=helpers.Config: x * (cls.rare if x == RARE else 1),
    "static method": lambda helpers: lambda x, cls=helpers.Config: cls.static(x),
    "property": lambda helpers: helpers.Config(),
}


def identity_of(path):
    return path.stat().st_ino, path.stat().st_mtime_ns


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes the helpers' module, and imports it as a new run would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit(rare):
        (tmp_path / "edited_helpers.py").write_text(HELPERS.format(rare=rare))
        sys.modules.pop("edited_helpers", None)
        importlib.invalidate_caches()
        return importlib.import_module("edited_helpers")

    yield edit
    del sys.modules["edited_helpers"]


@pytest.mark.parametrize("way", WAYS)
def test_an_edit_that_changes_one_rare_row_rebuilds(way, edit, tmp_path):
    files = []
    for rare in (2, 2, 3):
        cached = Dataset.range(100).host_map(WAYS[way](edit(rare))).cache(tmp_path / "cache")
        assert int(cached[RARE]) == RARE * rare
        files.append(identity_of(tmp_path / "cache"))
    assert files[0] == files[1] != files[2]


def test_an_attribute_set_from_outside_and_a_callback_count_too(edit, tmp_path):
    helpers = edit(2)

    def called_back(x):
        return jax.pure_callback(lambda x: helpers.scale(x), jax.typeof(x), x, vmap_method="sequential")

    for rare in (2, 3):
        helpers.RARE = helpers.Base.rare = rare
        for name in ("function", "inherited attribute"):
            assert (
                int(Dataset.range(100).host_map(WAYS[name](helpers)).cache(tmp_path / name)[RARE])
                == RARE * rare
            )
        assert int(Dataset.range(100).map(called_back).cache(tmp_path / "callback")[RARE]) == RARE * rare


def test_rows_show_what_no_digest_sees(tmp_path, monkeypatch):
    for scale in (2, 3):
        monkeypatch.setenv("JAXFLOW_TEST_SCALE", str(scale))
        data = Dataset.range(1, 6).host_map(lambda x: x * int(os.getenv("JAXFLOW_TEST_SCALE")))
        assert listed(data.cache(tmp_path / "cache")) == [n * scale for n in range(1, 6)]


def test_a_function_that_is_not_deterministic_keeps_its_cache(tmp_path):
    data = Dataset.range(6).host_map(lambda x: os.urandom(16))
    first = listed(data.cache(tmp_path / "cache"))
    with pytest.warns(UserWarning, match="not deterministic.*version="):
        assert listed(data.cache(tmp_path / "cache")) == first


def test_a_version_stands_in_for_the_functions_and_not_for_the_data(tmp_path):
    def cached(function, version, size=3):
        data = Dataset.range(size).host_map(function)
        return listed(data.cache(tmp_path / "c", version=version))

    assert cached(lambda x: x + 1, "a") == cached(lambda x: pytest.fail("run"), "a") == [1, 2, 3]
    assert cached(lambda x: x + 2, "b") == [2, 3, 4]
    assert cached(lambda x: x + 3, "b", size=2) == [3, 4]
    with pytest.raises(jf.ArgumentError, match="string or an integer"):
        cached(abs, object())


def test_a_released_cache_is_reused(tmp_path):
    path = Path(shutil.copy(Path(__file__).parents[1] / "stored" / "cache-v1.roots.bin", tmp_path))
    before = identity_of(path)
    assert listed(Dataset.from_tensor_slices(np.float32([1, 4, 9, 16])).host_map(np.sqrt).cache(path)) == [
        1,
        2,
        3,
        4,
    ]
    assert identity_of(path) == before


def test_each_of_two_writers_of_one_name_gets_its_own_data(tmp_path, monkeypatch):
    write, rivals, turns = cache_file.atomic_write, [], itertools.count()

    @contextlib.contextmanager
    def overtaken(path):
        with write(path) as file:
            yield file
        if next(turns) == 0:
            rivals.append(Dataset.range(10, 14).cache(path))

    monkeypatch.setattr(cache_file, "atomic_write", overtaken)
    mine = Dataset.range(3).cache(tmp_path / "cache")
    assert (listed(mine), listed(rivals[0])) == ([0, 1, 2], [10, 11, 12, 13])


def test_a_sources_transform_counts_and_its_records_count_under_a_version(tmp_path):
    def cached(records, rare, **version):
        source = Dataset.from_source(records, transform=lambda x: -1 if x == rare else x)
        return listed(source.cache(tmp_path / "c", **version))

    numbers = list(range(500))
    assert [cached(numbers, rare).index(-1) for rare in (77, 78)] == [77, 78]
    assert [cached(numbers, rare, version=1).index(-1) for rare in (77, 78)] == [77, 77]
    assert cached(numbers[::-1], 0, version=1).index(-1) == 499
