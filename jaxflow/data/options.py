"""Settings that change how a dataset is read, never what it holds."""

import dataclasses
from dataclasses import dataclass

from jaxflow.core.arguments import integer
from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.engine import Engine
from jaxflow.core.errors import ArgumentError

AUTOTUNE = -1


def worker_count(num_parallel_calls: int | None) -> int:
    if num_parallel_calls is None:
        return 1
    is_auto = integer(num_parallel_calls, "num_parallel_calls") == AUTOTUNE
    return AUTOTUNE if is_auto else integer(num_parallel_calls, "num_parallel_calls", 1)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Settings for how a dataset is read, to give to `Dataset.with_options`. None keeps the earlier value.

    Attributes:
        eager: Call your functions on real values, one element at a time, so that `print` and debuggers work.
        max_rejections: How many elements in a row an endless filter may reject before it raises (a million).
        chunk_bytes: About how much data is computed in one go (4 MiB).
        memory_budget: About how many bytes a reader may hold, besides shuffle buffers (256 MiB).
    """

    eager: bool | None = None
    max_rejections: int | None = None
    chunk_bytes: int | None = None
    memory_budget: int | None = None

    def __post_init__(self) -> None:
        for name in ("max_rejections", "chunk_bytes", "memory_budget"):
            if getattr(self, name) is not None:
                integer(getattr(self, name), f"Options.{name}", 1)
        if (self.max_rejections or 0) > MAX_INDEX // 2:
            raise ArgumentError(f"Options.max_rejections must be at most {MAX_INDEX // 2}.")


@dataclass(frozen=True)
class Settings:
    """A dataset's options and prefetch depth, with the defaults filled in."""

    given: Options = Options()
    prefetch: int = AUTOTUNE

    def updated(self, options: Options) -> "Settings":
        changes = {name: value for name, value in vars(options).items() if value is not None}
        return Settings(dataclasses.replace(self.given, **changes), self.prefetch)

    @property
    def eager(self) -> bool:
        return bool(self.given.eager)

    @property
    def max_rejections(self) -> int:
        return self.given.max_rejections or Engine.max_rejections

    @property
    def chunk_bytes(self) -> int:
        # Several chunks exist at once: one in use, those that wait, and the copies that make the next.
        return min(self.given.chunk_bytes or 4 * 2**20, self.memory_budget // 12)

    @property
    def memory_budget(self) -> int:
        return self.given.memory_budget or 256 * 2**20
