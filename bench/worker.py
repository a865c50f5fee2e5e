"""One measurement, in a process of its own: `python -m bench.worker WORK CONTENDER FOLDER SECONDS`."""

import contextlib
import importlib
import importlib.util
import json
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

from bench.catalogue import WORKS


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


def measure(name: str, contender_name: str, folder: Path, seconds: float) -> dict[str, Any]:
    work = WORKS[name]
    contender = work.contenders[contender_name]
    for module in contender.needs:
        if importlib.util.find_spec(module) is None:
            return {"skipped": f"{module} is not installed"}
        importlib.import_module(module)
    device, inputs, compilations = jax.devices()[0], work.load(folder), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append(event) if "backend_compile" in event else None
    )

    started = time.perf_counter()
    run = contender.build(inputs)
    jax.block_until_ready(jax.live_arrays())
    readings = [anonymous_megabytes()]
    with watching_memory(readings):
        results = [jax.device_get(run(0))]
    first = time.perf_counter() - started
    readings.append(anonymous_megabytes())

    compilations.clear()
    times: list[float] = []
    while not work.cold and (not times or sum(times) < seconds):
        started = time.perf_counter()
        results.append(jax.device_get(run(len(results))))
        times.append(time.perf_counter() - started)
        readings.append(anonymous_megabytes())
    later_compilations = len(compilations)
    work.check(inputs, results)

    steady = statistics.median(times or [first])
    figures = {
        "seconds": steady / contender.share,
        "per second": work.count(inputs) * contender.share / steady,
        "start-up seconds": max(first - steady, 0),
        "peak MB": max(readings),
        "added MB": max(readings) - readings[0],
        "later compilations": later_compilations,
    }
    if memory := device.memory_stats():
        figures["device peak MB"] = memory["peak_bytes_in_use"] / 1e6
    return {"figures": figures, "jax": jax.__version__, "device": device.device_kind}


if __name__ == "__main__":
    name, contender_name, folder, number = sys.argv[1:]
    if contender_name:
        print("\n" + json.dumps(measure(name, contender_name, Path(folder), float(number))))
    else:
        WORKS[name].prepare(Path(folder), float(number))
