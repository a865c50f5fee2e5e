"""What a piece of work is: its inputs, its contenders, how their results are checked, and its targets."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil

# Does one pass, given its number, and returns something that shows it was done.
Pass = Callable[[int], Any]


class Contender(NamedTuple):
    """`build(inputs)` gives a pass. The modules in `needs` are imported before the clock starts."""

    build: Callable[[Any], Pass]
    needs: tuple[str, ...] = ()
    environment: tuple[tuple[str, str], ...] = ()
    # The part of the elements that a very slow peer reads. Times are compared per element.
    share: float = 1.0
    # Measures more of it, given the inputs, once its passes are done.
    figures: Callable[[Any], dict[str, float]] = lambda inputs: {}


class Faster(NamedTuple):
    """jaxflow is at least `times` as fast as the best of `peers`."""

    times: float
    peers: tuple[str, ...]


def faster(times: float, *peers: str) -> Faster:
    return Faster(times, peers)


def within(times: float, *peers: str) -> Faster:
    return Faster(1 / times, peers)


class Adds(NamedTuple):
    """jaxflow takes less than `microseconds` longer than `peer` for each element."""

    microseconds: float
    peer: str


class Bound(NamedTuple):
    """jaxflow's `figure` lies between `least` and `most`."""

    figure: str
    least: float = float("-inf")
    most: float = float("inf")


def cpu_seconds() -> float:
    """The CPU time of this process and of its loaders' processes."""
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


@dataclass(frozen=True)
class Work:
    """`prepare(folder, scale)` writes the input files once; `load(folder)` opens them in each process."""

    title: str
    unit: str
    prepare: Callable[[Path, float], None]
    load: Callable[[Path], Any]
    count: Callable[[Any], int]
    check: Callable[[Any, list[Any]], None]
    contenders: dict[str, Contender]
    targets: list[Faster | Adds | Bound] = field(default_factory=list)
    # Whether only a process's first pass is of interest, compilation included.
    cold: bool = False
    # Whether it also runs at ten times the size.
    grows: bool = True
    # The bytes of data that a pass itself loads or puts on the device, which do not count as added memory.
    loads: Callable[[Any], int] = lambda inputs: 0
    needs: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()  # that must be on the PATH
    files: tuple[str, ...] = ()  # that must exist
    clock: Callable[[], float] = time.perf_counter  # for the passes after the first
