"""Refusing batches that would not take one run of rows from each lane of a `block_shuffle`."""

import itertools

from jaxflow.core.errors import ArgumentError
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.protocol.stored_blocks import keeps_positions
from jaxflow.data.stages.block_shuffle import BlockShuffle
from jaxflow.data.stages.concatenate import Concatenate
from jaxflow.data.stages.repeat import Repeat
from jaxflow.data.stages.slice import Slice


def check_lanes(stage: Stage, batch_size: int | None, label: str, shifter: Stage | None = None) -> None:
    """For batches of `stage`. Their size is None if they are not runs of one length."""
    if getattr(stage, "is_batch", False) or stage.extent.length == 0:
        return
    if not (isinstance(stage, BlockShuffle) and stage.lanes > 1):
        for each, start in zip(stage.inputs, _starts(stage), strict=False):
            is_shifted = start is None or (batch_size and start % batch_size)
            check_lanes(each, batch_size, label, stage if is_shifted else shifter)
        return
    size = stage.batch_size
    opening = f"block_shuffle(lanes={stage.lanes}, batch_size={size})"
    if batch_size != size:
        raise ArgumentError(
            f"{opening} is followed by {label}, so each process would read every lane.\n"
            f"    give both the size of the global batch, as in batch({size}), or leave out lanes"
        )
    if shifter is not None:
        repairs = {
            "repeat": f"write:  .batch({size}, drop_remainder=True).repeat()",
            "slice": f"cut before block_shuffle() or after {label}, or skip a multiple of {size}",
            "concatenate": "concatenate before block_shuffle(), or batch each part",
        }
        repair = repairs.get(shifter.name, "put block_shuffle() after it, or leave out lanes")
        raise ArgumentError(
            f"{shifter.describe()} would shift the lanes of {opening} against {label}, so each process would "
            f"read every lane.\n    {repair}"
        )


def _starts(stage: Stage) -> list[int | None]:
    """For each input, by how many positions its elements move. None where they do not move together."""
    lengths = [each.extent.length for each in stage.inputs]
    if isinstance(stage, Slice):
        return [stage.positions.start if stage.positions.step == 1 else None]
    if isinstance(stage, Repeat):
        return [0 if stage.count == 1 else lengths[0] if lengths[0] >= 0 else None]
    if isinstance(stage, Concatenate):
        starts = itertools.accumulate(lengths, initial=0)
        return [start if min(lengths[:i], default=0) >= 0 else None for i, start in enumerate(starts)]
    stays = stage.name in ("zip", "take", "take_while") or keeps_positions(stage)
    return [0 if stays else None] * len(lengths)
