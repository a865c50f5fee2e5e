"""Comparing a pipeline with what a checkpoint of version 1 recorded of it.

That has a part for each function, with a digest that later code can move, and one for each source of arrays,
with a digest of evenly spaced rows and, as `probe`, a weighted mean and the mean size of each array's.
"""

from typing import Any

import jax
import numpy as np

from jaxflow.core.columns import ArrayColumn, array_fingerprint
from jaxflow.core.fingerprint import ValueDigest, digest, host_array
from jaxflow.data.protocol.stage import Stage, walk
from jaxflow.data.saved.identity import Identity, traced_identity
from jaxflow.data.saved.samples import weights


def compare(saved: Identity, pipeline: Stage) -> tuple[str | None, str]:
    """What has surely changed, and the names of the functions that may have."""
    parts, unsure = iter(saved["parts"]), []
    for needs in (stage.dependencies for stage in walk(pipeline)):
        arrays = [*needs.arrays, *(c.array for _, c in needs.columns if isinstance(c, ArrayColumn))]
        if (needs.function is None and not arrays) or (old := next(parts, None)) is None:
            continue
        if needs.function is not None:
            traced = needs.trace()
            exact = (
                traced_identity(traced[0].jaxpr, traced[1])["exact"]
                if traced
                else ValueDigest()(needs.function)
            )
            unsure += [old["name"]] if exact != old["exact"] else []
        elif old["name"] == "the data" and not _same_values(old, arrays):
            return "the data holds other values", ""
    return None, ", ".join(unsure)


def _same_values(old: Identity, arrays: list[Any]) -> bool:
    numeric = [
        np.atleast_1d(host_array(a))
        for a in arrays
        if isinstance(a, jax.Array) or a.dtype.kind not in "OUSTMm"
    ]
    rows = [np.array(array[:: max(array.size // 2**16, len(array) // 4096, 1)]) for array in numeric]
    if digest(*map(array_fingerprint, rows)) == old["exact"]:
        return True
    before, now = np.reshape(old["probe"], (-1, 2)), np.reshape([_means(each) for each in rows], (-1, 2))
    return before.shape == now.shape and bool(
        (abs(before - now) <= 1e-4 * np.maximum(before, now)[:, 1:]).all()
    )


def _means(array: np.ndarray) -> list[float]:
    values = np.nan_to_num(np.real(array).astype(np.float64).reshape(-1), nan=0, posinf=0, neginf=0)
    count = max(values.size, 1)
    return [values @ weights(values.size, 255) / count, np.abs(values).sum() / count]
