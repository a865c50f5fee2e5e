"""Random permutations of `range(n)`, computed index by index in constant memory.

These orders are a stored format: no result here may change.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxflow.core.engine import Engine
from jaxflow.core.keys import Key, mix, word

# A Feistel network's halves are too narrow to mix evenly at or below this size.
_SMALL = 256
_SWAP_ROUNDS = 48
# Narrower halves need more rounds before pairs of indices land independently.
_WIDE = 2**14
# A table of a round's hashes pays once there are so many indices for each of its entries.
_TABLE_USES = 2


def permute(engine: Engine, key: Key, indices: Any, size: int) -> Any:
    """Where the permutation of `range(size)` that `key` selects sends each of `indices`."""
    if size <= 1:
        return indices
    return (swap_or_not if size <= _SMALL else _feistel)(engine, key, indices, size)


def swap_or_not(engine: Engine, key: Key, indices: Any, size: Any) -> Any:
    """The swap-or-not shuffle of Hoang, Morris and Rogaway: uniform at tiny sizes, and `size` may be traced."""
    xp, modulus = engine.xp, word(size)

    def round_numbers(step: Any) -> tuple[Any, Any]:
        secret = _round_key(key, step)
        return ~secret, mix(secret) % modulus + modulus

    # On a few indices NumPy's time goes to its calls, so it works out all rounds' numbers in one.
    few = engine.on_host and np.size(indices) <= _SMALL
    steps = np.arange(_SWAP_ROUNDS).reshape(-1, *[1] * np.ndim(indices))
    secrets, sums = round_numbers(steps) if few else ((), ())

    def swap(step: Any, x: Any) -> Any:
        secret, total = (secrets[step], sums[step]) if few else round_numbers(step)
        partner = (total - x) % modulus
        return xp.where(mix(xp.maximum(x, partner) ^ secret) >> word(31) == 1, partner, x)

    return engine.times(_SWAP_ROUNDS, swap, word(indices)).astype(indices.dtype)


def _feistel(engine: Engine, key: Key, indices: Any, size: int) -> Any:
    # An index is a point on a grid, 2**bits wide and just tall enough. Few points lie past `size`,
    # so few need a second trip; adding, unlike xor, also gives odd permutations.
    xp = engine.xp
    bits = (size.bit_length() + 1) // 2
    mask, height = word(2**bits - 1), word(-(-size // 2**bits))
    count = 4 if size > _WIDE else 7

    def double_round(key: Key, step: Any, point: Any) -> Any:
        row, column = point
        secret = _round_key(key, step)
        column = (column + _across(secret, row)) & mask
        row = row + _down(secret, column, height)
        return xp.minimum(row, row - height), column

    def walk(state: Any, times: Callable = engine.times, key: Key = key) -> Any:
        x, pending = state
        rounds = functools.partial(double_round, key)
        row, column = times(count, rounds, (x >> word(bits), x & mask))
        x = xp.where(pending, (row << word(bits)) | column, x)
        return x, x >= word(size)

    if engine.on_host and indices.size >= _TABLE_USES << bits:
        keys, which = _distinct(key, indices.shape)
        if indices.size >= _TABLE_USES * len(keys[0]) << bits:
            return _by_tables(keys, which, indices, size, bits, count)

    # An index out of range might never walk back into it.
    start = xp.minimum(word(indices), word(size - 1)), xp.ones(indices.shape, bool)
    if engine.on_host and indices.ndim:
        # NumPy, whose shapes are free, takes only the few points that need it on another trip.
        x, pending = walk(start)
        while pending.any():
            high, low = (np.broadcast_to(half, x.shape)[pending] if np.ndim(half) else half for half in key)
            x[pending], pending[pending] = walk((x[pending], True), key=(high, low))
        return x.astype(indices.dtype)

    def until_all_are_back() -> Any:
        return engine.loop(lambda state: state[1].any(), walk, start)[0].astype(indices.dtype)

    def counted() -> Any:
        # A GPU asks the host, and so waits for all that is queued, whether such a loop goes on.
        trips = _most_trips(size, int(height) << bits)
        unrolled = functools.partial(jax.lax.fori_loop, np.int32(0), unroll=True)
        return engine.times(trips, lambda _, state: walk(state, unrolled), start)[0].astype(indices.dtype)

    if engine.on_host:
        return until_all_are_back()
    return jax.lax.platform_dependent(cpu=until_all_are_back, default=counted)


def _across(secret: Any, row: Any) -> Any:
    return mix(row ^ secret)


def _down(secret: Any, column: Any, height: Any) -> Any:
    return (mix(column ^ ~secret) >> word(16)) * height >> word(16)


def _distinct(key: Key, shape: tuple[int, ...]) -> tuple[Key, np.ndarray]:
    """The distinct keys, of one or of one for each index, and which of them each index has."""
    if not np.ndim(key[0]) and not np.ndim(key[1]):
        return (word(key[0]).reshape(1), word(key[1]).reshape(1)), np.zeros(shape, np.int64)
    whole = np.asarray(key[0], np.uint64) << np.uint64(32) | np.asarray(key[1], np.uint64)
    distinct, which = np.unique(whole, return_inverse=True)
    return (word(distinct >> np.uint64(32)), word(distinct)), np.broadcast_to(
        which.reshape(whole.shape), shape
    )


def _by_tables(keys: Key, which: np.ndarray, indices: np.ndarray, size: int, bits: int, count: int) -> Any:
    """`_feistel` for many indices on the host. Each row and column of the grid is hashed once, and looked up."""
    mask, height = 2**bits - 1, -(-size // 2**bits)
    secrets, side = _round_key(keys, np.arange(count)[:, None])[..., None], word(np.arange(2**bits))
    # Each round has a line, in which the keys' tables lie end to end.
    across = _across(secrets, side).astype(np.int64).reshape(count, -1)
    down = _down(secrets, side, word(height)).astype(np.int64).reshape(count, -1)
    wrapped = np.arange(2 * height) % height

    def trip(x: np.ndarray, table: np.ndarray) -> np.ndarray:
        row, column = x >> bits, x & mask
        for step in range(count):
            column = (column + across[step].take(table + row)) & mask
            row = wrapped.take(row + down[step].take(table + column))
        return row << bits | column

    tables = which << bits
    x = trip(np.minimum(word(indices), word(size - 1)).astype(np.int64), tables)
    while (pending := x >= size).any():
        x[pending] = trip(x[pending], tables[pending])
    return x.astype(indices.dtype)


def _most_trips(size: int, points: int) -> int:
    """So many trips bring an index back, surely or but for a chance of 2**-100: less than one in all keys."""
    outside = points - size
    return min(outside + 1, math.ceil(100 / math.log2(points / outside))) if outside else 1


def _round_key(key: Key, step: Any) -> Any:
    with np.errstate(over="ignore"):
        return mix(key[0] + word(step) * word(0x9E3779B9)) ^ key[1]
