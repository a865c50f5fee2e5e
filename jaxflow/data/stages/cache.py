"""`cache`: a whole pass, kept in memory or in a file."""

import dataclasses
import itertools
from functools import cached_property

import jax
import numpy as np

from jaxflow.core.aliases import Block, ElementSpec
from jaxflow.core.blocks import block_size, dense, has_uneven_lists, join, rows_by_shape, take_rows, to_numpy
from jaxflow.core.columns import ArrayColumn
from jaxflow.core.device import is_traced, to_device
from jaxflow.core.errors import ArgumentError, shown
from jaxflow.core.files import PathLike
from jaxflow.core.keys import run_key
from jaxflow.core.pytree import pytree, static
from jaxflow.core.spec import RaggedSpec, is_numeric, merge_specs, spec_of
from jaxflow.data.functions.deferred import Reordering
from jaxflow.data.options import Settings
from jaxflow.data.protocol.keys import Randomness
from jaxflow.data.protocol.stage import Stage, name_only
from jaxflow.data.readers.python import blocks
from jaxflow.data.readers.stacked import require_an_end, to_arrays
from jaxflow.data.saved.cache_file import cached_columns
from jaxflow.data.sources.arrays import Slices
from jaxflow.data.sources.columns import Columns
from jaxflow.data.stages.concatenate import Concatenate
from jaxflow.data.stages.empty import Empty, or_empty

# Device data whose shape changes more often than this stays on the host when cached.
_MOST_SHAPES = 4


@pytree
class Cached(Reordering):
    """Stored elements. Later stages draw as they would have drawn without the cache."""

    upstream_depth: int = static()
    upstream_salt: tuple[int, ...] = static()

    name = "cache"
    describe = name_only

    @cached_property
    def randomness(self) -> Randomness:
        return dataclasses.replace(super().randomness, depth=self.upstream_depth, salt=self.upstream_salt)


def cached(
    stage: Stage,
    settings: Settings,
    filename: PathLike | None,
    freeze_randomness: bool,
    version: str | int | None = None,
) -> Stage:
    if version is not None and not (filename and isinstance(version, str | int)):
        raise ArgumentError(
            f"cache() was given version={shown(version)}. A version is a string or an integer, and labels a file.\n"
            '    write:  cache("features.cache", version="2")'
        )
    require_an_end(stage, "cache")
    if stage.randomness.random and not freeze_randomness:
        raise ArgumentError(
            "cache() comes after a random stage, so every epoch would repeat the first one's draws.\n"
            "    cache first, then shuffle or augment; or pass freeze_randomness=True"
        )
    key = run_key(0, 0)
    stored: Stage
    if filename:
        stored = Columns(cached_columns(stage, filename, lambda: blocks(stage, settings, key), version))
    elif not stage.traits.host_reason and (
        is_traced(stage) or (stage.shapes.single and stage.extent.length >= 0)
    ):
        stored = Slices(to_arrays(stage, settings, key))
    else:
        with jax.core.eval_context():
            pieces = list(blocks(stage, settings, key))
        stored = _in_memory(join(pieces), stage, settings) if pieces else Empty(stage)
    return Cached(or_empty(stored), stage.randomness.depth, stage.randomness.salt)


def _in_memory(block: Block, stage: Stage, settings: Settings) -> Stage:
    """On the device if the elements are numbers in a few runs of one shape, else on the host."""
    columns = jax.tree.leaves(block)
    groups = rows_by_shape(columns, block_size(block))
    # An array of arrays does not show its rank and dtype, so its field keeps the spec that it had.
    uneven = {leaf for leaf, column in enumerate(columns) if has_uneven_lists(column)}

    def spec_at(row: int) -> ElementSpec:
        return jax.tree.structure(block).unflatten(
            jax.tree.leaves(stage.spec)[leaf] if leaf in uneven else spec_of(to_numpy(column[row]))
            for leaf, column in enumerate(columns)
        )

    examples = [spec_at(rows[0]) for rows in groups]
    spec = merge_specs(
        examples if settings.eager else [*examples, *_ragged_only(stage.spec, examples[0])], "cache()"
    )
    edges = sorted(int(rows[at]) for rows in groups for at in np.flatnonzero(np.diff(rows, prepend=-2) > 1))
    if (
        uneven
        or len(edges) > _MOST_SHAPES
        or any(isinstance(s, RaggedSpec) or not is_numeric(s.dtype) for s in jax.tree.leaves(spec))
    ):
        return Columns(jax.tree.map(ArrayColumn, jax.tree.map(np.asarray, block), spec))
    runs = [take_rows(block, slice(*span)) for span in itertools.pairwise([*edges, None])]
    parts = [
        Slices(to_device(jax.tree.map(lambda column: dense(column, "cache()"), run), "cache()"))
        for run in runs
    ]
    return parts[0] if len(parts) == 1 else Concatenate(tuple(parts))


def _ragged_only(declared: ElementSpec, seen: ElementSpec) -> list[ElementSpec]:
    """`seen`, but with the leaves that were declared as sequences still so."""
    return [jax.tree.map(lambda old, new: old if isinstance(old, RaggedSpec) else new, declared, seen)]
