import itertools
import math

import jax
import numpy as np
import pytest
from scipy import stats

from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.keys import fold, run_key
from jaxflow.core.permutation import permute


def orders(size, count, indices=None):
    """One row for each of `count` keys."""
    indices = np.arange(size) if indices is None else np.array(indices)
    key = fold(run_key(0, 0), np.arange(count).repeat(len(indices)))
    return permute(HostEngine(), key, np.tile(indices, count), size).reshape(count, -1)


@pytest.mark.parametrize("size", [1, 2, 3, 255, 256, 257, 1000, 65_537, 262_145])
def test_every_index_appears_once_on_both_engines(size):
    key = run_key(size, 0)
    order = permute(HostEngine(), key, np.arange(size), size)
    assert np.array_equal(np.sort(order), np.arange(size))
    assert np.array_equal(order, jax.jit(lambda i: permute(Engine(), key, i, size))(np.arange(size)))


@pytest.mark.parametrize("size", [257, 1000, 20_000])
def test_many_indices_of_several_keys_go_where_a_few_do(size):
    few = np.arange(0, size, size // 8)
    assert np.array_equal(orders(size, 3)[:, few], orders(size, 3, few))


@pytest.mark.parametrize("size", [65_537, 262_145])
def test_neighbours_are_uncorrelated(size):
    order = orders(size, 1)[0]
    for other in (np.arange(size), np.roll(order, 1), np.roll(order, 256), np.roll(order, 512)):
        assert abs(np.corrcoef(order, other)[0, 1]) < 4.5 / math.sqrt(size)
    assert abs(len(np.unique(np.diff(order) % size)) / size - (1 - 1 / math.e)) < 0.01


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_tiny_orders_are_equally_likely(size):
    _, counts = np.unique(orders(size, 12_000), axis=0, return_counts=True)
    assert len(counts) == math.factorial(size)
    assert stats.chisquare(counts).pvalue > 1e-4


@pytest.mark.parametrize("size", [257, 300, 1024, 16_385])
def test_pairs_of_indices_land_independently(size):
    landed = orders(size, 100_000, [0, 1, 32, size - 1])
    assert stats.chisquare(np.bincount(landed[:, 0], minlength=size)).pvalue > 1e-4
    for a, b in itertools.combinations(landed.T, 2):
        assert stats.chisquare(np.bincount((a - b) % size, minlength=size)[1:]).pvalue > 1e-4


def test_the_largest_size_stays_in_range():
    size = 2**31 - 1
    order = jax.jit(lambda i: permute(Engine(), run_key(1, 0), i, size))(np.arange(size - 5000, size))
    assert len(np.unique(order)) == 5000
    assert stats.kstest(np.asarray(order) / size, "uniform").pvalue > 1e-4
