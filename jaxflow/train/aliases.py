"""Names for what training passes around. No type checker can see into a pytree, so these are for the reader."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from jax.tree_util import KeyPath as KeyPath

from jaxflow.core.aliases import Array as Array
from jaxflow.core.aliases import Json as Json
from jaxflow.core.aliases import TreeDef as TreeDef

PyTree: TypeAlias = Any
Shapes: TypeAlias = Any  # a pytree of `jax.ShapeDtypeStruct`
Data: TypeAlias = Any  # what a user gives to be read: a `Dataset`, or a pytree of arrays
Batch: TypeAlias = Any  # a pytree of arrays with a row for each example, perhaps `Masked`
Outputs: TypeAlias = Any  # what a model makes of a batch
Targets: TypeAlias = Any  # what its outputs are compared with
Weight: TypeAlias = Any  # None, or arrays that align on the leading axes of what they weigh
Params: TypeAlias = Any  # the pytree that an optimiser trains
Module: TypeAlias = Any  # one of Flax or Equinox
State: TypeAlias = Any  # the pytree that a run, a model or a metric carries from batch to batch
Applied: TypeAlias = tuple[Outputs, State]  # what a model's function returns
StepInputs: TypeAlias = Any  # what every step of an epoch is given besides the state and its batch
Sum: TypeAlias = Any  # a running sum of `scoring.sums`
Metrics: TypeAlias = Mapping[str, Any]  # by name, anything with `init`, `update` and `result`
Figure: TypeAlias = Any  # a logged float or array; in a sweep, a list with one for each run
Logs: TypeAlias = dict[str, Figure]
Ranks: TypeAlias = dict[str, int]  # the names in some logs, each with its number of axes

# In `Ranks`, this marks the start of names that only running tells, as a metric's result may be a dict.
PREFIX = -1
