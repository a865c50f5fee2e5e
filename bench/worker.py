"""A contender's own process, which the runner starts as `prepare WORK FOLDER SCALE` or `serve WORK FOLDER NAME`."""

import contextlib
import importlib
import importlib.util
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from bench.catalogue import WORKS
from bench.process import open_replies


def anonymous_megabytes() -> float:
    """Resident memory, without the pages of mapped files."""
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 1e6


@contextlib.contextmanager
def watching_memory(readings: list[float]) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            readings.append(anonymous_megabytes())

    threading.Thread(target=watch, daemon=True).start()
    yield
    done.set()


def serve(name: str, contender_name: str, folder: Path, reply: Callable[[Any], None]) -> None:
    """Do a first pass, then a turn for each number of seconds on standard input, and then check them all."""
    work = WORKS[name]
    contender = work.contenders[contender_name]
    for module in contender.needs:
        if (
            importlib.util.find_spec(module.partition(".")[0]) is None
            or importlib.util.find_spec(module) is None
        ):
            return reply({"skipped": f"{module} is not installed"})
        importlib.import_module(module)
    device, inputs, compilations = jax.devices()[0], work.load(folder), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append(event) if "backend_compile" in event else None
    )

    # Freeing a large block makes glibc keep freed memory. jaxflow does this itself, so its peers get it too.
    np.empty(2**24, np.uint8)
    started = time.perf_counter()
    run = contender.build(inputs)
    jax.block_until_ready(jax.live_arrays())
    readings = [anonymous_megabytes()]
    with watching_memory(readings):
        results = [jax.device_get(run(0))]
    first = time.perf_counter() - started
    readings.append(anonymous_megabytes())
    compilations.clear()
    reply({"first": first, "count": work.count(inputs), "jax": jax.__version__, "device": device.device_kind})

    while line := sys.stdin.readline().strip():
        times: list[float] = []
        while not times or sum(times) < float(line):
            started = work.clock()
            results.append(jax.device_get(run(len(results))))
            times.append(work.clock() - started)
        readings.append(anonymous_megabytes())
        reply(statistics.median(times))

    figures = {
        "peak MB": max(readings),
        "added MB": max(max(readings) - readings[0] - work.loads(inputs) / 1e6, 0),
        "later compilations": len(compilations),
    }
    if memory := device.memory_stats():
        figures["device peak MB"] = memory["peak_bytes_in_use"] / 1e6
    work.check(inputs, results)
    return reply(figures | contender.figures(inputs))


if __name__ == "__main__":
    reply = open_replies()
    if sys.argv[1] == "prepare":
        WORKS[sys.argv[2]].prepare(Path(sys.argv[3]), float(sys.argv[4]))
        reply(None)
    else:
        serve(sys.argv[2], sys.argv[4], Path(sys.argv[3]), reply)
