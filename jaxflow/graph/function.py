"""A compiled function with named inputs and outputs."""

import fnmatch
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError, UsageError, listing, shown
from jaxflow.core.spec import Spec
from jaxflow.graph.feeds import check_shape, conform, unknown_name
from jaxflow.graph.program import Program
from jaxflow.graph.tracing import abstract, parameter_names, trace_program
from jaxflow.train.model.model import Model

__all__ = ["Function", "trace"]


def trace(fn: Callable[..., Any], *specs: Any) -> "Function":
    """Trace `fn` once, and return it as a `Function` that runs at every size its specs leave open.

    Give each parameter a `Spec`, an example array, or a pytree of them. `None` leaves a size open, and
    inputs that leave the same axis open must agree on it. Inputs are named by the parameters, and outputs
    by the keys of the dict that `fn` returns (otherwise `output`, or `output_0`, `output_1`, ...).

    Examples:
        >>> f = jf.trace(lambda x: {"sum": x.sum(1), "max": x.max(1)}, jf.Spec((None, 2), "float32"))
        >>> f.run({"x": [[1, 2], [3, 4]]}, "sum").tolist()
        [3.0, 7.0]
    """
    arguments = dict(zip(parameter_names(fn, len(specs)), abstract(specs), strict=True))
    return Function(*trace_program(fn, arguments))


@jax.tree_util.register_pytree_node_class
class Function:
    """A function with named inputs and outputs, from `trace`, `load` or `load_graphdef`.

    It is an immutable pytree whose leaves are its weights. Call it with its inputs, by position or by
    name, or `run` it for chosen outputs.
    """

    def __init__(self, program: Program, params: Any, placement: Any = None) -> None:
        self._program, self._params, self._placement = program, params, placement

    @property
    def inputs(self) -> dict[str, Any]:
        """The `Spec` of each input by name, or `None` where a frozen graph does not state a rank."""
        return dict(self._program.inputs)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of what a call returns."""
        return self._program.outputs

    @property
    def params(self) -> dict[str, Any]:
        """The weights, by name."""
        return dict(self._params)

    @property
    def class_names(self) -> list[str] | None:
        """The class names that a loaded function was saved with."""
        return getattr(self._program, "class_names", None)

    @property
    def preprocessing(self) -> Any:
        """The fitted preprocessing that a loaded function was saved with. Calls do not apply it."""
        return getattr(self._program, "preprocessing", None)

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata that a loaded function was saved with."""
        return getattr(self._program, "metadata", {})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Every output, for inputs given by position or by name."""
        names = list(self._program.inputs)
        if len(args) > len(names):
            raise ArgumentError(f"This function was given {len(args)} inputs, but takes: {listing(names)}.")
        if twice := [name for name in names[: len(args)] if name in kwargs]:
            raise ArgumentError(f"Input {listing(twice)} was given both by position and by name.")
        feeds = dict(zip(names, args, strict=False)) | kwargs
        return self._program.assemble(self._run(feeds, self.outputs, 0))

    def run(self, feeds: Mapping[str, Any], fetches: str | Sequence[str], *, seed: int = 0) -> Any:
        """The output named by `fetches`, or a list of outputs for a list of names.

        Only what the fetches need is computed, and only the inputs that they need must be fed. `seed`
        decides the draws of a frozen graph's random ops.
        """
        if not isinstance(feeds, Mapping):
            raise UsageError(
                f"run takes a dict of feeds first, not {type(feeds).__name__}. "
                f"The inputs are: {listing(self._program.inputs)}."
            )
        names = [fetches] if isinstance(fetches, str) else fetches
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise UsageError(f"fetches must be a name or a list of names, not {shown(fetches)}.")
        values = self._run(feeds, names, seed if isinstance(seed, jax.Array) else integer(seed, "seed", 0))
        return values[0] if isinstance(fetches, str) else values

    def replace(self, *, params: Mapping[str, Any]) -> "Function":
        """The same function with new values for some or all of its weights."""
        updated = dict(self._params)
        for name, value in params.items():
            if name not in updated:
                raise unknown_name("weight", name, updated)
            old, place = updated[name], f"Weight {name!r}"
            updated[name] = jax.numpy.asarray(conform(value, old.dtype, place))
            check_shape(updated[name].shape, Spec(old.shape, old.dtype), place)
        return Function(self._program, _place(updated, self._placement, split=False), self._placement)

    def to(self, place: Any) -> "Function":
        """The same function on a `jax.Device`, or across a `Mesh`.

        On a mesh the weights are copied to every device, and each input is split along its first axis
        where the number of devices divides it.
        """
        if isinstance(place, Mesh):
            place = Mesh(place.devices.reshape(-1), ("batch",), axis_types=(AxisType.Auto,))
        elif not isinstance(place, jax.Device):
            raise UsageError(f"to() takes one of jax.devices() or a jax.sharding.Mesh, not {shown(place)}.")
        return Function(self._program, _place(self._params, place, split=False), place)

    def as_model(
        self,
        *,
        input: str | None = None,
        output: str | None = None,
        trainable: str | Sequence[str] = "*",
        feeds: Mapping[str, Any] | None = None,
    ) -> Model:
        """Make a `Model` for `Trainer` from the part of the function between the tensors `input` and `output`.

        By default it takes the function's input (several as a tuple or a dict) and returns what a call
        does. Its parameters are the weights that match a `trainable` pattern, such as `"logits/*"`, and
        the others are its state. `feeds` holds inputs that stay fixed. To get the trained weights back
        into the function, write `function.replace(params=run.model.params)`.
        """
        chosen: set[str] = set()
        for pattern in [trainable] if isinstance(trainable, str) else trainable:
            matches = {name for name in self._params if name == pattern or fnmatch.fnmatchcase(name, pattern)}
            if not matches and pattern != "*":
                raise unknown_name("weight", pattern, self._params)
            chosen |= matches
        fixed = dict(feeds or {})
        names = [input] if input else [name for name in self._program.inputs if name not in fixed]
        params = {name: array for name, array in self._params.items() if name in chosen}
        frozen = {name: array for name, array in self._params.items() if name not in chosen}
        return Model.stateful(_AsModel(self._program, tuple(names), output, _Fixed(fixed)), params, frozen)

    def predict(self, data: Any, *, batch_size: int | None = None) -> Any:
        """The outputs for every row of `data`, as NumPy arrays: see `Model.predict`."""
        return self.as_model().predict(data, batch_size=batch_size)

    def summary(self) -> str:
        """The inputs, the outputs, a frozen graph's ops, and the number of weights, as text."""
        count = sum(math.prod(array.shape) for array in self._params.values())
        return f"{self._program.summary()}\nweights: {count:,} in {len(self._params):,} arrays"

    def __repr__(self) -> str:
        return f"Function(inputs: {listing(self._program.inputs)}; outputs: {listing(self.outputs)})"

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self._params,), (self._program, self._placement)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "Function":
        return cls(static[0], children[0], static[1])

    def _run(self, feeds: Mapping[str, Any], fetches: Sequence[str], seed: Any) -> list[Any]:
        if self._placement is None:
            return self._program.run(self._params, feeds, fetches, seed, _stay)
        return self._program.run(
            self._params, feeds, fetches, seed, lambda tree: _place(tree, self._placement, split=True)
        )


def _stay(tree: Any) -> Any:
    return tree


def _place(tree: Any, placement: Any, *, split: bool) -> Any:
    def move(array: Any) -> Any:
        if not isinstance(placement, Mesh):
            return jax.device_put(array, placement)
        divisible = split and np.ndim(array) and array.shape[0] % placement.size == 0
        axes = PartitionSpec("batch") if divisible else PartitionSpec()
        return jax.device_put(array, NamedSharding(placement, axes))

    return tree if placement is None else jax.tree.map(move, tree)


@dataclass(frozen=True, eq=False)
class _Fixed:
    """Feeds that compare by identity, as part of a model's static structure."""

    feeds: dict[str, Any]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Fixed) and not self.feeds and not other.feeds)

    def __hash__(self) -> int:
        return len(self.feeds)


@dataclass(frozen=True)
class _AsModel:
    """Equal for equal arguments of `as_model`, so that a second `predict` compiles nothing."""

    program: Program
    inputs: tuple[str, ...]
    output: str | None
    fixed: _Fixed

    def __call__(self, params: Any, frozen: Any, x: Any, *, key: Any, training: bool) -> tuple[Any, Any]:
        if len(self.inputs) == 1:
            feeds = {self.inputs[0]: x}
        elif isinstance(x, Mapping):
            feeds = dict(x)
        elif isinstance(x, tuple) and len(x) == len(self.inputs):
            feeds = dict(zip(self.inputs, x, strict=True))
        else:
            raise ArgumentError(
                f"This function takes {listing(self.inputs)}. Give a dict or a tuple with all of them, or "
                "choose one with as_model(input=..., feeds={...})."
            )
        fetches = [self.output] if self.output else self.program.outputs
        seed = jax.random.bits(key, (), np.uint32) if training else 0
        values = self.program.run(params | frozen, self.fixed.feeds | feeds, fetches, seed, _stay)
        return (values[0] if self.output else self.program.assemble(values)), frozen
