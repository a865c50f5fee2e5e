"""Deciding which part each row belongs to, for `split` and `folds`.

These choices are a stored format: no result here may change. So floats are only ever added one after another,
which rounds alike on every machine.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxflow.core.engine import HostEngine
from jaxflow.core.keys import Key
from jaxflow.core.permutation import permute

# So many of the largest groups are placed one by one. That is enough to even out what dealing the rest leaves.
_PLACED_SINGLY = 10_000
# Even classes make even sizes, so the size only has to settle what they leave open.
_SIZE_WEIGHT = 0.25


def part_sizes(shares: Sequence[float], count: int) -> list[int]:
    """Whole numbers in about these shares, which add up to `count`."""
    ends = [min(round(share * count), count) for share in itertools.accumulate(shares[:-1])]
    return [stop - start for start, stop in itertools.pairwise([0, *ends, count])]


def shuffled_range(key: Key, count: int) -> np.ndarray:
    return permute(HostEngine(), key, np.arange(count), count)


def allot_rows(classes: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """A part for each row, such that the parts have these sizes and each class is spread in proportion."""
    parts, left = np.zeros(len(classes), int), np.argsort(classes, kind="stable")
    for part, size in enumerate(sizes):
        # Evenly spaced picks from rows sorted by class take each class's share, to within one row.
        marks = (np.arange(len(left) + 1) * size + len(left) // 2) // max(len(left), 1)
        picked = np.diff(marks) > 0
        parts[left[picked]], left = part, left[~picked]
    return parts


def deal_rows(key: Key, classes: np.ndarray, count: int) -> np.ndarray:
    """One of `count` parts for each row. The parts' sizes, and their rows of any class, differ by at most one."""
    order = shuffled_range(key, len(classes))
    parts = np.empty(len(classes), int)
    parts[order[np.argsort(classes[order], kind="stable")]] = np.arange(len(classes)) % count
    return parts


def allot_groups(key: Key, classes: np.ndarray, groups: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """A part for each row, the same for all of a group. Classes and groups are numbered from 0, without gaps.

    No share may be 0, and there must be a group for each. Large groups are placed first, each where it least
    upsets the parts' sizes and their shares of each class.
    """
    sizes, totals, weights = np.bincount(groups), np.bincount(classes), np.asarray(shares, np.float64)
    pairs, counts = np.unique(groups.astype(np.int64) * len(totals) + classes, return_counts=True)
    owners, kinds = np.divmod(pairs, len(totals))
    starts = np.searchsorted(owners, np.arange(len(sizes) + 1))

    # A group counts as large by how far it moves the balance. Those within a factor of two of each other stay
    # in random order, or the seed would often change nothing.
    class_shares = counts / totals[kinds]
    impacts, order = np.bincount(owners, counts * class_shares), shuffled_range(key, len(sizes))
    order = order[np.argsort(-np.frexp(impacts[order])[1], kind="stable")]
    large, small = np.split(order, [max(_PLACED_SINGLY, len(shares))])

    parts = np.full(len(sizes), -1)
    commonest = kinds[np.lexsort((-counts, owners))[starts[:-1]]]
    strata = commonest[small] * (sizes.max() + 1) + sizes[small]
    parts[small] = allot_rows(strata, part_sizes(shares, len(small)))
    held, is_dealt = np.zeros((len(shares), len(totals)), np.int64), parts[owners] >= 0
    np.add.at(held, (parts[owners[is_dealt]], kinds[is_dealt]), counts[is_dealt])
    filled = held.sum(axis=1)

    for left, group in zip(range(len(large), 0, -1), large, strict=True):
        its = slice(starts[group], starts[group + 1])
        # How much the chi-squared distance from the parts' shares would grow, over the classes and the size.
        by_class = (held[:, kinds[its]] + counts[its] / 2) * class_shares[its]
        by_size = (filled + sizes[group] / 2) * (sizes[group] / len(groups))
        costs = (by_class.cumsum(axis=1)[:, -1] + _SIZE_WEIGHT * by_size) / weights
        if np.count_nonzero(filled == 0) == left:
            costs[filled > 0] = np.inf
        part = parts[group] = costs.argmin()
        held[part, kinds[its]] += counts[its]
        filled[part] += sizes[group]
    return parts[groups]
