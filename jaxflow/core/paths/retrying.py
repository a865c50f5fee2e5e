"""Which failures of a remote file system are worth another try, and the errors for those that stay."""

import errno
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from jaxflow.core.errors import Error, LostFileError, UnreachableFileError

Result = TypeVar("Result")

_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)  # seconds
_FINAL = (
    *(FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError),
    *(ValueError, TypeError, LookupError, AttributeError, ImportError, NotImplementedError, MemoryError),
)
# Each client has errors of its own, which cannot be imported here.
_FINAL_WORDS = ("Credential", "Validation", "Unauthenticated", "PermissionDenied", "NotFound", "NotSupported")
_PASSING_WORDS = ("Connect", "Disconnect", "Payload", "Incomplete")
_jitter = random.Random()  # so that processes do not all come back at once


def retried(request: Callable[[], Result], place: object, action: str = "read") -> Result:
    """What `request` returns, after as many tries as a dropped connection or a busy server deserves."""
    pauses = list(_PAUSES)
    while True:
        try:
            return request()
        except Error:
            raise
        except Exception as error:
            cause = passing_cause(error)
            if cause is None:
                raise _failure(error, f"Cannot {action} {place}") from error
            if not pauses:
                raise _failure(cause, f"Cannot {action} {place}, after {len(_PAUSES) + 1} tries") from error
        time.sleep(pauses.pop(0) * _jitter.uniform(0.5, 1.5))


def passing_cause(error: BaseException) -> BaseException | None:
    """The reason to think that `error` will pass, if there is one."""
    # fsspec's HTTP client calls a file missing whatever went wrong, so the causes count too.
    for cause in _causes(error):
        if (status := _http_status(cause)) is not None:
            return cause if status in (408, 429) or (status >= 500 and status != 501) else None
        if isinstance(cause, ConnectionError | TimeoutError) or _is_named(cause, _PASSING_WORDS):
            return cause
    is_final = (
        isinstance(error, _FINAL)
        or getattr(error, "errno", None) in (errno.EINVAL, errno.ENOSPC, errno.EROFS)
        or _is_named(error, _FINAL_WORDS)
    )
    return None if is_final else error


def _is_named(error: BaseException, words: tuple[str, ...]) -> bool:
    return any(word in type(error).__name__ for word in words)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        names = ("status", "status_code", "code")
        status = next((getattr(error, name) for name in names if hasattr(error, name)), None)
    return status if isinstance(status, int) and 400 <= status < 600 else None


def _failure(error: BaseException, opening: str) -> UnreachableFileError:
    refusal = next((cause for cause in _causes(error) if _http_status(cause) in (401, 403)), None)
    if isinstance(error, FileNotFoundError) and refusal is None:
        return LostFileError(f"{opening}: it does not exist.")
    error = refusal or error
    return UnreachableFileError(
        f"{opening}: {type(error).__name__}: {error}\n"
        "    check the connection, and the endpoint and credentials in storage_options="
    )
