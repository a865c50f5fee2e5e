"""`to_arrays` and `cache`: a whole pass, kept."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.blocks import block_size, dense, elements_of, join, rows_by_shape, take_rows, to_numpy
from jaxflow.core.columns import ArrayColumn
from jaxflow.core.device import inside_jit, is_traced, to_device
from jaxflow.core.errors import ArgumentError, DataError, UsageError
from jaxflow.core.files import PathLike
from jaxflow.core.keys import Key, run_key
from jaxflow.core.ragged import Ragged
from jaxflow.core.spec import RaggedSpec, field_name, is_numeric, merge_specs, spec_of
from jaxflow.data.options import Settings
from jaxflow.data.protocol.stage import UNKNOWN, Stage
from jaxflow.data.readers import jit as compiled
from jaxflow.data.readers.python import blocks
from jaxflow.data.saved.cache_file import cached_columns
from jaxflow.data.sources.arrays import Slices
from jaxflow.data.sources.columns import Columns
from jaxflow.data.stages.cached import Cached
from jaxflow.data.stages.concatenate import Concatenate
from jaxflow.data.stages.empty import Empty, or_empty

# Device data whose shape changes more often than this stays on the host when cached.
_MOST_SHAPES = 4


def _require_an_end(stage: Stage, reader: str) -> None:
    if stage.endless:
        raise UsageError(
            f"{reader}() needs a dataset that ends.\n    put it before repeat(), or add .take(count)"
        )


def to_arrays(stage: Stage, settings: Settings, key: Key) -> Any:
    _require_an_end(stage, "to_arrays")
    if isinstance(stage, Slices):
        return stage.arrays
    traced = inside_jit() or (not stage.host_reason and is_traced((stage, key)))
    if traced:
        compiled.require_device(stage)
        compiled.require_one_shape(stage, "to_arrays")
        if stage.length == UNKNOWN:
            raise UsageError("Inside jit, to_arrays() needs a dataset of known length. Use reduce().")
    if not stage.host_reason and stage.forms.single and stage.length >= 0:
        if stage.counted and 0 < stage.length * stage.footprint <= 16 * settings.chunk_bytes:
            return compiled.elements_at(
                stage, key, jnp.arange(stage.length, dtype=np.int32), stage.forms.known[0]
            )
        if traced:
            return compiled.fold(stage, settings, key, lambda carry, element: (carry, element), None)[1]
    pieces = list(blocks(stage, settings, key))
    if not pieces:
        pieces = [jax.tree.map(lambda s: np.zeros([0, *(n or 0 for n in s.shape)], s.dtype), stage.spec)]
    columns, structure = jax.tree.flatten_with_path(join(pieces))
    ragged = (
        [isinstance(spec, RaggedSpec) for spec in jax.tree.leaves(stage.spec)]
        if not settings.eager
        else [False] * len(columns)
    )

    def stacked(path: Any, column: np.ndarray, is_ragged: bool) -> Any:
        if is_ragged or (
            settings.eager and len(rows_by_shape([column], len(column))) > 1 and stage.forms.single
        ):
            return Ragged.from_list(column)
        if len(rows_by_shape([column], len(column))) > 1:
            raise DataError(
                f"to_arrays() cannot stack {field_name(path)}, whose shape varies. Call it before batch(), "
                "or batch with drop_remainder=True or pad_remainder=True."
            )
        return dense(column, "to_arrays()")

    arrays = structure.unflatten(
        [stacked(path, column, flag) for (path, column), flag in zip(columns, ragged, strict=True)]
    )
    on_device = all(
        isinstance(leaf, np.ndarray) and is_numeric(leaf.dtype) for leaf in jax.tree.leaves(arrays)
    )
    from_host = any(not each.inputs and each.host_reason for each in stage.walk())
    return to_device(arrays, "to_arrays()") if on_device and not from_host else arrays


def cached(
    stage: Stage,
    settings: Settings,
    filename: PathLike | None,
    freeze_randomness: bool,
    version: str | int | None = None,
) -> Stage:
    if version is not None and not (filename and isinstance(version, str | int)):
        raise ArgumentError(
            f"cache() was given version={version!r}. A version is a string or an integer, and labels a file.\n"
            '    write:  cache("features.cache", version="2")'
        )
    _require_an_end(stage, "cache")
    if stage.random and not freeze_randomness:
        raise ArgumentError(
            "cache() comes after a random stage, so every epoch would repeat the first one's draws.\n"
            "    cache first, then shuffle or augment; or pass freeze_randomness=True"
        )
    key = run_key(0, 0)
    stored: Stage
    if filename:
        stored = Columns(cached_columns(stage, filename, lambda: blocks(stage, settings, key), version))
    elif not stage.host_reason and (is_traced(stage) or (stage.forms.single and stage.length >= 0)):
        stored = Slices(to_arrays(stage, settings, key))
    else:
        with jax.core.eval_context():
            pieces = list(blocks(stage, settings, key))
        stored = _in_memory(join(pieces), stage, settings) if pieces else Empty(stage)
    return Cached(or_empty(stored), stage.depth, stage.salt)


def _in_memory(block: Any, stage: Stage, settings: Settings) -> Stage:
    """On the device if the elements are numbers in a few runs of one shape, else on the host."""
    columns = jax.tree.leaves(block)
    groups = rows_by_shape(columns, block_size(block))
    examples = [
        jax.tree.map(lambda leaf: spec_of(to_numpy(leaf)), elements_of(take_rows(block, rows[:1]))[0])
        for rows in groups
    ]
    spec = merge_specs(
        examples if settings.eager else [*examples, *_ragged_only(stage.spec, examples[0])], "cache()"
    )
    edges = sorted(int(rows[at]) for rows in groups for at in np.flatnonzero(np.diff(rows, prepend=-2) > 1))
    if len(edges) > _MOST_SHAPES or any(
        isinstance(s, RaggedSpec) or not is_numeric(s.dtype) for s in jax.tree.leaves(spec)
    ):
        return Columns(jax.tree.map(ArrayColumn, block, spec))
    runs = [take_rows(block, slice(*span)) for span in itertools.pairwise([*edges, None])]
    parts = [
        Slices(to_device(jax.tree.map(lambda column: dense(column, "cache()"), run), "cache()"))
        for run in runs
    ]
    return parts[0] if len(parts) == 1 else Concatenate(tuple(parts))


def _ragged_only(declared: Any, seen: Any) -> list[Any]:
    """`seen`, but with the leaves that were declared as sequences still so."""
    return [jax.tree.map(lambda old, new: old if isinstance(old, RaggedSpec) else new, declared, seen)]
