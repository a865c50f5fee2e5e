"""How many elements a stage has, and which of them can be reached by index."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.errors import ArgumentError

INFINITE = -1
UNKNOWN = -2


@dataclass(frozen=True)
class Extent:
    """Make one with `Extent.of`, which fills in what follows from the inputs.

    Where `length` is a count, `bound` equals it and `indexable_prefix` is at most it.
    """

    length: int  # a count, INFINITE or UNKNOWN
    bound: int | None  # at most how many elements there are
    indexable_prefix: int  # how many of the first elements `locate` can find
    may_not_end: bool  # an endless `repeat` upstream may go on for ever
    length_assumes_progress: bool  # `length` holds only if an endless filter never runs dry
    prefers_sequential: bool  # reading in order by index would repeat work
    stops_itself: bool  # something upstream, such as `take_while`, may end it all the same

    @classmethod
    def of(
        cls, inputs: Sequence["Extent"], length: int, indexable_prefix: int, **own: int | None
    ) -> "Extent":
        """The extent of a stage with these `inputs`. `own` has the fields that do not follow from theirs."""
        inherited = own.pop("bound", inputs[0].bound if inputs else None)
        bound = length if length >= 0 else inherited
        extent = cls(
            length,
            bound,
            indexable_prefix,
            bound is None and (length == INFINITE or any(each.may_not_end for each in inputs)),
            any(each.length_assumes_progress for each in inputs),
            any(each.prefers_sequential for each in inputs),
            any(each.stops_itself for each in inputs),
        )
        return dataclasses.replace(extent, **own)  # type: ignore[arg-type]

    def regrouped(self, **own: int | None) -> "Extent":
        """The extent of a stream that goes on for as long as this input does."""
        return Extent.of([self], INFINITE if self.length == INFINITE else UNKNOWN, 0, **own)

    def thinned(self, total: int | None = None, indexed: bool = False, **own: int | None) -> "Extent":
        """The extent of a stage that may give nothing for an input. It has `total` elements, if they were counted."""
        if total is not None:
            return Extent.of([self], total, total * indexed, **own)
        return self.regrouped(
            length_assumes_progress=self.length_assumes_progress or self.length == INFINITE, **own
        )

    @property
    def indexable(self) -> bool:
        return self.indexable_prefix == self.length

    @property
    def is_stream(self) -> bool:
        return not (self.indexable_prefix or self.indexable)

    @property
    def cursor_is_index(self) -> bool:
        return self.indexable and not self.prefers_sequential

    @property
    def sure_length(self) -> int:
        return UNKNOWN if self.length_assumes_progress else self.length

    @property
    def endless(self) -> bool:
        """Whether reading a whole pass would never return, as far as can be told without reading."""
        return self.length == INFINITE or (self.may_not_end and not self.stops_itself)


def check_length(length: int, label: str) -> int:
    if length > MAX_INDEX:
        raise ArgumentError(
            f"{label} has {length} elements, and an indexable dataset holds at most {MAX_INDEX}. "
            "Group them into rows, or concatenate() several datasets."
        )
    return length
