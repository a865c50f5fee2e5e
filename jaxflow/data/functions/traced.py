"""A user's function in a pipeline: traced once for each shape, then run compiled."""

import contextlib
import dataclasses
import functools
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.aliases import Array, Element, ElementSpec
from jaxflow.core.captured import Captured, ChangedError, changed_error, summary
from jaxflow.core.device import is_traced, narrow, to_device
from jaxflow.core.errors import Error, TraceError, shown
from jaxflow.core.opaque import Opaque
from jaxflow.core.padding import Masked
from jaxflow.core.pytree import pytree, static
from jaxflow.core.spec import RaggedSpec, Spec, device_dtype, field_name, merge_specs, spec_of
from jaxflow.core.tracing import TracedFunction, trace_program
from jaxflow.data.protocol.dependencies import Dependencies, Role
from jaxflow.data.protocol.shapes import MAX_BRANCHES
from jaxflow.data.protocol.stage import Stage, rebuilt, usual_spec, walk
from jaxflow.data.protocol.traits import Traits
from jaxflow.data.protocol.unused import with_all_fields

# Checks a function's result and gives it its final form: `finish(result, element, label)`.
Finish = Callable[[object, Element, str], Element]
Traced = tuple[TracedFunction, list[Array]]  # a program and its constants

# Sizes at which a function is tried, to learn which output sizes follow an input size that varies.
_TRIAL_SIZES = (240, 480, 8, 16, 32, 64)
# A size may seem fixed, as that of `v[:4]` does, until the input is very short or very long.
_SHORT_SIZES, _LONG_SIZE = (1, 2, 3, 5), 3840
_MANY_SHAPES = 24
EAGER = "a function in eager mode"

_Tree = TypeVar("_Tree")


def label_of(stage_name: str, function: object) -> str:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return f"{stage_name}({name})"


def call(function: Callable[..., Element], element: Element, *first: object) -> Element:
    """Call a user's function: a plain tuple is unpacked, and anything else is passed whole."""
    return function(*first, *element) if type(element) is tuple else function(*first, element)


def unmasked(element: Element) -> Element:
    return element.data if isinstance(element, Masked) else element


def keep_mask(result: Element, element: Element, label: str) -> Element:
    """`result`, with the mask that `element` had."""
    if not jax.tree.leaves(result):
        raise TraceError(f"{label} returned {shown(result)}. It must return the new element.")
    if not isinstance(element, Masked):
        return result
    for path, leaf in jax.tree.leaves_with_path(result):
        if not isinstance(leaf, Opaque) and np.shape(leaf)[: element.mask.ndim] != element.mask.shape:
            raise TraceError(
                f"{label} was given a padded batch of {len(element.mask)} rows, but {field_name(path)} of its "
                f"result has shape {np.shape(leaf)}, so the mask no longer fits. Keep one row per example, "
                "or batch without pad_remainder."
            )
    return Masked(result, element.mask)


def as_element(result: Element, element: Element, label: str) -> Element:
    def convert(leaf: Array) -> Array:
        if isinstance(leaf, str | bytes):
            raise TraceError(f"{label} returned a new string, which only host_map(...) can do.")
        if isinstance(leaf, Opaque) or (isinstance(leaf, jax.Array) and not jax.typeof(leaf).weak_type):
            return leaf
        return to_device(leaf, f"The result of {label}")

    return keep_mask(
        jax.tree.map(convert, result, is_leaf=lambda node: isinstance(node, list)), element, label
    )


def as_decision(result: Element, element: Element, label: str) -> Element:
    spec = jax.tree.map(spec_of, result)
    if spec != Spec((), bool):
        raise TraceError(
            f"{label} must return one boolean, not {spec}.\n    write a comparison, such as:  (x > 0).all()"
        )
    return jnp.asarray(result)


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


def weakly(tree: _Tree) -> _Tree:
    """`tree` as an argument for a program of jaxflow's own. The caller must keep `tree` itself meanwhile.

    JAX's caches keep an argument's structure, and so would keep the user's functions and all they close over.
    """

    def is_function(node: object) -> bool:
        return isinstance(node, UserFunction)

    def loosen(node: Any) -> Any:
        return dataclasses.replace(node, traces=node.traces.weak) if is_function(node) else node

    if "_weakly" not in vars(tree):
        vars(tree)["_weakly"] = jax.tree.map(loosen, tree, is_leaf=is_function)
    return vars(tree)["_weakly"]  # type: ignore[no-any-return]


def _text(program: TracedFunction) -> str:
    inner = walk(program.output) if isinstance(program.output, Stage) else ()
    return repr([str(program.jaxpr), program.sources, [stage.describe() for stage in inner]])


def _same_numpy_array(a: Array, b: Array) -> bool:
    # JAX wraps a closed-over NumPy array anew in each trace.
    if isinstance(a, jax.Array) or isinstance(b, jax.Array) or spec_of(a) != spec_of(b):
        return False
    return np.asarray(a).tobytes() == np.asarray(b).tobytes()


def _refuse_wrapped(function: Callable[..., Element], constants: list[Array], label: str) -> None:
    """JAX cuts a closed-over array to 32 bits before a trace shows it, so look for the original."""
    named: dict[str, Any] = {}
    with contextlib.suppress(TypeError, ValueError):  # not a plain function, or one with an unset variable
        found = inspect.getclosurevars(function) if constants else None
        named = {**found.globals, **found.nonlocals} if found else {}
    for name, array in named.items():
        if isinstance(array, np.ndarray) and array.dtype.kind in "iu":
            cut = Spec(array.shape, device_dtype(array.dtype))
            alike = (each for each in constants if spec_of(each) == cut and not is_traced(each))
            if any(np.array_equal(each, array.astype(cut.dtype)) for each in alike):
                narrow(array, f"{label}: the array {name}")


def with_eager(stage: Stage, eager: bool) -> Stage:
    """The pipeline with its traced functions run element by element, or compiled."""

    def switch(each: Any) -> Stage:
        function = getattr(each, "function", None)
        if not isinstance(function, UserFunction) or function.eager == eager:
            return each
        return dataclasses.replace(each, function=dataclasses.replace(function, eager=eager))

    return rebuilt(with_all_fields(stage) if eager else stage, switch)


@pytree
class UserFunction:
    """A pytree whose leaves are the arrays that the function closes over."""

    constants: tuple[Array, ...]
    traces: Traces = static()
    keyed: bool = static()
    eager: bool = static()

    @classmethod
    def add(
        cls,
        function: Callable[..., Element],
        stage_name: str,
        parent: Stage,
        finish: Finish,
        *,
        eager: bool,
        keyed: bool = False,
        sees_mask: bool = False,
    ) -> "UserFunction":
        """Trace `function` for the shapes that `parent` is known to give."""
        if not callable(function):
            raise TraceError(f"{stage_name}() takes a function, not {shown(function)}.")
        traces = Traces(function, label_of(stage_name, function), finish, sees_mask)
        added = cls((), traces, keyed, eager)
        if eager:
            return added
        shapes = parent.shapes
        for variant in shapes.known:
            added.serves(parent.variant_spec(variant), collect=True)
        if is_traced(traces.closed_over) and len(shapes.possible) <= MAX_BRANCHES:
            # The enclosing trace may be over by the time another shape is needed.
            for variant in shapes.possible:
                added.serves(parent.variant_spec(variant), collect=True)
        _refuse_wrapped(function, traces.closed_over, traces.label)
        constants = tuple(
            each if isinstance(each, jax.Array) else to_device(each, traces.label)
            for each in traces.closed_over
        )
        added = dataclasses.replace(added, constants=constants)
        for variant in shapes.known:
            with contextlib.suppress(TraceError):  # Reading reports it, for the sizes that really occur.
                if traces.untraced:
                    added.output(parent.variant_spec(variant))
        return added

    @property
    def label(self) -> str:
        return self.traces.label

    def arguments(self, given: ElementSpec) -> tuple[ElementSpec, ...]:
        return (given, Spec((), jax.random.key_dtype("threefry2x32"))) if self.keyed else (given,)

    def program(self, given: ElementSpec) -> Traced:
        """The program for elements of this spec, and the values of its constants."""
        program, slots = self.traces.program(self.arguments(given))
        return program, [self.constants[slot] if isinstance(slot, int) else slot for slot in slots]

    def serves(self, given: ElementSpec, collect: bool = False) -> bool:
        """Whether one program serves this spec. If not, the function needs the sizes that vary."""
        try:
            self.traces.program(self.arguments(given), collect)
        except TraceError as error:
            if isinstance(error, ChangedError) or not any(map(is_flexible, jax.tree.leaves(given))):
                raise
            return False
        return True

    def output(self, given: ElementSpec) -> ElementSpec:
        """The spec of the result on elements of this spec."""
        if self.serves(given):
            return self._exact_output(given)
        outputs, failures = [], []
        for size in _TRIAL_SIZES:
            try:
                outputs.append(self._output_at(given, size))
            except TraceError as error:
                failures.append(error)
            if len(outputs) == 2:
                break
        if not outputs:
            raise failures[0]
        spec = merge_specs(outputs, self.label)
        # With several axes that vary, a long trial could make the function build a huge constant.
        one_axis = all(leaf.shape.count(None) <= 1 for leaf in jax.tree.leaves(given))
        for sizes in (_SHORT_SIZES, [_LONG_SIZE] * one_axis):
            seems_fixed = any(size is not None for leaf in jax.tree.leaves(spec) for size in leaf.shape)
            for size in sizes if seems_fixed else ():
                with contextlib.suppress(Error):
                    spec = merge_specs([spec, self._output_at(given, size)], self.label)
                    break
        return spec

    def _output_at(self, given: ElementSpec, size: int) -> ElementSpec:
        return self._exact_output(jax.tree.map(functools.partial(_sized, size=size), given))

    def _exact_output(self, given: ElementSpec) -> ElementSpec:
        """What is only passed on keeps its spec, and so its 64 bits on the host."""
        program = self.program(given)[0]
        specs = zip(jax.tree.leaves(program.output), program.sources, strict=True)
        computed = [spec for spec, source in specs if source is None]
        return program.assemble(computed, jax.tree.leaves(self.arguments(given)))

    def dependencies(self, parent: Stage, role: Role | None, kept: int | None = None) -> Dependencies:
        """Those of a stage that applies this function to `parent`."""

        def trace() -> Traced | None:
            return (
                self.program(usual_spec(parent))
                if not self.eager and self.serves(usual_spec(parent))
                else None
            )

        return Dependencies(role, self.traces.function, trace, kept=kept)

    def traits(self, parent: Stage, **own: bool) -> Traits:
        """Those of a stage that applies this function to `parent`."""
        reason = parent.traits.host_reason or (EAGER if self.eager else None)
        branches = own.get("inspects", False) and not reason and parent.shapes.open
        return Traits.of([parent.traits], reason, needs_host=branches, **own)

    def __call__(self, element: Element, *key: Array) -> Element:
        """The result on one traced element."""
        program, constants = self.program(jax.tree.map(spec_of, element))
        inputs: Sequence[Array] = jax.tree.leaves((element, *key))
        return program.assemble(program.compute(constants, inputs), inputs)


def is_flexible(spec: Spec) -> bool:
    """Whether a leaf's size varies, but a function may be compiled for each size."""
    return None in spec.shape and not isinstance(spec, RaggedSpec)


def _sized(spec: Spec, size: int) -> Spec:
    return (
        Spec([size if each is None else each for each in spec.shape], spec.dtype)
        if is_flexible(spec)
        else spec
    )
