"""A user's function in a pipeline: traced once for each shape, then run compiled."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxflow.core.aliases import Array, Element, ElementSpec
from jaxflow.core.captured import ChangedError
from jaxflow.core.device import is_traced, narrow, to_device
from jaxflow.core.errors import Error, TraceError, shown
from jaxflow.core.pytree import pytree, static
from jaxflow.core.spec import RaggedSpec, Spec, device_dtype, merge_specs, spec_of
from jaxflow.data.functions.calling import label_of
from jaxflow.data.functions.results import Finish
from jaxflow.data.functions.traces import Traced, Traces
from jaxflow.data.protocol.dependencies import Dependencies, Role
from jaxflow.data.protocol.shapes import MAX_BRANCHES
from jaxflow.data.protocol.stage import Stage, rebuilt, usual_spec
from jaxflow.data.protocol.traits import Traits
from jaxflow.data.protocol.unused import with_all_fields

# Sizes at which a function is tried, to learn which output sizes follow an input size that varies.
_TRIAL_SIZES = (240, 480, 8, 16, 32, 64)
# A size may seem fixed, as that of `v[:4]` does, until the input is very short or very long.
_SHORT_SIZES, _LONG_SIZE = (1, 2, 3, 5), 3840
EAGER = "a function in eager mode"

_Tree = TypeVar("_Tree")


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
