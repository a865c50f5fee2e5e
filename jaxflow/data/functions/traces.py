"""The programs that are traced from a user's function, one for each shape."""

import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxflow.core.aliases import Array, Element, ElementSpec
from jaxflow.core.captured import Captured, changed_error, summary
from jaxflow.core.errors import TraceError
from jaxflow.core.spec import Spec, device_dtype, spec_of
from jaxflow.core.tracing import TracedFunction, trace_program
from jaxflow.data.functions.calling import call, unmasked
from jaxflow.data.functions.results import Finish
from jaxflow.data.protocol.stage import Stage, walk

Traced = tuple[TracedFunction, list[Array]]  # a program and its constants

_MANY_SHAPES = 24


class ShapeCount:
    """Warns, once, when something has been compiled for very many shapes."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._seen: set[Hashable] = set()

    def note(self, shapes: Hashable) -> None:
        if len(self._seen) < _MANY_SHAPES and shapes not in self._seen:
            self._seen.add(shapes)
            if len(self._seen) == _MANY_SHAPES:
                warnings.warn(
                    f"{self._label} has met {_MANY_SHAPES} different shapes, and is compiled anew for each.\n"
                    "    give the elements a few shapes first: resize or pad them in host_map(...), or use "
                    "padded_batch() or bucket_by_sequence_length()",
                    stacklevel=2,
                )


class Traces:
    """A function and every program traced from it. Compared by identity."""

    def __init__(self, function: Callable[..., Element], label: str, finish: Finish, sees_mask: bool) -> None:
        self.function, self.label, self.finish, self.sees_mask = function, label, finish, sees_mask
        self.closed_over: list[Array] = []
        self._results: dict[Any, Traced | TraceError] = {}
        self._lock = threading.RLock()
        self._captured: Captured | None = None
        self._first: tuple[Any, TracedFunction, list[Array]] | None = None
        self.weak = _WeakTraces(self)
        self.compiled_for = ShapeCount(label)

    def __reduce__(self) -> tuple[Callable[..., "Traces"], tuple[object, ...]]:
        """Programs cannot be pickled, so another process traces the function again, and must get the same."""
        with self._lock:
            self._refuse_changes()
        if self._captured and (generator := self._captured.drawn_from()):
            raise TraceError(
                f"{self.label} draws from `{generator}`, so it would compute something else in another process.\n"
                "    write:  random_map(lambda key, x: ...) with jax.random"
            )
        first = self._first[0] if self._first and self.closed_over else None
        return _traced_again, (self.function, self.label, self.finish, self.sees_mask, first)

    @property
    def untraced(self) -> bool:
        return self._first is None

    def apply(self, arguments: tuple[Element, ...]) -> tuple[Element, Element]:
        """The function's raw result on `(element, *keys)`, and the element."""
        element, *first = arguments
        return call(self.function, element if self.sees_mask else unmasked(element), *first), element

    def program(self, given: tuple[ElementSpec, ...], collect: bool = False) -> Traced:
        """The program for `(element spec, *key specs)`, and its constants.

        Each constant is an index into `closed_over`, or an array that only a late trace met.
        """
        given = jax.tree.map(lambda spec: Spec(spec.shape, device_dtype(spec.dtype)), given)
        leaves, structure = jax.tree.flatten(given)
        signature = structure, tuple(leaves)
        with self._lock:
            if signature not in self._results:
                self._refuse_changes()
                try:
                    program, constants = self._trace(given)
                    self._results[signature] = program, [self._slot(each, collect) for each in constants]
                except TraceError as error:
                    self._results[signature] = error
            result = self._results[signature]
        if isinstance(result, TraceError):
            raise result
        return result

    def _trace(self, given: tuple[ElementSpec, ...]) -> Traced:
        self._captured = self._captured or Captured(self.function)
        with self._captured.running():
            program, constants = trace_program(
                lambda arguments: self.finish(*self.apply(arguments), self.label), given, self.label
            )
        if self._first is None:
            self._first = given, program, [summary(constant) for constant in constants]
            if generator := self._captured.drawn_from():
                warnings.warn(
                    f"{self.label} draws from `{generator}`, but it runs only once, to be traced, so every "
                    "element gets the same draw.\n    write:  random_map(lambda key, x: ...) with jax.random, "
                    "or host_map(..., random=True)",
                    stacklevel=7,
                )
        return program, constants

    def _refuse_changes(self) -> None:
        """Before a trace for another shape: raise if the function no longer computes what it first did."""
        if self._captured is None or self._first is None or (name := self._captured.changed()) is None:
            return
        # The value may only be printed or counted, which tracing the first shape again tells.
        given, program, constants = self._first
        try:
            again, others = self._trace(given)
        except TraceError as error:
            raise changed_error(self.label, name) from error
        if _text(again) != _text(program) or list(map(summary, others)) != constants:
            raise changed_error(self.label, name)
        self._captured = Captured(self.function)

    def _slot(self, constant: Array, collect: bool) -> int | Array:
        for slot, earlier in enumerate(self.closed_over):
            if earlier is constant or _same_numpy_array(constant, earlier):
                return slot
        if not collect:
            return constant
        self.closed_over.append(constant)
        return len(self.closed_over) - 1


def _traced_again(
    function: Callable[..., Element],
    label: str,
    finish: Finish,
    sees_mask: bool,
    first: tuple[ElementSpec, ...] | None,
) -> Traces:
    traces = Traces(function, label, finish, sees_mask)
    if first is not None:  # so that its constants get the slots that they had
        traces.program(first, collect=True)
    return traces


class _WeakTraces:
    """Stands for a `Traces` without keeping it alive."""

    def __init__(self, traces: Traces) -> None:
        self._traces = weakref.ref(traces)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._traces(), name)


def _text(program: TracedFunction) -> str:
    inner = walk(program.output) if isinstance(program.output, Stage) else ()
    return repr([str(program.jaxpr), program.sources, [stage.describe() for stage in inner]])


def _same_numpy_array(a: Array, b: Array) -> bool:
    # JAX wraps a closed-over NumPy array anew in each trace.
    if isinstance(a, jax.Array) or isinstance(b, jax.Array) or spec_of(a) != spec_of(b):
        return False
    return np.asarray(a).tobytes() == np.asarray(b).tobytes()
