"""The half of `Dataset` that answers questions and reads elements."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.device import inside_jit, is_traced
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import ArgumentError, OutOfRangeError, UsageError
from jaxflow.core.keys import Key, Seed, run_key
from jaxflow.data.composing import with_eager
from jaxflow.data.options import Settings
from jaxflow.data.protocol.stage import INFINITE, UNKNOWN, Stage
from jaxflow.data.readers import jit as compiled
from jaxflow.data.readers.python import DatasetIterator
from jaxflow.data.readers.separating import device_elements
from jaxflow.data.stages import cache as caching
from jaxflow.data.stages import lengths as resolve
from jaxflow.data.stages.slice import Slice

# A `take` of up to this many elements is a look at the data, not an epoch.
_PEEK = 8
_LENGTHS = {INFINITE: "INFINITE", UNKNOWN: "UNKNOWN"}


class Readable:
    """A pipeline and its settings."""

    def __init__(self, stage: Stage, settings: Settings) -> None:
        self._stage, self._settings = stage, settings

    # Ask

    @property
    def element_spec(self) -> Any:
        """A pytree of `Spec`, with `None` where a size varies."""
        return self._stage.spec

    def cardinality(self) -> int:
        """The number of elements, `INFINITE` or `UNKNOWN`. After a filter on host data this reads the data once."""
        return self._cardinality

    @functools.cached_property
    def _cardinality(self) -> int:
        return resolve.cardinality(self._stage, self._settings)

    @property
    def _known_length(self) -> int | None:
        """The number of elements, if that is known without reading any."""
        return self._stage.length if self._stage.length >= 0 and not self._stage.unsure else None

    @property
    def _is_endless(self) -> bool:
        return self._stage.endless

    @property
    def _is_random(self) -> bool:
        return self._stage.random

    @property
    def _usual_spec(self) -> Any:
        """The spec of the commonest shape of element, such as a full batch."""
        return self._stage.layout(self._stage.forms.known[0])

    def __len__(self) -> int:
        if self._cardinality < 0:
            raise UsageError(
                f"This dataset's length is {_LENGTHS[self._cardinality]}. Use cardinality(), or take()."
            )
        return self._cardinality

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Dataset of {_length_text(self._stage)} elements: {self.element_spec}>"

    def explain(self) -> str:
        """The stages as they will run, one on each line, with length, kind of access, place and spec."""

        def lines(stage: Stage, indent: str) -> list[tuple[str, ...]]:
            deeper = indent + "  " * (len(stage.inputs) > 1)
            access = "indexed" if stage.reach or stage.indexable else "stream"
            place = "host" if stage.host_reason else "device"
            own = indent + stage.describe(), _length_text(stage), access, place, str(stage.spec)
            return [*(line for each in stage.inputs for line in lines(each, deeper)), own]

        rows = lines(self._stage, "")
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def to_arrays(self, *, seed: Seed | None = None, epoch: Any = None) -> Any:
        """All elements, stacked: JAX arrays for device data, and NumPy arrays or `Ragged` for host data."""
        stage = self._compilable if inside_jit() else self._stage
        return caching.to_arrays(stage, self._settings, run_key(*_or_zero(seed, epoch)))

    # Read in Python

    def __iter__(self) -> DatasetIterator:
        iterator, stage = self.iterate(), self._stage
        peek = isinstance(stage, Slice) and stage.positions.stop <= _PEEK and stage.positions.step == 1
        if stage.random and not peek:
            iterator.after_first = functools.partial(_count_bare_read, [token for token, _ in stage.draws()])
        return iterator

    def iterate(self, seed: Seed = 0, epoch: int = 0) -> DatasetIterator:
        """An iterator over one epoch as JAX arrays, with `get_state()` and `set_state(state)`."""
        return self._iterator(seed, epoch, numpy=False)

    def as_numpy_iterator(self, seed: Seed = 0, epoch: int = 0) -> DatasetIterator:
        """Like `iterate`, with NumPy arrays. It is much the faster for tiny elements."""
        return self._iterator(seed, epoch, numpy=True)

    def _iterator(self, seed: Seed, epoch: int, numpy: bool) -> DatasetIterator:
        key = run_key(seed, epoch)
        if inside_jit():
            compiled.require_device(self._compilable)
        if inside_jit() or is_traced(key) or (not self._stage.host_reason and is_traced(self._stage)):
            raise UsageError(
                "A Python loop cannot read a traced dataset.\n    use reduce(), scan(), at() or next()"
            )
        return DatasetIterator(self._stage, self._settings, key, numpy)

    # Read inside jit

    @functools.cached_property
    def _compilable(self) -> Stage:
        return with_eager(self._stage, False) if self._settings.eager else self._stage

    @functools.cached_property
    def _indexed(self) -> Stage:
        stage = self._stage if self._stage.reach else resolve.resolved(self._stage, self._settings)
        if not (stage.reach or stage.indexable):
            culprit = next(each for each in stage.walk() if not (each.reach or each.indexable))
            raise UsageError(
                f"This dataset can only be read in order, because of {culprit.describe()}.\n"
                "    iterate over it, use next() or reduce(), or add .cache()"
            )
        return stage

    def _key(self, seed: Seed | None, epoch: Any, reader: str) -> Key:
        if seed is None and epoch is None and self._stage.random:
            raise ArgumentError(
                f"{reader}() on a dataset with a random stage needs seed= or epoch=, or every call would draw "
                f"the same.\n    write:  {reader}(..., epoch=epoch)"
            )
        return run_key(*_or_zero(seed, epoch))

    def at(self, indices: Any, *, seed: Seed | None = None, epoch: Any = None) -> Any:
        """The elements at `indices`, stacked in their shape. Traced indices out of range are clamped."""
        return self._at(indices, self._key(seed, epoch, "at"))

    def _at(self, indices: Any, key: Key) -> Any:
        stage, traced = self._indexed, is_traced(indices)
        indices = jnp.asarray(indices) if traced else np.asarray(indices)
        if indices.dtype.kind not in "iu" and indices.size:
            raise UsageError(f"Indices into a dataset must be integers, not {indices.dtype}.")
        size = stage.length if stage.indexable else 0
        if traced:
            indices = jnp.clip(
                jnp.where(indices < 0, indices.astype(np.int32) + size, indices), 0, max(stage.reach - 1, 0)
            )
        else:
            outside = indices[(indices < -size) | (indices >= stage.reach)]
            if outside.size:
                limit = f"a dataset of {size} elements" if stage.indexable else f"0 to {stage.reach - 1}"
                raise OutOfRangeError(f"Index {outside.flat[0]} is outside {limit}.")
            indices = indices.astype(np.int64) % (size or MAX_INDEX)
        if stage.host_reason and not (traced or inside_jit() or is_traced(key)):
            return _read_at(stage, key, indices)
        stage, indices = with_eager(stage, False), indices.astype(np.int32)
        compiled.require_device(stage)
        forms = set(stage.forms.known)
        if not stage.forms.single and not traced and not is_traced((stage, key)):
            with jax.core.eval_context():
                forms = set(compiled.forms_at(stage, key, indices).tolist()) or {stage.forms.known[0]}
        elif not traced and stage.forms.runs:
            kinds, counts = np.transpose(stage.forms.runs)
            forms = set(kinds[np.searchsorted(np.cumsum(counts), indices.reshape(-1), "right")].tolist())
        if len(forms) != 1 or (traced and stage.forms.open):
            compiled.require_one_shape(stage, "at")
        return compiled.elements_at(stage, key, indices, forms.pop())

    def _element(self, index: Any) -> Any:
        return self._at(
            index if is_traced(index) else integer(index, "An index into a dataset"), run_key(0, 0)
        )

    def init(self, *, seed: Seed | None = None, epoch: Any = None) -> Any:
        """The state before the first element, for `next`: a pytree of arrays."""
        compiled.require_device(self._compilable)
        compiled.require_one_shape(self._compilable, "next")
        return compiled.first_state(
            self._compilable, Engine(self._settings.max_rejections), self._key(seed, epoch, "init")
        )

    def next(self, state: Any) -> tuple[Any, Any, Any]:
        """`(state, element, ok)`. Past the end `ok` is false and `element` is filler."""
        compiled.require_device(self._compilable)
        compiled.require_one_shape(self._compilable, "next")
        state, element, ok = compiled.next_element(
            self._compilable, Engine(self._settings.max_rejections), state
        )
        if self._compilable.unsure and not is_traced(ok) and not ok:
            compiled.check_faults(state, self._settings)
        return state, element, ok

    def reduce(
        self, initial: Any, f: Callable[[Any, Any], Any], *, seed: Seed | None = None, epoch: Any = None
    ) -> Any:
        """Fold `f(carry, element)` over one pass. A short last batch of known length is allowed.

        >>> int(jf.Dataset.range(5).reduce(0, lambda total, x: total + x))
        10
        """
        if not callable(f):
            raise UsageError(f"reduce() needs a function, not {f!r}.\n    write:  reduce(initial, f)")
        return self._fold(
            lambda carry, x: (f(carry, x), None), initial, self._key(seed, epoch, "reduce"), "reduce"
        )[0]

    def scan(
        self,
        f: Callable[[Any, Any], tuple[Any, Any]],
        initial: Any,
        *,
        seed: Seed | None = None,
        epoch: Any = None,
    ) -> tuple[Any, Any]:
        """`(carry, stacked outputs)` of `f(carry, element)`, like `lax.scan`. The length must be known."""
        if not callable(f):
            raise UsageError(f"scan() needs a function first, not {f!r}.\n    write:  scan(f, initial)")
        return self._fold(f, initial, self._key(seed, epoch, "scan"), "scan")

    def _fold(self, step: compiled.Step, carry: Any, key: Key, reader: str) -> tuple[Any, Any]:
        if self._stage.length == INFINITE:
            raise UsageError(f"{reader}() needs a dataset that ends.\n    add .take(count)")
        if self._stage.host_reason and not (inside_jit() or is_traced((key, carry))):
            outputs = []
            for element in DatasetIterator(self._stage, self._settings, key, numpy=False):
                carry, output = step(carry, element)
                outputs.append(output)
            return carry, jax.tree.map(
                lambda *each: jnp.asarray(np.stack(each)), *outputs
            ) if outputs else None
        stage = self._compilable
        compiled.require_device(stage)
        if reader == "scan" or stage.forms.open:
            compiled.require_one_shape(stage, reader)
        if reader == "scan" and stage.length == UNKNOWN:
            raise UsageError(
                "scan() stacks its outputs, so it needs a dataset of known length, and this one's is UNKNOWN.\n"
                "    use reduce(), or repeat() before the filter and take(count) after it"
            )
        return compiled.fold(stage, self._settings, key, step, carry)


def _or_zero(*values: Any) -> list[Any]:
    return [0 if value is None else value for value in values]


def _length_text(stage: Stage) -> str:
    return "UNKNOWN" if stage.unsure else _LENGTHS.get(stage.length, str(stage.length))


def _read_at(stage: Stage, key: Key, indices: np.ndarray) -> Any:
    engine = HostEngine()
    elements = device_elements(stage.read(engine, stage.locate(engine, key, indices.reshape(-1))))
    if not indices.ndim:
        return elements[0]

    def stack(*leaves: Any) -> Any:
        stacked = jnp.stack(leaves) if isinstance(leaves[0], jax.Array) else np.array(leaves, dtype=object)
        return stacked.reshape(indices.shape + stacked.shape[1:])

    return jax.tree.map(stack, *elements)


def _count_bare_read(tokens: list[Any]) -> None:
    unique = list({token.identity: token for token in tokens}.values())
    for token in unique:
        token.bare_reads += 1
    if any(token.bare_reads > 1 for token in unique):
        warnings.warn(
            "A bare `for` loop always reads epoch 0, so this one repeats the order and draws of an earlier loop. "
            "For a fresh epoch write:  for batch in dataset.iterate(epoch=epoch)",
            stacklevel=4,
        )
