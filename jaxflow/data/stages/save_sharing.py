"""Who writes a `save`'s units: this process, an executor's workers, or the processes of `jax.distributed`."""

import functools
import json
import sys
import threading
import time
import types
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from jaxflow.core import errors
from jaxflow.core.errors import ArgumentError, FileError, StateError, UsageError, WorkError
from jaxflow.core.pools import ExecutorChoice, Pool, WorkerDied, leaves_process
from jaxflow.core.pools.pickling import dumps
from jaxflow.core.processes import Processes
from jaxflow.core.progress import Progress
from jaxflow.data.options import AUTOTUNE
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.saved.changes import Comparison
from jaxflow.data.saved.identity import Identity, pipeline_identity
from jaxflow.data.saved.shards.folder import Folder, Markers, Plan
from jaxflow.data.stages.save_writing import Job, UnitWriter

Result = TypeVar("Result")

# An executor does not say how many workers it has. Each call under way may carry a copy of the pipeline.
_LEAST_CALLS, _MOST_CALLS, _BYTES_UNDER_WAY = 4, 256, 2**28
_COMPARED_ROWS = 4
_LONGEST_PAUSE = 2.0


def write_units(job: Job, units: Sequence[int], markers: Markers, executor: ExecutorChoice) -> None:
    """Finish these units, and put what was written in `markers`."""
    edges, counted_in = job.units.edges, job.units.counted_in
    if executor != "threads" and not edges:
        warnings.warn(
            "save() has one writer for this dataset, which can only be read in order, so its executor is unused.\n"
            "    give the executor to host_map(), or save before the stage that explain() calls a stream",
            stacklevel=5,
        )
    sizes = {unit: edges[unit + 1] - edges[unit] for unit in units} if edges else {}
    progress = Progress(f"Saving {job.folder}", sum(sizes.values()) if edges else None, counted_in)

    def write_here(unit: int) -> None:
        shown, size = 0, sizes.get(unit, sys.maxsize)

        def note_rows(count: int) -> None:  # Filters give fewer rows than they take, and flat_map more.
            nonlocal shown
            progress.add(step := min(count, size - shown) * (counted_in == "rows"))
            shown += step

        writer.write(unit, markers.setdefault(unit, []), note_rows)
        progress.add(sizes.get(unit, shown) - shown)

    def write_on(pool: Pool, unit: int) -> None:
        try:
            markers[unit] = pool.call(job, unit, markers.get(unit, []))
        except WorkerDied as error:
            raise WorkError(
                f"save() failed on {counted_in} {edges[unit]} to {edges[unit + 1] - 1} of its source: {error}.\n"
                "    run it again, and it will carry on from the finished shards"
            ) from error
        with counting:
            progress.add(sizes[unit])

    with progress, UnitWriter(job) as writer:
        engine, counting = writer.engine, threading.Lock()
        if edges and units and (pool := engine.pool(executor, _width(job, executor))):
            engine.run_all(job.label, functools.partial(write_on, pool), units, pool.width)
        else:
            for unit in units:
                write_here(unit)


def _width(job: Job, executor: ExecutorChoice) -> int:
    """How many units to have under way at once."""
    if not leaves_process(executor):
        return AUTOTUNE
    try:
        size = len(dumps(job))
    except errors.Error:
        raise
    except Exception as error:
        raise UsageError(
            f"save() cannot send this pipeline to another process: {type(error).__name__}: {error}\n"
            "    open files and connections inside your functions; or give the executor to host_map() instead, "
            "which sends only its function"
        ) from error
    return (
        AUTOTUNE if executor == "processes" else min(max(_BYTES_UNDER_WAY // size, _LEAST_CALLS), _MOST_CALLS)
    )


class Team:
    """The processes that save to one folder. They use collectives only at the start, and then wait by its files."""

    def __init__(self, folder: Folder) -> None:
        self._processes, self._folder = Processes(None), folder
        if jax.process_count() > 1:
            everyone, names = (
                Processes(Mesh(np.array(jax.devices()), "all")),
                np.zeros(jax.process_count(), int),
            )
            names[jax.process_index()] = zlib.crc32(ascii(str(folder.location.absolute())).encode()) >> 1
            distinct = len(set(everyone.highest(names)))
            if 1 < distinct < len(names):
                raise ArgumentError(
                    f"Only some of the processes save to {folder}. Give all the same folder, or each its own."
                )
            self._processes = everyone if distinct == 1 else self._processes
        self.is_leader, self.is_shared = self._processes.is_leader, self._processes.shared

    def together(self, work: Callable[[], Result]) -> Result | None:
        """The first result of `work` that is not None, which must be JSON. An error in one process is raised in all."""
        if not self.is_shared:
            return work()
        try:
            result = work()
        except BaseException as error:
            self._processes.first([type(error).__name__, f"Process {jax.process_index()}: {error}"])
            raise
        if failure := self._processes.first(None):
            raise getattr(errors, failure[0], WorkError)(failure[1])
        return self._processes.first(result)

    def joined(self, attempt: str, stage: Stage) -> Plan:
        """The leader's plan, once every process has found it, and has the same pipeline."""
        dataset = types.SimpleNamespace(_stage=stage)

        @functools.cache
        def plan() -> Plan:
            if (found := self._folder.plan()) is None or found.attempt != attempt:
                raise FileError(
                    f"save() cannot see what the first process wrote in {self._folder}.\n"
                    "    give a bucket or a shared disk, or give each process a folder of its own"
                )
            return found

        @functools.cache
        def identity() -> Identity | None:
            if not (plan().edges and self.is_shared):  # Only the leader reads a stream.
                return None
            return {"program": json.loads(json.dumps(pipeline_identity(dataset, _COMPARED_ROWS)))}

        def compare() -> None:
            if leaders and (change := Comparison(dataset).of("data", leaders, identity() or {})):
                raise StateError(
                    f"save() was given another pipeline than in the first process: {change}.\n"
                    "    build the same one in each, with no shard(): save() divides the work"
                )

        leaders = self.together(identity)
        self.together(compare)
        return plan()

    def share_of(self, units: list[int]) -> list[int]:
        """Neighbours stay together, since they may share a block of the source."""
        return (
            np.array_split(units, jax.process_count())[jax.process_index()].tolist()
            if self.is_shared
            else units
        )


def wait_until(is_done: Callable[[], bool]) -> None:
    """A collective would time out in a long wait. If a process is killed meanwhile, JAX ends the others."""
    pause = 0.02
    while not is_done():
        time.sleep(pause)
        pause = min(1.25 * pause, _LONGEST_PAUSE)
