"""An executor that the user owns, such as a Dask cluster's. It is never shut down."""

import functools
import os
import pickle
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future

from jaxflow.core.pools.pickling import dumps
from jaxflow.core.pools.pool import Pickles, Pool, Result, WorkerDied, core_count
from jaxflow.core.pools.serving import Reply, Request, keep_off_accelerators, serve
from jaxflow.core.thread_settings import ThreadSettings

# An executor does not say how many workers it has.
_LEAST_WIDTH = 8
_IMPORT = uuid.uuid4().hex


class _Borrowed(Pool):
    def __init__(self, executor: Executor, workers: int | None) -> None:
        self.width = workers or max(core_count(), _LEAST_WIDTH)
        self._executor, self._closed = executor, False

    def _result(self, function: Callable[..., Result], *arguments: object) -> Result:
        try:
            future: Future[Result] = self._executor.submit(function, *arguments)
            while not self._closed:
                try:
                    return future.result(timeout=0.2)
                except TimeoutError:
                    if future.done():
                        return future.result()
        except (Exception, CancelledError) as error:
            raise WorkerDied(f"the executor failed ({type(error).__name__}: {error})") from error
        future.cancel()
        raise InterruptedError("The reader was closed.")

    def close(self) -> None:
        self._closed = True


class BorrowedThreads(_Borrowed):
    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        settings = ThreadSettings()

        def run() -> Reply:
            try:
                with settings.applied():
                    return Reply(function(*arguments))
            except Exception as error:
                return Reply(error=error)

        if (reply := self._result(run)).error is not None:
            raise reply.error
        return reply.result  # type: ignore[return-value]


class BorrowedProcesses(_Borrowed):
    """It sends and gets only bytes, so the executor's own pickling need not know lambdas."""

    def __init__(self, executor: Executor, workers: int | None) -> None:
        super().__init__(executor, workers)
        self._pickles = Pickles()

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        return self._pickles.call(self._exchange, function, arguments)

    def _exchange(self, request: Request) -> Reply:
        # Dask takes calls with equal arguments to be one call.
        return pickle.loads(self._result(_serve, dumps(request), _this_process(), uuid.uuid4().hex))


def _this_process() -> tuple[str, int]:
    return _IMPORT, os.getpid()


def _serve(request: bytes, caller: tuple[str, int], _unique: str) -> bytes:
    if tuple(caller) != _this_process():
        keep_off_accelerators()
    return dumps(serve(functools.partial(pickle.loads, request)))
