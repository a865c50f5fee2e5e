"""One numbering for the forms of several stages whose elements end up in one stream."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

from jaxflow.data.protocol.shapes import Forms
from jaxflow.data.protocol.stage import Stage


class Numbering:
    """Each stage gets a range of numbers, and known forms of equal layout share the first of theirs."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        self._starts = [0, *itertools.accumulate(stage.forms.count for stage in stages)]
        self._groups: dict[int, dict[int, int]] = {}
        self._numbers: dict[tuple[int, int], int] = {}
        layouts: dict[int, object] = {}
        for index, stage in enumerate(stages):
            for form in stage.forms.known:
                layout = stage.layout(form)
                same = (n for n, group in self._groups.items() if index not in group and layouts[n] == layout)
                number = self._numbers[index, form] = next(same, self._starts[index] + form)
                self._groups.setdefault(number, {})[index] = form
                layouts[number] = layout

    def number(self, index: int, form: int) -> int:
        return self._numbers.get((index, form), self._starts[index] + form)

    def table(self, index: int) -> dict[int, int]:
        """The number of each form that stage `index` may give."""
        return {form: self.number(index, form) for form in self.stages[index].forms.possible}

    def members(self, number: int) -> dict[int, int]:
        """The stages that give elements of this number, each with its own form for them."""
        index = bisect.bisect_right(self._starts, number) - 1
        return self._groups.get(number) or {index: number - self._starts[index]}

    def layout(self, number: int) -> object:
        index, form = next(iter(self.members(number).items()))
        return self.stages[index].layout(form)

    def telling(self) -> tuple[int, ...]:
        return tuple(
            dict.fromkeys(
                self.number(i, form) for i, stage in enumerate(self.stages) for form in stage.telling
            )
        )

    def forms(self, order: Iterable[int] | None = None) -> Forms:
        """The forms of the stream. `order` lists the stages that it runs through, whole, if that is known."""
        count, is_open = self._starts[-1], any(stage.forms.open for stage in self.stages)
        runs = [stage.runs() for stage in self.stages]
        if order is None or is_open or len(self._groups) == 1 or None in runs:
            return Forms(count, tuple(self._groups), is_open)
        return Forms.in_order(count, ((self.number(i, form), n) for i in order for form, n in runs[i] or ()))
