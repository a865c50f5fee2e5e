"""Iterator states that earlier code wrote, each with the elements that must follow it."""

import functools
import json
from pathlib import Path

import pytest

from jaxflow import Dataset
from tests.data.pipelines import HOST_STREAMS, TABLE, on_host, plain

STORED = Path(__file__).parents[1] / "stored" / "contract-states-v1.jsonl"
PIPELINES = {
    **{f"{name} on the device": functools.partial(row.build, Dataset.range) for name, row in TABLE.items()},
    **{f"{name} on the host": functools.partial(row.build, on_host) for name, row in TABLE.items()},
    **HOST_STREAMS,
}
CASES = {case["name"]: case for case in map(json.loads, STORED.read_text().splitlines())}
VERSION_2 = [
    json.loads(line)
    for path in sorted(STORED.parent.glob("*-states-v2.jsonl"))
    for line in path.read_text().splitlines()
]


def as_json(iterator):
    return json.loads(json.dumps([plain(element) for element in iterator]))


@pytest.mark.parametrize("name", CASES)
def test_a_released_state_is_followed_by_what_followed_it_then(name):
    dataset, case = PIPELINES[name](), CASES[name]
    assert as_json(dataset.as_numpy_iterator(seed=3, epoch=2)) == case["elements"]
    for state in case["states"]:
        resumed = dataset.as_numpy_iterator()
        resumed.set_state(state | {"pipeline": case["pipeline"]})
        saved_again = json.loads(json.dumps(resumed.get_state()))
        assert as_json(resumed) == case["elements"][state["position"] :]
        resumed.set_state(saved_again)
        assert as_json(resumed) == case["elements"][state["position"] :]


@pytest.mark.parametrize("case", VERSION_2, ids=lambda case: case["name"])
def test_a_version_2_state_is_followed_by_what_followed_it_then(case):
    resumed = PIPELINES[case["name"]]().as_numpy_iterator()
    resumed.set_state(case["state"])
    assert as_json(resumed) == case["rest"] != []
