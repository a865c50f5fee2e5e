"""Random chains of host stages, random stages and chosen rows, mixed with the others, against a Python list.

A step takes a dataset of integers, the list of them, and two small numbers. Where its result is random, it checks
what must hold of any draw, and later steps go on from the list that was drawn.
"""

import atexit
import itertools
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxflow as jf
from jaxflow import Dataset
from tests.data.pipelines import in_blocks, listed, noise, on_host, without_noise
from tests.data.test_compositions import STEPS, small, weighed
from tests.data.test_contract import check_resume
from tests.data.test_pack import cut_by_hand, fitted_by_hand

INTEGER, SEQUENCE = jf.Spec((), "int32"), jf.Spec((None,), "int32")
SOURCES = {
    "device": Dataset.range,
    "host": on_host,
    "blocks": lambda size: in_blocks(size // 3, 0, size // 2, size - size // 3 - size // 2),
    "generator": lambda size: Dataset.from_generator(lambda: range(size), INTEGER),
}
# A step that needs what the dataset lacks must say so, and is then left out.
REFUSALS = "random access|read in order|between epochs|after repeat|repeat a row|finite datasets"
FOLDER = tempfile.TemporaryDirectory()
atexit.register(FOLDER.cleanup)
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*takes each row from another of this dataset's stored blocks"
)


def permuted(dataset, values):
    drawn = listed(dataset)
    assert sorted(drawn) == sorted(values)
    return dataset, drawn


def host_map(d, v, a, b, executor="threads"):
    mapped = d.host_map(lambda batch: (batch * a + b) % 97, 2, INTEGER, batch_size=a, executor=executor)
    return mapped, [(x * a + b) % 97 for x in v]


def host_filter(d, v, a, b):
    kept = d.host_filter(lambda x: x % (a + 1) != b - 1, batch_size=b if a % 2 else None)
    return kept, [x for x in v if x % (a + 1) != b - 1]


def interleave(d, v, a, b):
    waiting, found = (iter(range(x, x + x % 4)) for x in v), []
    slots = [next(waiting, None) for _ in range(a)]
    while any(slots):
        for index, slot in enumerate(slots):
            found += (block := list(itertools.islice(slot or (), b)))
            slots[index] = slot if len(block) == b else next(waiting, None)
    inner = d.interleave(
        lambda x: Dataset.from_source(np.arange(x, x + x % 4, dtype=np.int32), INTEGER), a, b, a
    )
    return inner, found


def saved(d, v, a=1, b=1):
    folder = Path(tempfile.mkdtemp(dir=FOLDER.name), "rows")
    kept = d.save(folder, freeze_randomness=True)
    return (kept if a % 2 else Dataset.load(folder)), v


def pack(d, v, a, b, split=True):
    sequences = d.host_map(lambda x: np.full(x % 5, x, np.int32), element_spec=SEQUENCE)
    sequences, lists = saved(sequences, v)[0] if b > 2 else sequences, [[x] * (x % 5) for x in v]
    if split:
        rows, expected = sequences.pack(a + 1), cut_by_hand(lists, a + 1)
    else:
        rows = sequences.pack(a + 1, split=False, overlong="split", buffer_size=b + 1)
        expected = fitted_by_hand(lists, a + 1, "split", b + 1)

    def number(row):
        return np.int32(weighed([[*row["tokens"], *row["segment_ids"], *row["positions"]]])[0])

    return rows.host_map(number, element_spec=INTEGER), [int(number(row)) for row in expected]


def mix(d, v, a, b):
    mixture = Dataset.mix([d, Dataset.range(-a, 0)], {0: [a, b], 5: [3, 1]})
    drawn = listed(mixture.take(len(v) + 3 + b))
    for part, cycle in [([x for x in drawn if x >= 0], v), ([x for x in drawn if x < 0], range(-a, 0))]:
        assert part == list(itertools.islice(itertools.cycle(cycle), len(part))) or (
            cycle is v and d._is_random
        )
    return mixture.skip(b - 1).take(len(v) + 4).map(abs), [abs(x) for x in drawn[b - 1 :]]


def indices(d, v, a, b):
    chosen = [(i * a + b) % len(v) for i in range(len(v) // 2 + a)]
    chosen = sorted(chosen) if b > 2 else chosen
    return d[chosen], [v[i] for i in chosen]


def mask(d, v, a, b):
    keep = [i % (a + 1) != b - 1 for i in range(len(v))]
    return d[keep], list(itertools.compress(v, keep))


def folds(d, v, a, b):
    arguments = {"seed": a, "stratify": np.array(v) % 2, "groups": np.arange(len(v)) // 2 if b > 2 else None}
    rows = listed(on_host(len(v)).folds(2, **arguments)[a % 2][b % 2])
    return d.folds(2, **arguments | {"stratify": lambda x: x % 2})[a % 2][b % 2], [v[i] for i in rows]


def sample(d, v, a, b):
    sampled = d.sample(lambda x: x >= v[0], len(v) + a - b + 1)
    drawn = listed(sampled)
    assert len(drawn) == len(v) + a - b + 1 and set(drawn) <= {x for x in v if x >= v[0]}
    return sampled, drawn


def basic(name):
    def step(d, v, a, b):
        dataset = STEPS[name][0](d, a, b)
        draws_afresh = d._is_random and name in ("repeat", "cycle", "concatenate")
        return dataset, listed(dataset) if draws_afresh else STEPS[name][1](v, a, b)

    return step


NEWER = {
    "host_map": host_map,
    "host_filter": host_filter,
    "interleave": interleave,
    "save": saved,
    "pack": pack,
    "pack whole": lambda d, v, a, b: pack(d, v, a, b, split=False),
    "mix": mix,
    "shuffle": lambda d, v, a, b: permuted(d.shuffle(a + 1, reshuffle_each_iteration=b > 1), v),
    "block_shuffle": lambda d, v, a, b: permuted(
        d.block_shuffle(a + b, b, reshuffle_each_iteration=a > 1), v
    ),
    "own blocks": lambda d, v, a, b: permuted(d.block_shuffle(a + b), v),
    "indices": indices,
    "mask": mask,
    "folds": folds,
    "sample": sample,
}
EVERY = {name: basic(name) for name in STEPS} | NEWER
EVERY["processes"] = lambda d, v, a, b: host_map(d, v, a, b, "processes")
# So many elements let these steps make folds, draw and learn a spec.
FEWEST = {"folds": 3, "sample": 3, "indices": 1, "mix": 1, "interleave": 1}


def build(source, size, chain):
    dataset, values = SOURCES[source](size), list(range(size))
    for name, a, b in chain:
        if len(values) >= FEWEST.get(name, 0):
            try:
                dataset, values = EVERY[name](dataset, values, a, b)
            except (jf.ArgumentError, jf.UsageError) as refusal:
                if name not in NEWER or not re.search(
                    REFUSALS + "|needs a block_size" * (name == "own blocks"), str(refusal)
                ):
                    raise
    assert listed(dataset) == values
    assert dataset.cardinality() in (len(values), jf.UNKNOWN)
    return dataset.random_map(noise), values


def check_readers(source, size, chain):
    dataset, values = build(source, size, chain)
    assert without_noise(listed(dataset)) == values
    jf.testing.check_dataset(dataset)


steps = st.tuples(st.sampled_from(sorted(NEWER)) | st.sampled_from(sorted(STEPS)), small, small)
sources, sizes, chains = (
    st.sampled_from(sorted(SOURCES)),
    st.integers(0, 11),
    st.lists(steps, min_size=2, max_size=5),
)
seeded = settings(deadline=None, derandomize=True, database=None)


@settings(seeded, max_examples=6)
@given(sources, sizes, chains, st.sampled_from([1, 100, 10_000]))
@example("device", 5, [("folds", 1, 2), ("host_filter", 4, 1)], 100)
def test_resuming_at_every_position(source, size, chain, chunk_bytes):
    dataset, _ = build(source, size, chain)
    elements = listed(dataset, seed=3, epoch=2)
    check_resume(dataset.with_options(jf.Options(chunk_bytes=chunk_bytes)), elements)


@pytest.mark.slow
@settings(seeded, max_examples=5)
@given(sources, sizes, chains)
def test_every_reader(source, size, chain):
    check_readers(source, size, chain)


@pytest.mark.slow
@settings(seeded, max_examples=1)
@given(sources, st.integers(3, 6), chains, st.integers(0, 2))
def test_worker_processes(source, size, chain, place):
    dataset, _ = build(source, size, [*chain[:place], ("processes", 2, 3), *chain[place:2]])
    check_resume(dataset.take(4), listed(dataset, seed=3, epoch=2)[:4])
