"""What the two forms of `pack` share: its arguments, and the rows that they make."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import jax
import numpy as np

from jaxflow.core import packing
from jaxflow.core.aliases import Block, ElementSpec
from jaxflow.core.blocks import refuse_uneven_lists
from jaxflow.core.errors import DataError
from jaxflow.core.packing import Plan
from jaxflow.core.sequences import lengths_of
from jaxflow.core.spec import Spec
from jaxflow.data.protocol.measuring import Measure, measure_of
from jaxflow.data.protocol.stage import Stage

Overlong = Literal["error", "truncate", "split"]


@dataclass(frozen=True)
class Rule:
    size: int
    split: bool = True
    overlong: Overlong = "split"
    buffer_size: int = 0

    def __str__(self) -> str:
        whole = f", split=False, overlong={self.overlong!r}, buffer_size={self.buffer_size}"
        return f"pack({self.size}{'' if self.split else whole})"

    def spec(self, sequences: Stage) -> ElementSpec:
        if not all(spec.shape for spec in jax.tree.leaves(sequences.spec)):
            raise DataError(
                f"pack() needs sequences, not {sequences.spec}. Drop the other fields with map()."
            )
        tokens = jax.tree.map(lambda spec: Spec((self.size, *spec.shape[1:]), spec.dtype), sequences.spec)
        numbers = Spec((self.size,), np.int32)
        return {"tokens": tokens, "segment_ids": numbers, "positions": numbers}

    def fitted(self, lengths: np.ndarray, first: int) -> Plan:
        """The plan for one group of whole sequences, which begins with the input's element `first`."""
        if self.overlong == "error" and (overlong := np.flatnonzero(lengths > self.size)).size:
            raise DataError(
                f"pack({self.size}, split=False): sequence {first + overlong[0]} has {lengths[overlong[0]]} "
                'steps, more than a row.\n    pass overlong="truncate" to drop its end, or overlong="split" '
                "to give it several rows"
            )
        kept = np.minimum(lengths, self.size) if self.overlong == "truncate" else lengths
        return packing.best_fit(kept, self.size)

    @staticmethod
    def lengths_in(sequences: Block) -> np.ndarray:
        return _common(map(lengths_of, jax.tree.leaves(sequences)))

    def rows(self, plan: Plan, sequences: Block) -> Block:
        if len(jax.tree.leaves(sequences)) > 1:
            self.lengths_in(sequences)  # A plan may have been made from one field.
        refuse_uneven_lists(sequences, "pack()")
        after = packing.gaps(plan, self.size)
        segments, positions = packing.segments_and_positions(plan, after, self.size)
        tokens = jax.tree.map(lambda column: packing.filled(plan, after, column), sequences)
        return {"tokens": tokens, "segment_ids": segments, "positions": positions}


def measure_all(stage: Stage) -> Measure | None:
    """How to learn the one length of all an element's fields, if that takes no reading."""
    measures = [measure_of(stage, leaf) for leaf in range(len(jax.tree.leaves(stage.spec)))]
    known = [each for each in measures if each]
    return (lambda addresses: _common(each(addresses) for each in known)) if known == measures else None


def _common(lengths: Iterable[np.ndarray]) -> np.ndarray:
    first, *others = lengths
    if any((other != first).any() for other in others):
        raise DataError("pack(): the sequences in one element must have the same length.")
    return first
