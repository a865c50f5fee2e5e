"""One numbering for the variants of several stages whose elements end up in one stream."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

from jaxflow.core.aliases import ElementSpec
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Stage


class Numbering:
    """Each stage gets a range of numbers, and known variants of equal spec share the first of theirs."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        self._starts = [0, *itertools.accumulate(stage.shapes.count for stage in stages)]
        self._groups: dict[int, dict[int, int]] = {}
        self._numbers: dict[tuple[int, int], int] = {}
        specs: dict[int, ElementSpec] = {}
        for index, stage in enumerate(stages):
            for variant in stage.shapes.known:
                spec = stage.variant_spec(variant)
                same = (n for n, group in self._groups.items() if index not in group and specs[n] == spec)
                number = self._numbers[index, variant] = next(same, self._starts[index] + variant)
                self._groups.setdefault(number, {})[index] = variant
                specs[number] = spec

    def number(self, index: int, variant: int) -> int:
        return self._numbers.get((index, variant), self._starts[index] + variant)

    def table(self, index: int) -> dict[int, int]:
        """The number of each variant that stage `index` may give."""
        return {variant: self.number(index, variant) for variant in self.stages[index].shapes.possible}

    def members(self, number: int) -> dict[int, int]:
        """The stages that give elements of this number, each with its own variant for them."""
        index = bisect.bisect_right(self._starts, number) - 1
        return self._groups.get(number) or {index: number - self._starts[index]}

    def variant_spec(self, number: int) -> ElementSpec:
        index, variant = next(iter(self.members(number).items()))
        return self.stages[index].variant_spec(variant)

    def shapes(self, guessed: bool, order: Iterable[int] | None = None) -> Shapes:
        """The shapes of the stream. `order` lists the stages that it runs through, whole, if that is known."""
        each = [stage.shapes for stage in self.stages]
        shown = (
            self.number(i, variant) for i, shapes in enumerate(each) for variant in shapes.representative
        )
        examples = tuple(dict.fromkeys(shown)) if any(shapes.open for shapes in each) else ()
        shapes = Shapes(self._starts[-1], tuple(self._groups), examples, guessed=guessed)
        runs = [stage.shapes.order(stage.extent.length) for stage in self.stages]
        if order is None or shapes.open or shapes.single or None in runs:
            return shapes
        return shapes.in_order((self.number(i, variant), n) for i in order for variant, n in runs[i] or ())
