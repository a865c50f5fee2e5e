"""What makes a pipeline the same pipeline, for iterator states, checkpoints, caches and leaks.

It goes by what is cheap and sure (parameters, digests of programs, stamps of files) and by a few real
elements. No function is ever run on anything but the user's own data.
"""

import functools
import importlib.metadata
import itertools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxflow.core.columns import ArrayColumn, array_fingerprint
from jaxflow.core.errors import ArgumentError, DataError
from jaxflow.core.fingerprint import ValueDigest, digest, equations, host_array, jaxpr_digest
from jaxflow.core.lazy import LazyColumn
from jaxflow.core.source import CheckedSource
from jaxflow.core.spec import Spec
from jaxflow.core.user_code import is_own_class
from jaxflow.data.functions.calling import label_of
from jaxflow.data.protocol.stage import Stage, usual_spec, walk
from jaxflow.data.saved import samples, schedules

Identity = dict[str, Any]  # JSON

# How many elements a checkpoint samples: of stored data, of a Python function, and of a traced one.
_STORED_ROWS, _COMPUTED_ROWS, _TRACED_ROWS = 4096, 16, 4
_CHECKED_ROWS = 4  # of a cache or a saved dataset
_MOST_CONSTANTS = 256


def signature(stage: Stage) -> Identity:
    """The stages with their parameters, lengths and specs: what an iterator's state must agree on."""
    if "_signature" not in vars(stage):
        lines = []
        for each in walk(stage):
            line, needs = each.describe(), each.dependencies
            if needs.kept is not None and not _sources_on_host(each):
                line += f" keeping {needs.kept}"
            if needs.role in ("select", "sample"):
                line += f" {array_fingerprint(host_array(needs.choice))[:8]}"
            lines.append(line + (f" of {_spec_text(each)}" if not each.inputs else ""))
        vars(stage)["_signature"] = lines, _spec_text(stage)
    lines, spec = vars(stage)["_signature"]
    mixtures = schedules.recorded(stage) if any(line.startswith("mix(") for line in lines) else None
    return {"stages": list(lines), "spec": spec} | ({"schedules": mixtures} if mixtures else {})


def difference(saved: Identity, current: Identity) -> str | None:
    """A sentence on what differs between two signatures, or None if nothing does."""
    for old, new in itertools.zip_longest(saved["stages"], current["stages"]):
        if old != new:
            return f"it had {old or 'no further stage'} where there is now {new or 'no further stage'}"
    if saved["spec"] not in (current["spec"], "nothing"):
        return f"its elements were {saved['spec']} and are now {current['spec']}"
    return None


def _sources_on_host(stage: Stage) -> bool:
    return any(
        each.traits.host_reason
        for each in walk(stage)
        if not each.inputs or each.dependencies.role == "host_map"
    )


def _spec_text(stage: Stage) -> str:
    try:
        leaves = jax.tree.leaves_with_path(usual_spec(stage))
    except DataError:
        return "nothing"
    # A guessed spec depends on which element came first.
    shapes = [Spec([None] * len(s.shape), s.dtype) if stage.shapes.guessed else s for _, s in leaves]
    keys = ["".join(f"[{getattr(k, k.__match_args__[0])!r}]" for k in path) for path, _ in leaves]
    return ", ".join(
        f"{key} {spec.dtype.name}{list(spec.shape)}".strip() for key, spec in zip(keys, shapes, strict=True)
    )


def pipeline_identity(dataset: Any, computed_rows: int = _COMPUTED_ROWS) -> Identity:
    """The `signature`, and a part for each stage that says what it gives, computing at most `computed_rows`."""
    stages = list(walk(dataset._stage))
    inspected = {id(each) for stage in stages if stage.traits.inspects for each in walk(stage)}
    parts = []
    for stage in stages:
        needs = stage.dependencies
        elementwise = needs.role in ("map", "host_map") and id(stage) not in inspected
        # A random stage's key depends on how many come before it, maps included.
        draws = stage.randomness.depth > max((each.randomness.depth for each in stage.inputs), default=0)
        order = None if elementwise else [stage.extent.length, stage.randomness.depth if draws else 0]
        part: Identity = {"name": stage.describe(), "order": order}
        count = 0
        if needs.function is not None:
            part["name"], count = label_of(stage.name, needs.function), computed_rows
            if traced := needs.trace():
                part, count = part | traced_identity(traced[0].jaxpr, traced[1]), min(_TRACED_ROWS, count)
            elif needs.role == "generate":
                part["code"] = ValueDigest()(needs.function)
        elif needs.arrays or needs.columns or needs.records is not None:
            is_costly = stage.traits.computed or any(
                isinstance(each, LazyColumn) and len(each) > _STORED_ROWS for _, each in needs.columns
            )
            count = computed_rows if is_costly else _STORED_ROWS
        parts.append(part | ({"count": count, "sample": samples.take(stage, count)} if count else {}))
    return signature(dataset._stage) | {"environment": environment(), "parts": parts}


def program_identity(function: Callable[..., Any], *example_arguments: Any) -> Identity:
    """The identity of a traceable function of pytrees of arrays. The function is traced, and never run."""
    closed = jax.make_jaxpr(lambda *arguments: function(*arguments))(*example_arguments)
    part = {"name": "its function", **traced_identity(closed.jaxpr, closed.consts)}
    return {"environment": environment(), "parts": [part]}


def traced_identity(jaxpr: Any, constants: list[Any]) -> Identity:
    """A digest of a program, and the floats written in it, by which a message can say what changed."""
    literals = (x.val for each in equations(jaxpr) for x in each.invars if isinstance(x, Literal))
    scalars = [host_array(each) for each in (*literals, *constants) if not np.shape(each)]
    floats = {float(f"{each:.6g}") for each in scalars if each.dtype.kind == "f" and np.isfinite(each)}
    exact = digest(jaxpr_digest(jaxpr), [array_fingerprint(host_array(each)) for each in constants])
    return {"exact": exact, "constants": sorted(floats)[:_MOST_CONSTANTS]}


def environment() -> dict[str, str]:
    """Everything but the user's code that can change how that code is traced."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return {"jax": jax.__version__, "backend": jax.default_backend(), "python": python, **_libraries()}


@functools.cache
def _libraries() -> dict[str, str]:
    found = (
        each for name in ("optax", "flax", "equinox") for each in importlib.metadata.distributions(name=name)
    )
    # A checkout changes while its version number stays, so jaxflow counts by its source.
    source = [path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py"))]
    return {each.name: each.version for each in found} | {"jaxflow": digest(source)[:8]}


def contents_digest(
    stage: Stage, cache: Path, version: str | int | None = None, stamps: dict[str, str] | None = None
) -> str:
    """A digest of everything that a pipeline's elements depend on, files included.

    A `version` stands in for the user's code. With `stamps`, the files that strings name go there instead.
    """
    value, unseen = ValueDigest(cache, stamps), []
    parts: list[object] = []
    for each in walk(stage):
        needs = each.dependencies
        parts.append(each.describe())
        if version is not None and (needs.function is not None or is_own_class(type(needs.records))):
            parts.append(version)
            if needs.records is not None and not is_own_class(type(needs.records)):
                parts.append(value(needs.records))
        elif traced := needs.trace():
            program, constants = traced
            makes_dataset = isinstance(program.output, Stage)
            inner = [s.describe() for s in walk(program.output)] if makes_dataset else repr(program.output)
            parts.append(digest(jaxpr_digest(program.jaxpr), value(tuple(constants)), program.sources, inner))
            if makes_dataset:
                parts.append(value(needs.function))
            elif any("callback" in equation.primitive.name for equation in equations(program.jaxpr)):
                unseen.append(needs.function)
        elif needs.columns:
            for path, column in needs.columns:
                if version is not None and isinstance(column, CheckedSource):
                    parts.append(column.fingerprint(may_read=False))
                else:
                    parts.append(
                        str(path) + value(column.array if isinstance(column, ArrayColumn) else column)
                    )
        elif needs.arrays:
            parts += [_spec_text(each), value(tuple(needs.arrays))]
        else:
            given = [x for x in (needs.records, needs.choice, needs.function) if x is not None]
            parts += map(value, given or [None])
        parts += [repr(each) for each in (needs.declared, needs.schedule) if each is not None]
    # These come last, and only if there are any, so that other caches keep the digests that they were written with.
    return digest(*parts, *map(value, unseen), *(value.reached() if version is None else [version]))


def rows_agree(stage: Stage, stored: Stage, method: str, place: object) -> bool:
    """Whether a few rows that `cache` or `save` stored are what the pipeline gives now. No digest can see this."""
    if any(each.dependencies.role == "generate" for each in walk(stage)):
        return True
    count = min(_CHECKED_ROWS, (stored.extent.length + 1) // 2)
    now = samples.take(stage, count)
    if samples.agree(samples.take(stored, count, now["spread"]), now):
        return True
    if not samples.varies(stage, count, now):
        return False
    warnings.warn(
        f"The pipeline {method}d in {place} is not deterministic: it gave other elements when it was read again. "
        f"What was {method}d is kept. To have it rebuilt when you choose, pass version= to {method}().",
        stacklevel=5,
    )
    return True


def check_no_leak(train: Any, validation: Any) -> None:
    """Refuse training and validation data that were both cut from a reshuffled copy of one source."""
    cuts = [_reshuffled_cuts(dataset._stage) for dataset in (train, validation)]
    for a, b in itertools.product(*cuts):
        if a is b or (
            a.describe() == b.describe() and contents_digest(a, Path()) == contents_digest(b, Path())
        ):
            raise ArgumentError(
                "The training and validation data are both cut (by take, skip, shard, a slice or indices) from the "
                "same data after shuffle(), block_shuffle() or sample(), which draw afresh every epoch, so "
                "validation rows would be trained on.\n"
                "    write:  train, validation = data.split([0.8, 0.2]), and then shuffle train\n"
                "    or, if the two only share row numbers or are meant to overlap:  fit(..., allow_overlap=True)"
            )


def _reshuffled_cuts(stage: Stage) -> list[Stage]:
    """The origin of the rows of each reshuffle that is later cut."""
    origins = []
    for cut in (each for each in walk(stage) if each.dependencies.role in ("slice", "limit", "select")):
        for origin in (each for each in walk(cut) if each.dependencies.role in ("reshuffle", "sample")):
            while len(origin.inputs) == 1 and (
                origin.randomness.random or origin.dependencies.role not in ("slice", "select", "filter")
            ):
                origin = origin.inputs[0]
            origins.append(origin)
    return origins
