"""What all metrics share: the protocol, weights, and the weighted mean."""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.errors import DataError, UsageError, shown
from jaxflow.core.padding import Padded
from jaxflow.train.aliases import (
    PREFIX,
    Array,
    Figure,
    Metrics,
    Outputs,
    PyTree,
    Ranks,
    State,
    Sum,
    Targets,
    Weight,
)
from jaxflow.train.scoring import sums
from jaxflow.train.scoring.totals import weighted
from jaxflow.train.scoring.weights import align
from jaxflow.train.trees import parts_of


@dataclass(frozen=True)
class Metric(abc.ABC):
    """The base of the built-in metrics. A metric of your own needs only `init`, `update` and `result`.

    Its `result` may be a dict: `{"mean": m}` from the metric named "error" is logged as `error_mean`.

    For a model with several outputs, `output` is the key or index of the one to measure. It picks
    from the targets and weights too, if they are a dict or tuple.
    """

    output: str | int | None = field(default=None, kw_only=True)

    @abc.abstractmethod
    def init(self) -> State:
        """The state before any example: a pytree of arrays."""

    @abc.abstractmethod
    def update(self, state: State, outputs: Outputs, targets: Targets, weight: Weight = None) -> State:
        """`state` with a batch added. `weight` aligns on leading axes; rows of weight 0 never count."""

    @abc.abstractmethod
    def merge(self, a: State, b: State) -> State:
        """The state of having seen the examples of both `a` and `b`."""

    @abc.abstractmethod
    def result(self, state: State) -> Figure:
        """The figure: NumPy float64, or JAX's widest float under `jit`. With no examples it is NaN."""

    def _rank(self) -> int:
        """The number of axes of the figure."""
        return 0

    def _pick(self, outputs: Outputs, targets: Targets, weight: Weight) -> tuple[Outputs, Targets, Weight]:
        if self.output is None:
            return outputs, targets, weight
        if not isinstance(outputs, Mapping | tuple | list):
            raise UsageError(f"{self}: the model has a single output. Remove output=.")

        def pick(tree: PyTree, name: str) -> PyTree:
            if not isinstance(tree, Mapping | tuple | list):
                return tree
            if self.output not in (keys := list(parts_of(tree))):
                raise UsageError(f"{self}: the {name} have no {self.output!r}, only {keys}.")
            return tree[self.output]  # type: ignore[index]

        return pick(outputs, "outputs"), pick(targets, "targets"), pick(weight, "weights")

    def _arrays(self, outputs: Outputs, targets: Targets, weight: Weight) -> tuple[Array, Array, Weight]:
        """One array of outputs, one of targets, and the weight with the targets' padding at zero."""
        outputs, targets, weight = self._pick(outputs, targets, weight)
        if isinstance(outputs, Padded):
            outputs = outputs.data
        if isinstance(targets, Padded):
            mask = targets.mask
            shape = max(mask.shape, np.shape(weight), key=len)
            weight = jnp.where(self._spread(mask, shape) != 0, self._spread(weight, shape), 0)
            targets = targets.data
        if isinstance(outputs, Mapping | tuple) or isinstance(targets, Mapping | tuple):
            raise UsageError(
                f"{type(self).__name__} compares one array with another, but there are several outputs "
                f'or targets.\n    write:  {type(self).__name__}(output="name")  or  output=0'
            )
        return jnp.asarray(outputs), jnp.asarray(targets), weight

    def _spread(self, weight: Weight, shape: tuple[int, ...]) -> jax.Array:
        """A weight for every entry of an array of `shape`."""
        if weight is None:
            return jnp.ones(shape, sums.dtype())
        weight = align(jnp.asarray(weight, sums.dtype()), shape, f"the values of {type(self).__name__}")
        return jnp.broadcast_to(weight, shape)


@dataclass(frozen=True)
class Average(Metric):
    """A metric whose state is the weighted sum of some values, and the sum of the weights."""

    def init(self) -> State:
        return sums.zeros((2,))

    def merge(self, a: State, b: State) -> State:
        return sums.merge(a, b)

    def result(self, state: State) -> Figure:
        return sums.mean(state)

    def _add(self, state: State, values: jax.Array, weight: Weight) -> jax.Array:
        return accumulate(state, weighted_sum, values, self._spread(weight, values.shape))


@dataclass(frozen=True)
class Mean(Average):
    """The weighted mean of all entries of `fn(outputs, targets)`, which is unreduced, as optax's losses are.

    Examples:
        >>> metric = jf.metrics.Mean(optax.squared_error)
        >>> float(metric.result(metric.update(metric.init(), jnp.array([1.0, 3.0]), jnp.zeros(2))))
        5.0
    """

    fn: Callable[[Outputs, Targets], Array]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise UsageError(f"Mean takes a function of (outputs, targets), not {shown(self.fn)}.")

    def update(self, state: State, outputs: Outputs, targets: Targets, weight: Weight = None) -> State:
        outputs, targets, weight = self._pick(outputs, targets, weight)
        part = weighted(self.fn(outputs, targets), weight, "The result of Mean's function")
        values, weight = jnp.asarray(part.values), part.weight
        if values.ndim == 0:
            raise DataError(
                "Mean's function returned a scalar, and a mean of batch means is wrong when batches "
                "differ in size. Return a value for each example: remove the final mean() or sum()."
            )
        shapes = {np.shape(leaf) for leaf in jax.tree.leaves((outputs, targets))}
        rows = len(values)
        if rows > 1 and values.shape == (rows, rows) and shapes == {(rows,), (rows, 1)}:
            raise DataError(
                f"Mean's function broadcast shapes {(rows, 1)} and {(rows,)} to {values.shape}, comparing "
                "every output with every target. Give them one shape, as with outputs[:, 0]."
            )
        return self._add(state, values, weight)


def ranks_of(metrics: Metrics) -> Ranks:
    """The names of the figures, as far as they are known without calling a `result` of the user's."""
    ranks = {}
    for name, metric in metrics.items():
        ranks[name] = metric._rank() if isinstance(metric, Metric) else 0
        if not str(getattr(metric.result, "__module__", "")).startswith("jaxflow."):
            ranks[f"{name}_"] = PREFIX
    return ranks


def accumulate(total: Sum, summarise: Callable[..., jax.Array], *columns: jax.Array) -> jax.Array:
    """`total` plus `summarise` of the flattened columns, in pieces that float32 counts exactly."""
    flat = [column.reshape(-1) for column in columns]
    for start in range(0, len(flat[0]), sums.EXACT_ENTRIES):
        total = sums.add(total, summarise(*(column[start : start + sums.EXACT_ENTRIES] for column in flat)))
    return total


def weighted_sum(values: jax.Array, weight: jax.Array) -> jax.Array:
    """The sum of `weight * values`, beside the sum of `weight`."""
    return jnp.stack([jnp.where(weight != 0, weight * values.astype(sums.dtype()), 0).sum(), weight.sum()])
