"""`profile`, on a clock that only the pipeline's functions move."""

import types
from unittest.mock import ANY

import pytest

import jaxflow as jf
from jaxflow import Dataset
from jaxflow.data.readers import profile
from tests.data.pipelines import HOST_STREAMS, counted, listed, unless_sevenfold


@pytest.fixture
def spend(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(profile, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))

    def spend(seconds, result):
        now[0] += seconds
        return result

    return spend


def test_each_stage_is_charged_its_own_time(spend):
    def parse(x):
        return spend(0.004, x)

    def is_even(x):
        return spend(0.001, x % 2 == 0)

    source = Dataset.from_source(range(10**6), transform=lambda x: spend(0.003, x))
    lines = source.host_map(parse, 1).host_filter(is_even, 1).batch(5).profile(count=11).splitlines()
    assert [line.split() for line in lines[1:5]] == [
        ["from_source(<lambda>)", "100", "300.0", ANY, "333"],
        ["host_map(parse)", "100", "400.0", "50%", "250"],
        ["host_filter(is_even)", "50", "100.0", ANY, "500"],
        ["batch(5)", "10", "0.0", "0%"],
    ]
    assert lines[-1].startswith("Slowest: host_map(parse).") and 'executor="processes"' in lines[-1]


def test_advice_leaves_out_what_is_in_use_or_not_allowed(spend):
    assert "batch_size" not in counted(9).host_map(lambda x: spend(1, x), batch_size=2).profile()
    assert "cache" not in counted(9).host_map(lambda rng, x: spend(1, x), random=True).profile()


@pytest.mark.parametrize("name", ["generator mixed", "ignore_errors", "interleave", "pack", "buckets"])
def test_any_pipeline_can_be_profiled_and_is_left_as_it_was(name):
    dataset = HOST_STREAMS[name]()
    assert len(dataset.profile().splitlines()) == len(dataset.explain().splitlines()) + 3
    assert listed(dataset) == listed(HOST_STREAMS[name]())


def test_odd_cases():
    assert "one program" in Dataset.range(9).repeat().batch(2).profile(count=5)
    assert "empty" in counted(0).profile() and "Slowest" in counted(1).profile()
    with pytest.raises(jf.RecordError, match="element 3"):
        counted(9).host_map(unless_sevenfold).profile()
    with pytest.raises(jf.ArgumentError, match="count"):
        counted(9).profile(count=0)
