"""`profile`: where the time goes when a pipeline is read."""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxflow.core.aliases import Cursor
from jaxflow.core.blocks import block_bytes, block_size
from jaxflow.core.keys import Key, run_key
from jaxflow.data.functions.calling import label_of
from jaxflow.data.options import Settings
from jaxflow.data.protocol.buffered import fetch_first
from jaxflow.data.protocol.stage import Stage, first_cursor, pull, rebuilt, walk
from jaxflow.data.readers.chunks import chunk_size
from jaxflow.data.readers.workers import ThreadedEngine

_MOST_AT_ONCE = 2**14


@dataclasses.dataclass
class _Account:
    seconds: float = 0.0  # without those of the stage's inputs, or of compiling
    fetched: int = 0
    pulled: int = 0

    @property
    def elements(self) -> int:
        return max(self.fetched, self.pulled)


class _Clock:
    """Charges the reading thread's time to whichever stage it is in."""

    def __init__(self) -> None:
        self.accounts: dict[Stage, _Account] = {}
        self._thread = threading.current_thread()
        self._inside: list[_Account] = [_Account()]
        self._since = time.perf_counter()

    def timed(self, stage: Stage) -> Stage:
        """A copy of `stage` that keeps an account. It is of the same class, since stages look at their inputs'."""
        copy = dataclasses.replace(stage)  # type: ignore[type-var]
        account = self.accounts[copy] = _Account()
        for name in ("open", "locate", "advance", "fetch_block", "fetch_apart"):
            if hasattr(copy, name):
                vars(copy)[name] = functools.partial(self._call, account, name, getattr(copy, name))
        return copy

    def _call(self, account: _Account, name: str, method: Callable[..., Any], *arguments: Any) -> Any:
        if threading.current_thread() is not self._thread:
            return method(*arguments)
        self._charge()
        self._inside.append(account)
        try:
            result = method(*arguments)
            if name == "fetch_apart":
                result, account.fetched = list(result), account.fetched + arguments[2]
        finally:
            self._charge()
            self._inside.pop()
        account.fetched += block_size(result) if name == "fetch_block" else 0
        account.pulled += (
            int(result[2]) if name == "advance" else len(arguments[2]) if name == "locate" else 0
        )
        return result

    def _charge(self, less: float = 0.0) -> None:
        now = time.perf_counter()
        self._inside[-1].seconds += max(now - self._since - less, 0.0)
        self._since = now

    @contextlib.contextmanager
    def without_compiling(self) -> Iterator[None]:
        def listen(event: str, duration_secs: float, **kwargs: str | int) -> None:
            if "/compile/" in event and threading.current_thread() is self._thread:
                self._charge(less=duration_secs)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    def reset(self) -> None:
        for account in self.accounts.values():
            account.seconds, account.fetched, account.pulled = 0.0, 0, 0


def profile(stage: Stage, settings: Settings, count: int) -> str:
    clock, key = _Clock(), run_key(0, 0)
    most = chunk_size(stage, settings.chunk_bytes, stage.cost.element_bytes, _MOST_AT_ONCE)
    timed = rebuilt(stage, clock.timed)
    with (
        contextlib.closing(ThreadedEngine(settings)) as engine,
        jax.core.eval_context(),
        clock.without_compiling(),
    ):
        # The first element also pays for opening files and starting workers, so it counts only if it is alone.
        cursor, read = _read(timed, engine, key, first_cursor(timed, engine, key), 1, 1)
        first = {each: dataclasses.replace(account) for each, account in clock.accounts.items()}
        clock.reset()
        later = _read(timed, engine, key, cursor, count - 1, most)[1]
    if not read:
        return "This dataset is empty."
    return _report(timed, clock.accounts if later else first, later or read)


def _read(
    stage: Stage, engine: ThreadedEngine, key: Key, cursor: Cursor, count: int, most: int
) -> tuple[Cursor, int]:
    done = 0
    while done < count:
        engine.largest_block, ask = 0, min(engine.piece_size(stage), most, count - done)
        cursor, addresses, got = pull(stage, engine, key, cursor, ask, ask)
        size = block_bytes(fetch_first(stage, engine, addresses, got))
        engine.note_piece(stage, ask, max(size, engine.largest_block))
        done += int(got)
        if got < ask:
            break
    return cursor, done


def _report(stage: Stage, accounts: dict[Stage, _Account], count: int) -> str:
    stages = list(walk(stage))
    total = max(sum(accounts[each].seconds for each in stages), 1e-9)
    rows = [("stage", "elements", "ms", "share", "elements/s")]
    for each in stages:
        seconds, elements = accounts[each].seconds, accounts[each].elements
        rate = f"{elements / seconds:,.0f}" if seconds and elements else ""
        rows.append((_name(each), f"{elements:,}", f"{1000 * seconds:,.1f}", f"{seconds / total:.0%}", rate))
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in rows]
    slowest = max(stages, key=lambda each: accounts[each].seconds)
    lines += [
        f"In all, {count / total:,.0f} elements a second, apart from starting up and compiling.",
        f"Slowest: {_name(slowest)}. {_advice(slowest)}",
    ]
    if not stage.traits.runs_on_host:
        lines.append(
            "These stages were run one by one. Readers compile them into one program, which is faster."
        )
    return "\n".join(lines)


def _name(stage: Stage) -> str:
    function = stage.dependencies.function
    return stage.describe() if function is None else label_of(stage.name, function)


def _advice(stage: Stage) -> str:
    """A stage that has settings to try has a method `advice` that names them."""
    if hasattr(stage, "advice"):
        return stage.advice()
    keep = "" if stage.randomness.random else ", or cache() or save() the result"
    if not stage.inputs:
        return "Read fewer columns, keep reads close together with block_shuffle(), or cache() the data."
    if stage.dependencies.function is not None:
        return f"Make its function cheaper{keep}."
    return f"Try larger chunks, with Options(chunk_bytes=...){keep}."
