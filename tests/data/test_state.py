"""Iterator states, and what counts as the same pipeline."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset
from tests.data.pipelines import X, listed, plain, stream

STORED = Path(__file__).parents[1] / "stored" / "iterator-states-v1.json"


def stored_pipelines():
    """Between them they have every kind of cursor."""
    numbers = (
        Dataset.range(20)
        .shuffle()
        .repeat()
        .enumerate()
        .filter(lambda i, x: x % 3 > 0)
        .map(lambda i, x: i + x)
    )
    mixed = Dataset.sample_from_datasets([numbers, stream(Dataset.range(4)).repeat()], seed=1)
    inner = mixed.flat_map(lambda x: Dataset.range(3).take(x % 4)).concatenate(Dataset.range(2))
    words = Dataset.from_generator(lambda: ({"word": "é" * n, "n": n} for n in range(30)))
    sequences = Dataset.from_tensor_slices(jf.Ragged.from_list([np.arange(n) for n in range(15)]))
    return {
        "indexed": Dataset.from_tensor_slices(X).shuffle().batch(1),
        "device": inner.shuffle(4).window(3, 2, drop_remainder=True).take(10),
        "host": words.shuffle(3)
        .host_map(lambda record: record["word"])
        .flat_map(lambda w: Dataset.from_tensor_slices([w, "x"]))
        .take(10),
        "pack": sequences.pack(10),
        "buckets": sequences.bucket_by_sequence_length(None, [4, 8], 2),
    }


@pytest.mark.parametrize("name", ["indexed", "device", "host", "pack", "buckets"])
def test_version_1_states_still_open(name):
    dataset = stored_pipelines()[name]
    resumed = dataset.as_numpy_iterator()
    resumed.set_state(json.loads(STORED.read_text())[name])
    assert [plain(element) for element in resumed] == listed(dataset, seed=5, epoch=1)[3:] != []


def test_resuming_far_into_a_stream_is_direct_and_the_state_is_small():
    dataset = Dataset.range(1000).shuffle().repeat().skip(10**12).filter(lambda x: x % 2 == 0).batch(8)
    iterator, resumed = dataset.iterate(), dataset.iterate()
    for _ in range(2):
        next(iterator)
        resumed.set_state(iterator.get_state())
        assert plain(next(resumed)) == plain(next(iterator))
    assert len(json.dumps(resumed.get_state())) < 1200


def test_a_state_of_another_pipeline_is_refused():
    state = Dataset.range(10).shuffle().batch(2).iterate().get_state()
    for other, message in [
        (Dataset.range(11).shuffle().batch(2), r"range\(0, 10, 1\)"),
        (Dataset.range(10).shuffle(seed=1).batch(2), "seed=1"),
        (Dataset.range(10).shuffle().batch(3), r"batch\(3\)"),
        (Dataset.range(10).batch(2), "shuffle"),
    ]:
        with pytest.raises(jf.StateError, match=message):
            other.iterate().set_state(state)
    same = Dataset.range(10).shuffle().batch(2).iterate()
    for damaged, message in [
        ({}, "not a state"),
        (state | {"position": 1}, "checksum"),
        (state | {"version": 3}, "Upgrade"),
    ]:
        with pytest.raises(jf.StateError, match=message):
            same.set_state(damaged)
