"""Where the epochs of a run lie in the passes over its data."""

import contextlib
from collections.abc import Callable

from jaxflow.core.errors import ArgumentError, StateError
from jaxflow.data.dataset import Dataset
from jaxflow.train.run.cursor import FeedCursor
from jaxflow.train.run.span import Span
from jaxflow.train.state import DataPosition


class Passes:
    """Moves a run's cursor from pass to pass. An epoch is one pass, unless the `span` ends it elsewhere."""

    def __init__(self, span: Span, cursor: FeedCursor) -> None:
        self._span, self._cursor = span, cursor
        # Whether passes are numbered apart from epochs. `epochs` is then a number of passes.
        self.are_counted = span.steps is not None or span.validate_every is not None

    @property
    def keep_place(self) -> bool:
        """Whether an epoch may begin elsewhere than at the start of the pass with its number."""
        return self.are_counted or self._span.steps_per_epoch is not None

    def position(self, buffer: bytearray | None = None) -> DataPosition:
        return self._cursor.position(buffer)._replace(counts_passes=self.are_counted)

    def seek(self, position: DataPosition | None, epoch: int, is_under_way: bool, exactly: bool) -> None:
        """Go to where a checkpoint or a state left the data. A state may have been given other data."""
        if position and position.counts_passes and not self._span.steps_per_epoch:
            self.are_counted = True
        if position and (self.keep_place or is_under_way):
            with contextlib.nullcontext() if exactly else contextlib.suppress(StateError):
                return self._cursor.seek(position)
        self._cursor.start(position.pass_number if position and position.counts_passes else epoch)

    def begin_epoch(self, epoch: int) -> None:
        if not self.keep_place:
            self._cursor.start(epoch)

    def carry_on(self) -> bool:
        """Go to the next pass, if this one has run out and the epoch under way crosses into that."""
        cursor = self._cursor
        is_last = self.are_counted and cursor.number + 1 == self._span.epochs
        if crosses := bool(cursor.ended and cursor.taken and self._span.crosses_passes and not is_last):
            cursor.start(cursor.number + 1)
        return crosses

    def leave_if(self, is_used_up: Callable[[], bool]) -> None:
        """Between epochs, go to the next pass if the last epoch has used this one up."""
        if self.are_counted and self._cursor.taken and is_used_up():
            self._cursor.start(self._cursor.number + 1)

    def is_over(self) -> bool:
        """Whether this pass is known, without reading on, to have no more batches."""
        return self._cursor.ended or self._cursor.taken == self._cursor.data._known_length

    def allow(self, epoch: int) -> bool:
        """Whether `epochs` leaves room for this one."""
        number = self._cursor.number if self.are_counted else epoch
        return self._span.epochs is None or number < self._span.epochs

    def end_with(self, epoch: int, step: int) -> bool:
        """Whether the run is known to end with this epoch, which has reached `step`."""
        if self._span.epochs is None:
            return step == self._span.steps
        if self.are_counted:
            return self.is_over() and self._cursor.number + 1 == self._span.epochs
        return epoch + 1 == self._span.epochs

    def expected_steps(self, taken: int, limit: int | None) -> int | None:
        """The steps, if they are known, of an epoch that has `taken` some and may take `limit`."""
        span, cursor, length = self._span, self._cursor, self._cursor.data._known_length
        if length is None or span.steps_per_epoch or (span.validate_every and span.steps):
            return limit
        passes = span.epochs - cursor.number if span.validate_every and span.epochs else 1
        steps = taken + passes * length - cursor.taken
        return steps if limit is None else min(steps, limit)


def steps_in(data: Dataset, caller: str, limit: str) -> int | None:
    """The batches in a pass, if that is known. Counting them would read the data an extra time."""
    if data._is_endless:
        raise ArgumentError(
            f"{caller}: the dataset is endless. Give {limit}=, add take(n) or remove repeat()."
        )
    return data._known_length
