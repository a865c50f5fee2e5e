"""What `load` returns: programs from a file, with what was saved beside them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxflow.core.errors import UsageError
from jaxflow.graph.exported import Flat, row_by_row
from jaxflow.graph.program import TracedProgram
from jaxflow.graph.structure import plain
from jaxflow.train.model.model import Model


class LoadedProgram(TracedProgram):
    """A program from a file, where the user's own pytree types have become dicts."""

    class_names: list[str] | None = None
    preprocessing: Any = None
    metadata: dict[str, Any]

    def __init__(
        self, exported: Any, arguments: dict[str, Any], results: Any, needs: Any, sole_output: str = "output"
    ) -> None:
        call = exported.call if exported.has_vjp() else _without_gradient(exported.call)

        def select(positions: tuple[int, ...]) -> Flat:
            def fn(*args: Any) -> Any:
                outputs = call(*args)
                return [outputs[position] for position in positions]

            return row_by_row(fn)

        super().__init__(arguments, results, select, needs, sole_output)

    def _check(self, name: str, value: Any) -> list[Any]:
        return super()._check(name, value if isinstance(value, list) else plain(value))


def _without_gradient(call: Flat) -> Flat:
    def refuse(*args: Any) -> Any:
        raise UsageError(
            "This file holds no gradient, because JAX could not differentiate what was saved (a "
            "lax.while_loop is the usual cause). It can predict and evaluate, but not train."
        )

    fn = jax.custom_vjp(lambda *args: call(*args))
    fn.defvjp(refuse, refuse)
    return fn


@dataclass(frozen=True)
class LoadedForward:
    """A model's function. Each program maps the weights, `x` and, if it takes one, a key to the outputs.

    The training program returns the new state too. A plain function has none.
    """

    inference: LoadedProgram
    training: LoadedProgram | None

    def __call__(self, params: Any, state: Any, x: Any, *, key: Any, training: bool) -> tuple[Any, Any]:
        weights = (params, state)
        if self.training is None:
            return _call(self.inference, weights, {"x": x}), state
        feeds = {"x": x, "key": _key_data(key)}
        return (
            _call(self.training, weights, feeds)
            if training
            else (_call(self.inference, weights, feeds), state)
        )


def _call(program: LoadedProgram, weights: Any, feeds: dict[str, Any]) -> Any:
    return program.assemble(program.run(weights, feeds, program.outputs, 0, lambda tree: tree))


def _key_data(key: Any) -> Any:
    data = jax.random.key_data(key)
    return data if data.shape == (2,) else jax.random.bits(key, (2,), np.uint32)


@jax.tree_util.register_pytree_with_keys_class
class LoadedModel(Model):
    """A `Model` from a file, with `class_names`, `preprocessing` and `metadata`."""

    __slots__ = ()

    @property
    def class_names(self) -> Sequence[str] | None:
        """The class names that it was saved with."""
        return self._forward.inference.class_names

    @property
    def preprocessing(self) -> Any:
        """The fitted preprocessing that it was saved with. Calls do not apply it."""
        return self._forward.inference.preprocessing

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata that it was saved with."""
        return self._forward.inference.metadata

    @property
    def input_spec(self) -> Any:
        """The spec of a batch of inputs."""
        return self._forward.inference.inputs["x"]

    def apply(self, x: Any, *, key: jax.Array | None = None, training: bool = False) -> tuple[Any, Model]:
        if key is None and self._forward.training is None:
            training = False  # A plain function trains without a key, as it did before it was saved.
        return super().apply(x, key=key, training=training)

    def summary(self) -> str:
        """The input, the outputs and the number of weights, as text."""
        inference = self._forward.inference
        lines = [line for line in inference.summary().splitlines() if not line.startswith("  key  ")]
        count = sum(leaf.size for leaf in jax.tree.leaves(self.params))
        return "\n".join([*lines, f"weights: {count:,} in {len(jax.tree.leaves(self.params)):,} arrays"])
