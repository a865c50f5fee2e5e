"""Checking arguments and choosing stages, for the `Dataset` methods where that takes more than a line."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.device import is_traced, narrow
from jaxflow.core.errors import ArgumentError, DataError, TraceError, UsageError
from jaxflow.core.spec import merge_specs
from jaxflow.core.tracing import is_opaque
from jaxflow.data.functions.traced import Finish, Traces, UserFunction, label_of
from jaxflow.data.options import AUTOTUNE, Settings
from jaxflow.data.protocol.keys import Draw
from jaxflow.data.protocol.stage import Stage, check_length
from jaxflow.data.sources.arrays import Range, Slices
from jaxflow.data.stages.concatenate import Concatenate, Sample
from jaxflow.data.stages.empty import or_empty
from jaxflow.data.stages.flat_map import FlatMap
from jaxflow.data.stages.host_flat_map import HostFlatMap, NeedsHost
from jaxflow.data.stages.lengths import resolved, resolved_if_cheap
from jaxflow.data.stages.padded_batch import Bucket, Padding
from jaxflow.data.stages.repeat import Repeat
from jaxflow.data.stages.shuffle import BufferShuffle, Shuffle
from jaxflow.data.stages.slice import END, Limit, Slice
from jaxflow.data.stages.unbatch import Unbatch
from jaxflow.data.stages.window import Hold, Window
from jaxflow.data.stages.zip import Zip


def in_each_pass(stage: Stage, add: Callable[[Stage], Stage]) -> Stage:
    """`add(stage)`, moved inside any `repeat`, which so stays last and lets `shuffle` find the passes."""
    return (
        Repeat(in_each_pass(stage.parent, add), stage.count)
        if isinstance(stage, Repeat)
        else or_empty(add(stage))
    )


def workers(count: Any) -> int:
    if count is None:
        return 1
    return (
        AUTOTUNE
        if integer(count, "num_parallel_calls") == AUTOTUNE
        else integer(count, "num_parallel_calls", 1)
    )


def range_of(*bounds: Any) -> Stage:
    if is_traced(bounds):
        raise UsageError("range() needs Python ints.\n    for a traced n, write:  range(most).take(n)")
    numbers = [integer(bound, "An argument of range()") for bound in bounds]
    if numbers[2:] == [0]:
        raise ArgumentError("The step of range() must not be 0.")
    values = range(*numbers)
    dtype = narrow(np.array([values[0], values[-1]] if values else [0]), f"{values}").dtype
    check_length((values[-1] - values[0]) // values.step + 1 if values else 0, f"{values}")
    return Range(values, dtype)


def zipped(parts: Sequence[Stage], structure: Any) -> Stage:
    seen: dict[Any, tuple[int, int]] = {}
    for index, part in enumerate(parts):
        for token, signature in part.draws():
            other, identity = seen.setdefault(signature, (index, token.identity))
            if signature is not None and other != index and identity != token.identity:
                raise ArgumentError(
                    f"zip(): inputs {other} and {index} each have a random stage of their own with no seed, and "
                    "the two would draw alike.\n    for independent draws give them different seeds, as in "
                    "seed=1 and seed=2\n    to keep them aligned give them the same seed, or zip first"
                )
    return Zip(tuple(parts), structure)


def concatenated(first: Stage, second: Stage, settings: Settings) -> Stage:
    if not settings.eager:
        merge_specs([part.layout(part.forms.known[0]) for part in (first, second)], "concatenate()")
    return Concatenate((*first.parts, second) if isinstance(first, Concatenate) else (first, second))


def sampled(parts: Sequence[Stage], weights: Any, seed: Any, stop_on_empty: bool | None) -> Stage:
    place = "sample_from_datasets()"
    if is_traced(weights):
        raise UsageError(f"{place} needs weights that are known now, not traced ones.")
    shares = np.ones(len(parts)) if weights is None else np.asarray(weights, np.float64)
    if shares.shape != (len(parts),) or not (
        np.isfinite(shares).all() and (shares >= 0).all() and shares.any()
    ):
        raise ArgumentError(
            f"{place} needs one weight for each of its {len(parts)} datasets, none negative and not all 0."
        )
    merge_specs([part.layout(part.forms.known[0]) for part in parts], place)
    parts, shares = [part for part, share in zip(parts, shares, strict=True) if share], shares[shares > 0]
    if stop_on_empty is None and not all(part.may_not_end for part in parts):
        raise ArgumentError(
            f"{place} has an input that ends, after which the mixture would drift from its weights.\n"
            "    pass stop_on_empty_dataset=True to end there, False to go on with the rest, or repeat() each input"
        )
    edges = [round(edge / math.fsum(shares) * 2**32) for edge in itertools.accumulate(shares[:-1].tolist())]
    if min(np.diff([0, *edges, 2**32])) < 1:
        raise ArgumentError(
            f"{place} has a weight too small to be drawn (under 2**-32 of the total). Make it 0."
        )
    return Sample(tuple(parts), Draw.of(seed), tuple(edges), bool(stop_on_empty))


def shuffled(stage: Stage, settings: Settings, buffer_size: Any, seed: Any, reshuffle: bool) -> Stage:
    size = None if buffer_size is None else integer(buffer_size, "shuffle()'s buffer_size")
    if size is not None and size < 1 and size not in (-1, -2):  # Those two are cardinalities, meaning "all".
        raise ArgumentError(f"shuffle()'s buffer_size must be at least 1, not {size}.")
    draw = Draw.of(seed)

    def add(parent: Stage) -> Stage:
        if not parent.indexable and (whole := resolved(parent, settings)).indexable:
            parent = whole
        if parent.indexable:
            return Shuffle(parent, draw, reshuffle)
        if size is None or size < 1:
            raise ArgumentError(
                f"shuffle() comes after {parent.describe()}, which can only be read in order, so it needs a buffer."
                "\n    write:  shuffle(10_000), or shuffle earlier in the pipeline"
            )
        return BufferShuffle(parent, draw, reshuffle, size)

    return stage if size == 1 else in_each_pass(stage, add)


def taken(stage: Stage, count: Any) -> Stage:
    if is_traced(count):
        if count.shape or count.dtype.kind not in "iu":
            raise UsageError(f"take() needs one integer, not {count.dtype}{list(count.shape)}.")
        return Limit(stage, count)
    count = integer(count, "take()'s count", -1)
    return stage if count == -1 else Slice(stage, range(min(count, END - 1)))


def sliced(stage: Stage, settings: Settings, part: slice) -> Stage:
    start, stop, step = (
        x if x is None else integer(x, "A slice's bound") for x in (part.start, part.stop, part.step)
    )
    if step == 0:
        raise ArgumentError("A slice's step must not be 0.")
    if min(start or 0, stop or 0, step or 1) >= 0:
        return Slice(stage, range(start or 0, END if stop is None else min(stop, END - 1), step or 1))
    stage = resolved(stage, settings)
    if stage.length < 0 or ((step or 1) < 0 and not stage.indexable):
        raise UsageError(
            "A slice that counts from the end needs a dataset with random access.\n    add .cache()"
        )
    positions = range(stage.length)[start:stop:step]
    return Slice(stage, positions if positions else range(0))


def windows(stage: Stage, size: int, shift: int, stride: int, remainder: str) -> Stage:
    overlapping = (size - 1) * stride >= shift
    return Window(Hold(stage) if overlapping and stage.computed else stage, size, shift, stride, remainder)


def unbatched(stage: Stage, settings: Settings) -> Stage:
    if type(stage) is Window and stage.is_batch and stage.remainder != "drop":
        return stage.parent
    rows = Unbatch(stage, None)
    if not rows.inners[0].length or not isinstance(stage, Slices):
        return resolved_if_cheap(rows, settings)
    return Slices(jax.tree.map(lambda array: array.reshape(rows.length, *array.shape[2:]), stage.arrays))


def flat_mapped(stage: Stage, settings: Settings, function: Callable[..., Any], finish: Finish) -> Stage:
    failure = None
    leaves = [] if settings.eager else jax.tree.leaves(stage.spec if stage.host_reason else [])
    if not settings.eager and not any(map(is_opaque, leaves)):
        try:
            traced = UserFunction.add(function, "flat_map", stage, finish, eager=False, sees_mask=True)
            return resolved_if_cheap(FlatMap(stage, traced), settings)
        except (TraceError, UsageError) as error:
            failure = error
            if not callable(function) or (is_traced(stage) and not isinstance(error, NeedsHost)):
                raise
    traces = Traces(function, label_of("flat_map", function), finish, True)
    in_python = HostFlatMap(stage, UserFunction((), traces, False, settings.eager))
    try:
        _ = in_python.inners
    except DataError as error:
        raise failure or error from error
    return in_python


def bucketed(
    stage: Stage, measure: Any, boundaries: Any, sizes: Any, padding: Padding, drop_remainder: bool
) -> Stage:
    edges = tuple(integer(edge, "A bucket boundary", 1) for edge in boundaries)
    if sorted(set(edges)) != list(edges):
        raise ArgumentError(f"bucket_boundaries must increase, but they are {list(edges)}.")
    sizes = [sizes] * (len(edges) + 1) if np.ndim(sizes) == 0 else sizes
    if len(sizes) != len(edges) + 1:
        raise ArgumentError(
            f"{len(edges)} boundaries make {len(edges) + 1} buckets, but there are {len(sizes)} batch sizes."
        )
    return Bucket(
        stage,
        measure,
        edges,
        tuple(integer(n, "A bucket's batch size", 1) for n in sizes),
        drop_remainder,
        padding,
    )


def with_eager(stage: Stage, eager: bool) -> Stage:
    """The pipeline with its user functions run untraced, or compiled."""

    def switch(each: Any) -> Stage:
        function = getattr(each, "function", None)
        if not isinstance(function, UserFunction) or function.eager == eager or type(each) is HostFlatMap:
            return each
        return dataclasses.replace(each, function=dataclasses.replace(function, eager=eager))

    return stage.rebuilt(switch)
