"""What a `Function` runs, and the kind of it that JAX traced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxflow.core.errors import ArgumentError, DataError, listing
from jaxflow.graph.exported import Flat
from jaxflow.graph.feeds import check_shape, conform, open_spec, unknown_name

Place = Callable[[Any], Any]


class Program(Protocol):
    """A computation with named inputs and outputs, apart from its weights."""

    @property
    def inputs(self) -> dict[str, Any]:
        """The spec of each input, in the order of positional arguments."""

    @property
    def outputs(self) -> tuple[str, ...]:
        """What a plain call fetches."""

    def run(
        self, params: Any, feeds: Mapping[str, Any], fetches: Sequence[str], seed: Any, place: Place
    ) -> list[Any]:
        """The value of each fetch. `place` moves a pytree of inputs to where the function runs."""

    def assemble(self, values: Sequence[Any]) -> Any:
        """What a plain call returns, given the values of `outputs`."""

    def summary(self) -> str:
        """The inputs and outputs, as text."""


class TracedProgram:
    """A function of flat weights and inputs, whose shapes may be symbolic.

    `select(positions)` gives the function that computes those leaves of `results`, and `needs` names the
    inputs that each output depends on. `sole_output` names a result that is one array.
    """

    def __init__(
        self,
        arguments: dict[str, Any],
        results: Any,
        select: Callable[[tuple[int, ...]], Flat],
        needs: Mapping[str, Sequence[str]],
        sole_output: str = "output",
    ) -> None:
        self.arguments, self.results, self.needs, self._sole_output = arguments, results, needs, sole_output
        self.inputs = {name: jax.tree.map(open_spec, shapes) for name, shapes in arguments.items()}
        self._positions = output_positions(results, sole_output)
        self.outputs = tuple(self._positions)
        self._select = select
        self._compiled: dict[tuple[str, ...], Any] = {}

    def run(
        self, params: Any, feeds: Mapping[str, Any], fetches: Sequence[str], seed: Any, place: Place
    ) -> list[Any]:
        for name in feeds:
            if name not in self.inputs:
                raise unknown_name("input", name, self.inputs)
        for name in fetches:
            if name not in self._positions:
                raise unknown_name("output", name, self.outputs)
            if missing := [need for need in self.needs[name] if need not in feeds]:
                raise ArgumentError(
                    f"Output {name!r} needs a value for {listing(missing)}. The inputs are: {self.inputs}."
                )
        leaves = {name: self._check(name, value) for name, value in feeds.items()}
        self._sizes(leaves)
        key = tuple(fetches)
        if key not in self._compiled:
            self._compiled[key] = self._compile(key)
        return self._compiled[key](params, place(leaves))

    def assemble(self, values: Sequence[Any]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.results), jax.tree.leaves(list(values)))

    def summary(self) -> str:
        results = jax.tree.map(open_spec, named_outputs(self.results, self._sole_output))
        lines = ["inputs:", *(f"  {name}  {spec}" for name, spec in self.inputs.items())]
        return "\n".join([*lines, "outputs:", *(f"  {name}  {spec}" for name, spec in results.items())])

    def _compile(self, fetches: tuple[str, ...]) -> Any:
        positions = [self._positions[name] for name in fetches]
        fn = self._select(tuple(jax.tree.leaves(positions)))

        def run(params: Any, leaves: dict[str, list[Any]]) -> Any:
            sizes = self._sizes(leaves)

            def unread(shape: Any) -> Any:
                dims = [sizes.get(str(n), 1) if jax.export.is_symbolic_dim(n) else n for n in shape.shape]
                return jnp.zeros(dims, shape.dtype)

            args = jax.tree.leaves(params)
            for name, shapes in self.arguments.items():
                args += leaves[name] if name in leaves else map(unread, jax.tree.leaves(shapes))
            return jax.tree.unflatten(jax.tree.structure(positions), fn(*args))

        return jax.jit(run)

    def _check(self, name: str, value: Any) -> list[Any]:
        specs, structure = jax.tree.flatten_with_path(self.inputs[name])
        try:
            leaves = structure.flatten_up_to(value)
        except (ValueError, TypeError):
            raise DataError(
                f"Input {name!r} must be like {self.inputs[name]}, not {jax.tree.structure(value)}."
            ) from None
        for index, (path, spec) in enumerate(specs):
            place = f"Input {name!r}{jax.tree_util.keystr(path)}"
            leaves[index] = conform(leaves[index], spec.dtype, place)
            check_shape(leaves[index].shape, spec, place)
        return leaves

    def _sizes(self, leaves: dict[str, list[Any]]) -> dict[str, Any]:
        """The value of each open size, which the inputs must agree on."""
        sizes: dict[str, Any] = {}
        for name, arrays in leaves.items():
            for array, shape in zip(arrays, jax.tree.leaves(self.arguments[name]), strict=True):
                for axis, (found, size) in enumerate(zip(array.shape, shape.shape, strict=True)):
                    if not jax.export.is_symbolic_dim(size):
                        continue
                    if found == 0:
                        raise DataError(f"Input {name!r} is empty along axis {axis}: {array.shape}.")
                    if sizes.setdefault(str(size), found) != found:
                        raise DataError(
                            f"Input {name!r} has size {found} along axis {axis}, "
                            f"but another input has {sizes[str(size)]} there. They must be equal."
                        )
        return sizes


def named_outputs(results: Any, sole_output: str) -> dict[str, Any]:
    """The top level of `results` by name: a dict's keys, a named tuple's fields, or `sole_output`."""
    if isinstance(results, dict):
        children = jax.tree.flatten_with_path(results, is_leaf=lambda node: node is not results)[0]
        return {str(path[0].key): child for path, child in children}
    if isinstance(results, tuple | list):
        names = getattr(results, "_fields", [f"output_{index}" for index in range(len(results))])
        return dict(zip(names, results, strict=True))
    return {sole_output: results}


def output_positions(results: Any, sole_output: str = "output") -> dict[str, Any]:
    """Each named output, with every leaf replaced by its position among the leaves of `results`."""
    structure = jax.tree.structure(results)
    return named_outputs(jax.tree.unflatten(structure, range(structure.num_leaves)), sole_output)
