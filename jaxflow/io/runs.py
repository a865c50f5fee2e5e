"""Index arithmetic on runs of consecutive positions."""

import numpy as np


def offsets_of(counts: np.ndarray) -> np.ndarray:
    """Where runs of these lengths start when laid end to end, and where the last one stops."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, counts: np.ndarray, step: int = 1) -> np.ndarray:
    """The concatenation of `counts[i]` positions from each `starts[i]`, `step` apart."""
    offsets = offsets_of(counts) * step
    positions = np.repeat(starts - offsets[:-1], counts)
    positions += np.arange(0, offsets[-1], step)
    return positions
