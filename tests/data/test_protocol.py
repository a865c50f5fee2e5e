"""What the author of a new stage can count on: it works everywhere, or it fails loudly."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset
from jaxflow.core.pytree import pytree, static
from jaxflow.data.protocol.host_stream import HostStream
from jaxflow.data.protocol.stage import Stage, Unary
from tests.data.pipelines import listed, on_host, stream


@pytree
class Rotate(Unary):
    by: int = static()

    name = "rotate"

    def locate(self, engine, key, indices):
        return self.parent.locate(engine, key, (indices + self.by) % self.extent.length)


class Totals(NamedTuple):
    input: object
    total: int


@pytree
class RunningTotal(HostStream, Unary):
    """Reads more than it is asked for, which the base must keep."""

    name = "running_total"

    @cached_property
    def extent(self):
        return self.parent.extent.regrouped()

    def start(self, context):
        return Totals(context.start(self.parent), 0)

    def read(self, context, state, want):
        cursor, block = context.read(self.parent, state[0], want + 3)
        totals = None if block is None else (state[1] + np.cumsum(block)).astype(block.dtype)
        return Totals(cursor, state[1] if block is None else totals[-1]), totals


def then(dataset, kind, *parameters):
    return dataset._then(kind(dataset._stage, *parameters))


def test_the_protocol_is_small():
    assert len([name for name in dir(Stage) if not name.startswith("_")]) <= 17


def test_a_stage_that_only_locates_is_never_skipped():
    assert listed(then(Dataset.range(4), Rotate, 1)) == [1, 2, 3, 0]
    assert listed(then(Dataset.range(5).batch(2), Rotate, 2)) == [[4], [0, 1], [2, 3]]
    in_order = Dataset.range(2).flat_map(lambda n: Dataset.range(2).map(lambda i: 2 * n + i))
    assert listed(then(in_order, Rotate, 1)) == [1, 2, 3, 0]
    with pytest.raises(jf.UsageError, match=r"rotate\(by=1\) has no advance"):
        then(stream(Dataset.range(4)), Rotate, 1)


def test_a_parameter_counts_for_caches_and_states(tmp_path):
    for by in (1, 2):
        assert listed(then(Dataset.range(500), Rotate, by).cache(tmp_path / "c", version=1))[0] == by
    with pytest.raises(jf.StateError, match="by=1"):
        then(Dataset.range(4), Rotate, 2).iterate().set_state(
            then(Dataset.range(4), Rotate, 1).iterate().get_state()
        )


@pytest.mark.parametrize("written", ["fetch", "fetch_block", "advance", "variant_spec"])
def test_a_half_written_stage_cannot_be_defined(written):
    with pytest.raises(jf.UsageError, match=f"has {written}, so it needs"):
        type("Half", (Unary,), {written: lambda *arguments: None})


def test_a_host_stream_may_read_any_amount():
    jf.testing.check_dataset(then(on_host(20), RunningTotal), np.cumsum(range(20)))
