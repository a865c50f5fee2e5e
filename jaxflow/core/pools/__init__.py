"""Running a function somewhere else: on worker processes, or on an executor of the user's own."""

from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Literal

from jaxflow.core.errors import ArgumentError, UsageError, shown
from jaxflow.core.pools.borrowed import BorrowedProcesses, BorrowedThreads
from jaxflow.core.pools.pool import Pool, WorkerDied
from jaxflow.core.pools.processes import Processes

__all__ = ["ExecutorChoice", "Pool", "WorkerDied", "checked_executor", "leaves_process", "open_pool"]

ExecutorChoice = Literal["threads", "processes"] | Executor


def checked_executor(executor: ExecutorChoice, label: str) -> ExecutorChoice:
    if isinstance(executor, Executor) or (isinstance(executor, str) and executor in ("threads", "processes")):
        return executor
    raise (ArgumentError if isinstance(executor, str) else UsageError)(
        f'{label}: executor must be "threads", "processes" or a concurrent.futures.Executor, not {shown(executor)}.'
        + "\n    write:  executor=client.get_executor()" * hasattr(executor, "get_executor")
    )


def leaves_process(executor: ExecutorChoice) -> bool:
    """Whether a function must be pickled to get there."""
    return executor != "threads" and not isinstance(executor, ThreadPoolExecutor)


def open_pool(executor: ExecutorChoice, workers: int | None = None) -> Pool:
    """A pool for any choice but "threads", which makes `workers` calls at once."""
    if not isinstance(executor, Executor):
        return Processes(workers)
    return (BorrowedProcesses if leaves_process(executor) else BorrowedThreads)(executor, workers)
