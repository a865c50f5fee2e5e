"""A few real elements of a stage, boiled down to JSON that can be compared with a later reading.

Checkpoints hold these, so which elements are taken and how they are summarised is part of their format.
"""

import hashlib
import itertools
import math
import os
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.blocks import is_itemised, take_rows, to_numpy
from jaxflow.core.engine import HostEngine
from jaxflow.core.keys import mix, run_key
from jaxflow.data.protocol.pulling import first_addresses
from jaxflow.data.protocol.stage import Stage

# Floats may differ by rounding: a little on one kind of device, and more between kinds.
ROUNDING, ROUNDING_ELSEWHERE = 1e-4, 2e-3
_MOST_VALUES = 2**18
# A function that is only now and then random can give the same few elements several times running.
_READINGS = 8


class Summary(TypedDict):
    digest: str  # of shapes, integers, text and bytes
    floats: list[list[float]]  # for each field of floats: a projection, the norm and the dtype's precision


class Sample(TypedDict):
    spread: bool  # whether the elements come from all over the pass, or are its first
    blocks: list[Summary | None]  # of 1, 1, 2, 4, ... elements; None where they could not be read


def take(stage: Stage, most: int, spread: bool = True) -> Sample:
    """Up to `most` elements of epoch 0 at seed 0, and fewer if they are large. A generator loses none."""
    engine, key = HostEngine(peeks=True), run_key(0, 0)
    sample = Sample(spread=spread and stage.extent.indexable and stage.extent.length > 0, blocks=[])
    # Whatever fails here is for the real reader to report, or to skip.
    with jax.core.eval_context(), jax.transfer_guard("allow"):
        try:
            if sample["spread"]:
                count = min(most, stage.extent.length)
                addresses = stage.locate(engine, key, _scattered(count, stage.extent.length))
            else:
                engine, addresses, count = first_addresses(stage, most)
        except Exception:
            return sample
        start = values = 0
        while start < count and values < _MOST_VALUES:
            stop, summary = min(max(2 * start, 1), int(count)), None
            try:
                summary, size = _summarised(
                    stage.fetch_block(engine, take_rows(addresses, slice(start, stop)))
                )
            except Exception:
                size = 0
            sample["blocks"].append(summary)
            start, values = stop, values + size
    return sample


def agree(old: Sample, new: Sample, tolerance: float = ROUNDING) -> bool:
    """Whether nothing that both readings have tells them apart."""
    pairs = zip(old["blocks"], new["blocks"], strict=False) if old["spread"] == new["spread"] else ()
    for before, now in pairs:
        if before and now:
            if before["digest"] != now["digest"]:
                return False
            for a, b in zip(before["floats"], now["floats"], strict=True):
                if max(abs(a[0] - b[0]), abs(a[1] - b[1])) > max(tolerance, a[2], b[2]) * max(a[1], b[1]):
                    return False
    return True


def varies(stage: Stage, most: int, sample: Sample) -> bool:
    """Whether reading again gives something other than `sample`, so that the stage is not deterministic."""
    return not all(agree(sample, take(stage, most)) for _ in range(_READINGS))


def weights(count: int, salt: int = 0) -> np.ndarray:
    """Fixed numbers between 0 and 1 that follow no pattern."""
    bits = mix(np.arange(1, count + 1, dtype=np.uint32) + np.uint32(salt << 24))
    return bits.astype(np.float32) / np.float32(2**32)


def _scattered(count: int, length: int) -> np.ndarray:
    """Distinct rows, any first few of which are evenly spread: steps of the golden ratio."""
    step = next(n for n in itertools.count(length * 618 // 1000) if math.gcd(n, length) == 1)
    return np.arange(count, dtype=np.int64) * step % length


def _summarised(block: Any) -> tuple[Summary, int]:
    """The summary of a block, and how many values or characters went into it."""
    digest, floats, size = hashlib.sha256(), [], 0
    for column in jax.tree.leaves(block):
        shapes, values = _flattened(column)
        digest.update(np.array(shapes, "<i8").tobytes() if len(set(map(len, shapes))) == 1 else b"")
        size += values.size
        if values.dtype == object:
            text = ascii([_portable(item) for item in values]).encode()
            digest.update(text)
            size += len(text)
        elif jnp.issubdtype(values.dtype, jnp.inexact):
            wide = values.astype(complex if values.dtype.kind == "c" else float).view(float)
            finite = np.isfinite(wide)
            digest.update(ascii(wide[~finite].tolist()).encode() + finite.tobytes())
            wide = np.clip(wide[finite], -1e100, 1e100)
            projection = wide @ (2 * weights(wide.size) - 1)
            floats.append([float(projection), math.sqrt(wide @ wide), float(jnp.finfo(values.dtype).eps)])
        else:
            digest.update(values.astype("<i8").tobytes())
    return Summary(digest=digest.hexdigest()[:16], floats=floats), size


def _flattened(column: np.ndarray) -> tuple[list[tuple[int, ...]], np.ndarray]:
    """The shape of each row, and their values end to end, thinned where a row is very large."""
    if not is_itemised(column):
        width = math.prod(column.shape[1:])
        thinned = column.reshape(len(column), width)[:, :: width // _MOST_VALUES + 1]
        return [column.shape[1:]] * len(column), thinned.reshape(-1)
    rows = [
        np.array(row, object) if isinstance(row, str | bytes) else np.asarray(to_numpy(row)) for row in column
    ]
    values = [row.reshape(-1)[:: row.size // _MOST_VALUES + 1] for row in rows]
    return [row.shape for row in rows], np.concatenate(values)


def _portable(item: object) -> object:
    """A path counts by its last part, so that a folder may move."""
    if isinstance(item, str):
        is_path = os.sep in item and len(item) < 1024 and os.path.exists(item)
        return os.path.basename(item) if is_path else str(item)
    return bytes(item) if isinstance(item, bytes) else type(item).__name__
