"""The choice of a number of threads, on a model of what calls cost."""

import numpy as np
import pytest

import jaxflow as jf
from jaxflow.data.readers import tuner


def simulated(seconds, cpu, speed_up, blocks=100, size=256, crowded=0):
    """The time taken as a share of that without threads, and the last number of threads.

    After the first block, threads gain nothing on the first `crowded` calls of each.
    """
    chooser, total = tuner.Tuner(), 0.0
    for block in range(blocks):
        left = size
        while left:
            stretch = chooser.plan(left)
            threads = min(stretch.threads, stretch.calls)
            slow = np.clip(left - size + crowded, 0, stretch.calls) if block else 0
            wall = seconds * (slow + (stretch.calls - slow) / (speed_up(threads) if threads > 1 else 1))
            if stretch.is_timed:
                chooser.note_times(stretch, wall, stretch.calls * cpu)
            left, total = left - stretch.calls, total + wall
        chooser.note_block()
    return total / (blocks * size * seconds), stretch.threads


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(tuner, "core_count", lambda: 4)


def test_code_that_holds_the_gil_gets_no_threads():
    share, threads = simulated(5e-4, 5e-4, lambda threads: 1 / 1.4)
    assert threads == 1 and share < 1.01


def test_code_that_computes_without_the_gil_gets_a_thread_for_each_core():
    share, threads = simulated(5e-4, 5e-4, lambda threads: min(threads, 4))
    assert threads == 4 and share < 0.26


def test_a_consumer_that_takes_the_cores_for_a_while_does_not_cost_the_threads():
    share, threads = simulated(5e-4, 5e-4, lambda threads: min(threads, 4), crowded=64)
    assert threads == 4 and share < 0.45


def test_code_that_waits_gets_many_threads_even_in_small_blocks():
    assert simulated(0.02, 1e-4, lambda threads: threads)[1] == 32
    assert simulated(0.02, 1e-4, lambda threads: threads, size=2)[0] < 0.6


def test_quick_calls_are_never_tried_on_threads():
    assert simulated(1e-5, 1e-5, lambda threads: 0.01) == (pytest.approx(1), 1)


def test_a_later_pass_goes_on_from_what_the_first_found(monkeypatch):
    asked, plan = set(), tuner.Tuner.plan
    monkeypatch.setattr(tuner.Tuner, "plan", lambda self, left: asked.add(self) or plan(self, left))
    first, second = (jf.Dataset.range(8).host_map(abs) for _ in range(2))
    for data, tuners in (first, 1), (first, 1), (second, 2):
        assert list(data.as_numpy_iterator()) == list(range(8))
        assert len(asked) == tuners
