"""Keeping the C library from giving the memory of each batch back to the system."""

import functools

import numpy as np

_BLOCK_BYTES = 2**24


@functools.cache
def keep_freed_memory() -> None:
    """Allocate a large block and free it, untouched.

    glibc then keeps up to twice that much freed memory: see M_MMAP_THRESHOLD in mallopt(3). Otherwise it
    hands back every chunk of batches and faults the pages in again, which can double the time of a pass.
    Thresholds that the user has set stay as they are.
    """
    np.empty(_BLOCK_BYTES, np.uint8)
