"""Locks on files and folders, which the system frees when their process dies."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_held: set[int] = set()


@contextlib.contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[bool]:
    """Hold `path`, and yield whether that was possible: some file systems have no locks.

    Unless told to `wait`, raises `BlockingIOError` if another holds it, in this process or any other.
    """
    descriptor = _acquire(path, wait)
    try:
        yield descriptor is not None
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            os.close(descriptor)


def _acquire(path: Path, wait: bool) -> int | None:
    if sys.platform == "win32":
        return None
    import fcntl

    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            raise
        return None
    _held.add(descriptor)
    return descriptor


def _drop_inherited() -> None:
    # A forked worker that outlives its parent would otherwise keep the parent's locks.
    while _held:
        os.close(_held.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_inherited)
