"""What runs in a worker, whichever pool it belongs to."""

import functools
import os
import pickle
import threading
from collections.abc import Callable, MutableSequence
from typing import NamedTuple, TypeVar

import jax

from jaxflow.core.errors import UsageError
from jaxflow.core.pools.pickling import portable_error
from jaxflow.core.thread_settings import ThreadSettings

# A cluster's workers outlive their readers, so they keep only this many functions.
_MOST_FUNCTIONS = 16
_functions: dict[bytes, Callable[..., object]] = {}
_loading = threading.Lock()
_Loaded = TypeVar("_Loaded")

# A function may note here how far it has got. In jaxflow's own workers, the parent can read it after a crash.
progress: MutableSequence[int] = [-1]


class Request(NamedTuple):
    digest: bytes  # of the pickled function
    pickled: bytes | None  # sent only after a worker has replied that it lacks the function
    settings: ThreadSettings
    arguments: tuple[object, ...]


class Reply(NamedTuple):
    result: object = None
    error: BaseException | None = None
    lacks_function: bool = False


def serve(load_request: Callable[[], Request]) -> Reply:
    try:
        request = _unpickled(load_request)
        with request.settings.applied():
            if (function := _function(request)) is None:
                return Reply(lacks_function=True)
            return Reply(function(*request.arguments))
    except BaseException as error:
        return Reply(error=portable_error(error))


def _function(request: Request) -> Callable[..., object] | None:
    with _loading:
        function = _functions.pop(request.digest, None)
        if function is None and request.pickled is not None:
            function = _unpickled(functools.partial(pickle.loads, request.pickled))
        if function is not None:
            _functions[request.digest] = function
            if len(_functions) > _MOST_FUNCTIONS:
                del _functions[next(iter(_functions))]
        return function


def _unpickled(load: Callable[[], _Loaded]) -> _Loaded:
    try:
        return load()
    except Exception as error:
        raise UsageError(
            f"A worker could not load the function or its input: {type(error).__name__}: {error}\n"
            "    it must be able to import the modules that they use"
        ) from error


@functools.cache
def keep_off_accelerators() -> None:
    """JAX would otherwise take most of a GPU's memory, or the TPU, at its first array."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
