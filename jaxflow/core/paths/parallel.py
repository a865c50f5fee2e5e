"""Waiting for many files at once."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = 32
) -> Generator[Result, None, None]:
    """Like `map`, with up to `threads` calls under way or done ahead. One item, or one thread, starts none."""
    items = iter(items)
    first = list(itertools.islice(items, threads))
    if len(first) < 2:
        yield from map(function, itertools.chain(first, items))
        return
    pool = ThreadPoolExecutor(threads, "jaxflow-files")
    try:
        pending = collections.deque(pool.submit(function, item) for item in first)
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(function, item) for item in itertools.islice(items, 1))
            yield result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
