"""Refusing processes that would train one model from different weights, seeds or data."""

import json
import warnings
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.errors import ArgumentError
from jaxflow.core.processes import Processes
from jaxflow.data.dataset import Dataset
from jaxflow.data.saved import samples
from jaxflow.data.saved.changes import Comparison
from jaxflow.data.saved.identity import pipeline_identity
from jaxflow.train.aliases import Json, PyTree
from jaxflow.train.checkpoint.leaves import named_leaves, signature_difference, signature_of

_MOST_VALUES = 2**16  # of a shard


def check_same_start(processes: Processes, settings: Mapping[str, Json], tree: PyTree, name: str) -> None:
    """Raise in every process unless all have the leader's `settings`, and its values in the placed `tree`."""
    if not processes.shared:
        return
    mine = {"settings": settings, "shapes": signature_of(tree, name), "shards": dict(_shards(tree, name))}
    leaders = processes.first(mine)
    _refuse_any(processes, next(_differences(leaders, mine), None))


def check_same_data(processes: Processes, data: Dataset, name: str, identity: Json = None) -> None:
    """Raise in every process unless all have the leader's `data`. Without its `identity`, one record is read."""
    if not processes.shared:
        return
    mine = json.loads(json.dumps(identity or pipeline_identity(data, computed_rows=1)))
    leaders, comparison = processes.first(mine), Comparison(data)
    change = comparison.of("data", {"program": leaders}, {"program": mine})
    _refuse_any(
        processes,
        change
        and f"{name} differs: from the one to the other, {change}. Each process reads only its own rows of every "
        "batch, so rows that the others lack would never be used.\n"
        "    give every process the whole dataset, with no shard() and no seed from jax.process_index()",
    )
    if comparison.doubts:
        warnings.warn(
            f"Whether {name} is the same in every process cannot be told. {comparison.doubts['data']} Each "
            "process uses only its own rows of every batch, so all must be given the whole dataset.",
            stacklevel=2,
        )


def _refuse_any(processes: Processes, difference: str | None) -> None:
    between = f"Processes {processes.indices[0]} and {jax.process_index()} disagree"
    if message := processes.first(difference and f"{between}: {difference}"):
        processes.refuse(ArgumentError(message))


def _differences(leaders: Json, mine: Json) -> Iterator[str]:
    for name, value in mine["settings"].items():
        if (other := leaders["settings"].get(name)) != value:
            yield (
                f"{name} is {other} in one and {value} in the other. They take each step together, and each "
                f"reads its own rows of it.\n    give every process the same {name}"
            )
    if found := signature_difference(leaders["shapes"], mine["shapes"]):
        yield f"from the one to the other, {found}\n    build the same model in every process"
    for name, (projection, norm) in mine["shards"].items():
        other, others_norm = leaders["shards"].get(name, (projection, norm))
        if max(abs(other - projection), abs(others_norm - norm)) > samples.ROUNDING * norm:
            yield (
                f"{name.partition(' at ')[0]} has other values in each, though they must hold copies of one array.\n"
                "    make the model with the same seed in every process, not with jax.process_index()"
            )


def _shards(tree: PyTree, prefix: str) -> Iterator[tuple[str, tuple[float, float]]]:
    """A projection and the norm of each part that this process holds. Replicas may differ by rounding."""
    for name, leaf in named_leaves(tree, prefix).items():
        for index, shard in {str(shard.index): shard for shard in leaf.addressable_shards}.items():
            values = jax.device_get(shard.data).reshape(-1)
            values = values[:: values.size // _MOST_VALUES + 1]
            if jnp.issubdtype(values.dtype, jnp.inexact):
                wide = values.astype(complex if values.dtype.kind == "c" else float).view(float)
                wide = np.clip(np.nan_to_num(wide), -1e100, 1e100)
            else:
                wide = np.frombuffer(values.tobytes(), np.uint8).astype(float)
            yield (
                f"{name} at {index}",
                (float(wide @ samples.weights(wide.size)), float(np.sqrt(wide @ wide))),
            )
