"""`host_map`: plain Python on each element or batch, on threads, processes or an executor."""

import dataclasses
import inspect
import itertools
import reprlib
from collections.abc import Callable, Iterator
from functools import cached_property

import jax
import numpy as np

from jaxflow.core.aliases import Address, Block, ElementSpec
from jaxflow.core.arguments import integer
from jaxflow.core.blocks import block_bytes, block_size, join, take_rows
from jaxflow.core.counter import Counter
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import ArgumentError, Error, RecordError, UsageError, WorkError, shown
from jaxflow.core.keys import Key, Seed, run_key
from jaxflow.core.pools import ExecutorChoice, Pool, WorkerDied, checked_executor, leaves_process
from jaxflow.core.pools.pickling import Portable, Reduced
from jaxflow.core.pytree import pytree, static
from jaxflow.core.sequences import Sequences, compacted
from jaxflow.data.functions.calling import call, label_of, unmasked
from jaxflow.data.functions.plain import Failure, Part, PlainFunction, ragged_fields
from jaxflow.data.functions.records import RECORD_BYTES, SPEC_TRIES, Conformer, record_error
from jaxflow.data.options import AUTOTUNE, worker_count
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.keys import Draw, Randomness, at_position
from jaxflow.data.protocol.pulling import parts_of
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Stage, first_cursor, pull, walk
from jaxflow.data.protocol.traits import Cost, Traits
from jaxflow.data.stages.enumerate import Numbered
from jaxflow.data.stages.repeat import in_each_pass

_SHORT = reprlib.Repr()
_SHORT.maxstring = 300
# A chunk has this many records at `RECORD_BYTES` each, and more to make up several batches or to fill a pool.
_USUAL_ROWS, _LEAST_SHARES = 256, 4
# No piece is cut smaller than a worker's share of its block over this, since each costs a round trip.
_FINEST_CUT = 8
_REPAIR_CALL = "a tuple's fields are passed as separate arguments, after a generator only with random=True"


@dataclasses.dataclass(frozen=True, eq=False)
class Running:
    """How a function is run. None of this changes an element, so states and caches know nothing of it."""

    workers: int = AUTOTUNE
    batch_size: int | None = None
    executor: ExecutorChoice = "threads"
    portable: Portable | None = None

    def __reduce__(self) -> Reduced:
        # A stage that is itself sent to a worker runs there.
        return Running, (self.workers if self.executor == "threads" else 1, self.batch_size)

    @property
    def record_bytes(self) -> int:
        """The least that a record counts as. It depends on the arguments alone, so all processes cut alike."""
        share = self.batch_size or (0 if self.executor == "threads" else _USUAL_ROWS)
        return RECORD_BYTES * _USUAL_ROWS // max(share * max(self.workers, _LEAST_SHARES), _USUAL_ROWS)

    def advice(self, is_random: bool) -> str:
        options = {
            'executor="processes" if it is pure Python': self.executor == "threads",
            "another num_parallel_calls": self.executor != "threads" or self.workers != AUTOTUNE,
            "batch_size= if it can take many rows at once": not (self.batch_size or is_random),
            "cache() or save() to run it only once": not is_random,
        }
        return f"Try {', or '.join(option for option, applies in options.items() if applies)}."


@pytree
class HostMap(Numbered):
    function: Callable[..., object] = static()
    running: Running = static()
    draw: Draw | None
    conformer: Conformer = static()
    decides: bool = static(default=False)  # It is the predicate of a `host_filter`.

    name = "host_map"

    def describe(self) -> str:
        return f"host_map(random=True, {self.draw})" if self.draw else "host_map()"

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(guessed=self.conformer.guessed)

    @cached_property
    def randomness(self) -> Randomness:
        return self.parent.randomness.drawing(self.draw, self.name) if self.draw else self.parent.randomness

    @cached_property
    def traits(self) -> Traits:
        return Traits.of([self.parent.traits], self.conformer.label, computed=True)

    @cached_property
    def cost(self) -> Cost:
        return Cost._make(map(max, super().cost, self.conformer.cost(self.running.record_bytes)))

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies("host_map", self.function, declared=self.conformer.declared)

    def variant_spec(self, variant: int) -> ElementSpec:
        return self.conformer.spec

    def tag(self, engine: Engine, key: Key, position: Counter) -> Address:
        keys = self.draw and at_position(self.draw.key(key, self.name, self.randomness), "element", position)
        return position[1], keys

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        parts = self.applied(engine, addresses, self.parent.fetch_block(engine, addresses[0]), goes_on=False)
        for part in parts:
            if isinstance(part, RecordError):
                raise part
        return join(parts)

    def fetch_apart(
        self, engine: HostEngine, addresses: Address, count: int, errors: tuple[type[Error], ...]
    ) -> Iterator[Block | Error]:
        """Blocks and errors in order, without computing the good records again for each bad one."""
        for its, part in self.inputs_apart(engine, addresses, count, errors):
            yield from [part] if isinstance(part, Error) else self.applied(engine, its, part, goes_on=True)

    def inputs_apart(
        self, engine: HostEngine, addresses: Address, count: int, errors: tuple[type[Error], ...]
    ) -> Iterator[tuple[Address, Block | Error]]:
        """The input at `count` addresses, as runs of good records and single errors, each with its addresses."""
        parts, start = parts_of(self.parent, engine, addresses[0], count, errors), 0
        for failed, run in itertools.groupby(parts, lambda part: isinstance(part, Error)):
            for part in run if failed else [join(list(run))]:
                stop = start + (1 if failed else block_size(part))
                yield take_rows(addresses, slice(start, stop)), part
                start = stop

    def applied(
        self, engine: HostEngine, addresses: Address, block: Block, goes_on: bool
    ) -> list[Block | RecordError]:
        """The results on `block`, the input at `addresses`, as `PlainFunction` gives them."""
        self.conformer.spec_or_none()  # before any worker needs it
        keys, running = addresses[1][1], self.running
        if (pool := engine.pool(running.executor, running.workers)) is not None:
            parts = self._on_pool(engine, pool, addresses, block, goes_on)
        else:
            # By its code, since a flat_map makes the function anew for each inner dataset.
            owner = getattr(self.function, "__code__", self.conformer.label), running.batch_size
            parts = self._plain(
                block, keys, goes_on, lambda work, rows: engine.run_all(owner, work, rows, running.workers)
            )
        engine.note_bytes(block_bytes([part for part in parts if not isinstance(part, Failure)]))
        # Such long chunks could outgrow the budget by their input alone.
        if running.record_bytes < RECORD_BYTES:
            engine.note_bytes(block_bytes(block))
        return [self._error(part, addresses, block) if isinstance(part, Failure) else part for part in parts]

    @cached_property
    def _plain(self) -> PlainFunction:
        size, parent = self.running.batch_size, self.parent
        ragged = ragged_fields(map(parent.variant_spec, parent.shapes.representative)) if size else ()
        return PlainFunction(self.function, self.conformer, size, ragged, self.decides, self.running.portable)

    def _on_pool(
        self, engine: HostEngine, pool: Pool, addresses: Address, block: Block, goes_on: bool
    ) -> list[Part]:
        plain, pieces = self._plain, list(_pieces(block_size(block), pool.width, self.running.batch_size))

        def compute(rows: range) -> list[Part]:
            piece, keys = take_rows((block, addresses[1][1]), slice(rows.start, rows.stop))
            try:
                parts = pool.call(plain, jax.tree.map(_without_other_rows, piece), keys, goes_on)
            except WorkerDied as death:
                raise self._death_error(death, addresses, block, rows) from death.__cause__
            for part in parts:
                if isinstance(part, Failure):
                    part.row += rows.start
                    if not goes_on:
                        raise part
            return parts

        try:
            return [*itertools.chain(*engine.run_all(pool, compute, pieces, pool.width))]
        except Failure as failure:
            return [failure]

    def _error(self, failure: Failure, addresses: Address, block: Block) -> RecordError:
        name = self._name(addresses, block, range(failure.row, failure.row + 1))
        if failure.misfits:
            return self.conformer.misfit_error(f"its result on {name}", failure.error)
        if isinstance(failure.error, TypeError) and not self._fits_arguments(block):
            return record_error(self.conformer.label, name, failure.error, _REPAIR_CALL)
        return record_error(self.conformer.label, name, failure.error)

    def _fits_arguments(self, block: Block) -> bool:
        generator = [None] if self.draw else []
        try:
            call(inspect.signature(self.function).bind, unmasked(block), *generator)
        except ValueError:  # Many built-in functions have no signature.
            return True
        except TypeError:
            return False
        return True

    def _death_error(self, death: WorkerDied, addresses: Address, block: Block, rows: range) -> WorkError:
        message = f"{self.conformer.label}: {death} while it had {self._name(addresses, block, rows)}."
        if death.progress is not None and len(rows) > 1:
            at = rows[death.progress : death.progress + (self.running.batch_size or 1)]
            message += f" It was at {self._name(addresses, block, at)}." * (at != rows)
        return WorkError(
            f"{message}\n    look for a crash in compiled code on that input or, after SIGKILL, for a lack of "
            "memory, which a lower num_parallel_calls eases"
        )

    def _name(self, addresses: Address, block: Block, rows: range) -> str:
        """Records by their rows in their source where the addresses show them, else by their positions here."""
        first = jax.tree.leaves(addresses[0])[0]
        direct = (
            first.ndim == 1 and first.dtype != object and all(len(stage.inputs) < 2 for stage in walk(self))
        )
        numbers = (first if direct else addresses[1][0])[rows.start : rows.stop].astype(np.int64)
        in_a_row = len(numbers) > 2 and (np.diff(numbers) == 1).all()
        listed = f"{numbers[0]} to {numbers[-1]}" if in_a_row else ", ".join(map(str, numbers))
        plural = "s" * (len(rows) > 1)
        name = f"record{plural} {listed}" if direct else f"element{plural} {listed} of its input"
        leaves = [] if plural else [column[rows.start] for column in jax.tree.leaves(block)]
        texts = [_SHORT.repr(leaf) for leaf in leaves if isinstance(leaf, str)]
        return f"{name} ({', '.join(texts[:3])})" if texts else name

    def advice(self) -> str:
        return self.running.advice(is_random=self.draw is not None)

    def samples(self) -> Iterator[object]:
        """The function's results, or its errors, on the first elements."""
        engine, key = HostEngine(peeks=True), run_key(0, 0)
        cursor = first_cursor(self, engine, key)
        for _ in range(SPEC_TRIES):
            with jax.core.eval_context():
                try:
                    cursor, addresses, count = pull(self, engine, key, cursor, 1, 1)
                    if not count:
                        return
                    block = self.parent.fetch_block(engine, addresses[0])
                except RecordError as error:
                    sample: object = error
                else:
                    sample = self._plain.sample(block, addresses[1][1])
            yield self._error(sample, addresses, block) if isinstance(sample, Failure) else sample


def _pieces(count: int, workers: int, batch_size: int | None) -> Iterator[range]:
    """A block's rows in pieces that shrink, so that workers of unequal speed finish together."""
    start, share = 0, -(-count // workers)
    while start < count:
        size = max((count - start) // (2 * workers), -(-share // _FINEST_CUT))
        if batch_size:  # Whole batches, unless some worker would then have none.
            size = size // batch_size * batch_size or min(batch_size, share)
        yield range(start, min(start + size, count))
        start += size


def _without_other_rows(column: np.ndarray | Sequences) -> np.ndarray | Sequences:
    return compacted(column) if isinstance(column, Sequences) else column


def checked_arguments(
    name: str,
    function: Callable[..., object],
    num_parallel_calls: int | None,
    random: bool,
    seed: Seed | None,
    batch_size: int | None,
    executor: ExecutorChoice,
) -> tuple[Running, Draw | None]:
    """What `host_map` and `host_filter` make of the arguments that they share."""
    if not callable(function):
        raise UsageError(f"{name}() takes a function, not {shown(function)}.")
    if seed is not None and not random:
        raise ArgumentError(f"{name}() was given a seed, which only random=True uses.")
    if batch_size is not None:
        batch_size = integer(batch_size, f"{name}()'s batch_size", 1)
        if random:
            raise ArgumentError(
                f"{name}() cannot take both random=True and batch_size: batches may be cut anywhere, so the "
                "draws would not be repeatable.\n    draw in a stage of its own, without batch_size"
            )
    workers, executor = worker_count(num_parallel_calls), checked_executor(executor, f"{name}()")
    portable = Portable(function, label_of(name, function)) if leaves_process(executor) else None
    return Running(workers, batch_size, executor, portable), Draw.of(seed) if random else None


def host_mapped(
    stage: Stage, function: Callable[..., object], spec: ElementSpec, running: Running, draw: Draw | None
) -> Stage:
    label = label_of("host_map", function)

    def add(parent: Stage) -> Stage:
        # The samples come from a twin, since a stage that referred to itself would keep its data until a collection.
        twin = HostMap(parent, function, running, draw, Conformer(label, None))
        return dataclasses.replace(twin, conformer=Conformer(label, spec, twin.samples))

    return in_each_pass(stage, add)
