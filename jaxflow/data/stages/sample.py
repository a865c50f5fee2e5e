"""`sample`: rows drawn by weight, with replacement. The draws are a stored format, and may not change."""

import warnings
from functools import cached_property

import numpy as np

from jaxflow.core import counter
from jaxflow.core.aliases import Address, Array
from jaxflow.core.arguments import integer
from jaxflow.core.engine import Engine
from jaxflow.core.errors import ArgumentError
from jaxflow.core.keys import Key, Seed, word
from jaxflow.core.pytree import pytree, static
from jaxflow.core.spec import is_numeric, spec_of
from jaxflow.data.functions.deferred import Reordering
from jaxflow.data.options import Settings
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.extent import Extent, check_length
from jaxflow.data.protocol.keys import Draw, Randomness, at_position
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.stages.row_values import RowValues, fixed_rows, row_values
from jaxflow.data.stages.select import beside
from jaxflow.data.stages.shuffle import scatters_blocks

_BITS = 53  # as many as a float64 has


@pytree
class Sample(Reordering):
    """The rows share out the numbers below 2**53 by weight. Position i is the row that owns a random one."""

    ends: Array  # of each row's numbers, as a high and a low uint32, since JAX may have no wider integer
    draw: Draw
    count: int = static()

    name = "sample"

    def describe(self) -> str:
        return f"sample({self.count}, {self.draw})"

    @cached_property
    def extent(self) -> Extent:
        return Extent.of([self.parent.extent], self.count, self.count, prefers_sequential=False)

    @cached_property
    def randomness(self) -> Randomness:
        return self.parent.randomness.drawing(self.draw, self.name)

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies("sample", choice=self.ends)

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        own = self.draw.key(key, self.name, self.randomness)
        high, low = at_position(own, "row", counter.from_index(indices))
        high = high >> word(64 - _BITS)

        def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            first, last = bounds
            middle = first + (last - first) // 2
            end = engine.take(self.ends, middle)
            is_later = (end[..., 0] < high) | ((end[..., 0] == high) & (end[..., 1] <= low))
            return engine.xp.where(is_later, middle + 1, first), engine.xp.where(is_later, last, middle)

        last_row = self.parent.extent.length - 1
        rows, _ = engine.times(last_row.bit_length(), halve, (0 * indices, 0 * indices + last_row))
        return self.parent.locate(engine, key, rows)


def weighted_sample(
    stage: Stage, settings: Settings, weights: RowValues, count: int | None, seed: Seed | None
) -> Stage:
    draw, stage = Draw.of(seed), fixed_rows(stage, settings, "sample")
    count = stage.extent.length if count is None else integer(count, "sample()'s count", 0)
    if not stage.extent.length:
        if count:
            raise ArgumentError(f"sample() cannot draw {count} rows from an empty dataset.")
        return stage
    ends = _ends(_checked(row_values(stage, settings, weights, "sample", "weights")))
    if scatters_blocks(stage):
        warnings.warn(
            "sample() takes each row from another of this dataset's stored blocks, and so reads a whole block "
            "for nearly every row.\n    cache() or save() the data first",
            stacklevel=3,
        )
    return Sample(stage, beside(stage, ends), draw, check_length(count, "sample()"))


def _checked(fields: list[np.ndarray]) -> np.ndarray:
    weights = fields[0]
    if len(fields) > 1 or weights.ndim > 1 or not is_numeric(weights.dtype) or weights.dtype.kind == "c":
        found = ", ".join(str(spec_of(field[0])) for field in fields)
        raise ArgumentError(f"sample()'s weights must be one real number for each element, not {found}.")
    weights = weights.astype(np.float64)
    if len(wrong := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ArgumentError(
            f"sample()'s weights must be finite and at least 0, but that of row {wrong[0]} is {weights[wrong[0]]}."
        )
    if not weights.any():
        raise ArgumentError("sample()'s weights are all 0, so no row can be drawn.")
    return weights


def _ends(weights: np.ndarray) -> np.ndarray:
    # Rounded to float32, weights give the same draws whether NumPy or JAX held them. A power of two scales exactly.
    rounded = np.ldexp(weights, -np.frexp(weights.max())[1]).astype(np.float32)
    sums = np.cumsum(rounded, dtype=np.float64)
    ends = np.ldexp(sums / sums[-1], _BITS).astype(np.int64)
    return np.stack([word(ends >> 32), word(ends)], axis=1)
