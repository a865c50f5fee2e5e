"""What makes a pipeline the same pipeline, for iterator states, checkpoints, caches and leaks.

Under one JAX version, traced programs are compared exactly. Another version traces the same function
differently, so across versions they are compared by what they compute on made-up inputs.
"""

import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxflow.core.columns import ArrayColumn, array_fingerprint
from jaxflow.core.errors import ArgumentError, DataError
from jaxflow.core.fingerprint import ValueDigest, digest, host_array, jaxpr_digest
from jaxflow.core.keys import mix
from jaxflow.core.spec import Spec
from jaxflow.data.stages.filter import Filter
from jaxflow.data.stages.function import UserFunction
from jaxflow.data.stages.generator import Generator
from jaxflow.data.stages.host_flat_map import HostFlatMap
from jaxflow.data.stages.host_map import HostMap
from jaxflow.data.stages.host_sources import Columns, Records
from jaxflow.data.stages.padded_batch import Bucket
from jaxflow.data.stages.shuffle import Shuffle
from jaxflow.data.stages.slice import Limit, Select, Slice
from jaxflow.data.stages.sources import Constant, Slices
from jaxflow.data.stages.stage import Stage

_PROBES = 8
_SAMPLED_VALUES = 2**16
_probed: dict[str, list[float] | None] = {}


def _environment() -> str:
    return f"jax {jax.__version__}, python {sys.version_info.major}.{sys.version_info.minor}"


def outline(stage: Stage) -> dict[str, Any]:
    """The stages with their parameters, lengths and specs: what an iterator's state must agree on."""
    if "_outline" not in vars(stage):
        lines = []
        for each in stage.walk():
            line = each.describe()
            if (
                isinstance(each, Filter | HostFlatMap)
                and each.total is not None
                and not _sources_on_host(each)
            ):
                line += f" keeping {each.total}"
            if isinstance(each, Select):
                line += f" {array_fingerprint(host_array(each.rows))[:8]}"
            lines.append(line + (f" of {_spec_text(each)}" if not each.inputs else ""))
        vars(stage)["_outline"] = lines, _spec_text(stage)
    lines, spec = vars(stage)["_outline"]
    return {"stages": list(lines), "spec": spec}


def _sources_on_host(stage: Stage) -> bool:
    return any(each.host_reason for each in stage.walk() if not each.inputs or isinstance(each, HostMap))


def _spec_text(stage: Stage) -> str:
    try:
        leaves = jax.tree.leaves_with_path(stage.layout(stage.forms.known[0]))
    except DataError:
        return "nothing"
    # A guessed spec depends on which element came first.
    shapes = [Spec([None] * len(s.shape), s.dtype) if stage.guessed else s for _, s in leaves]
    keys = ["".join(f"[{getattr(k, k.__match_args__[0])!r}]" for k in path) for path, _ in leaves]
    return ", ".join(
        f"{key} {spec.dtype.name}{list(spec.shape)}".strip() for key, spec in zip(keys, shapes, strict=True)
    )


def pipeline_identity(dataset: Any) -> dict[str, Any]:
    """`outline`, and also what the functions compute and a sample of the data: for checkpoints."""
    stage = dataset._stage
    parts = []
    for each in stage.walk():
        if (traced := _traced_program(each)) is not None:
            parts.append({"name": each.function.label, **_identity(*traced)})
        elif (function := _python_function(each)) is not None:
            parts.append({"name": f"{each.name}()", "exact": ValueDigest()(function), "probe": None})
        elif arrays := _arrays(each):
            samples = [
                _sample(array)
                for array in arrays
                if array.dtype.kind not in "OUSTMm" or isinstance(array, jax.Array)
            ]
            exact = digest(*map(array_fingerprint, samples))
            parts.append(
                {"name": "the data", "exact": exact, "probe": [x for a in samples for x in _summary(a)]}
            )
    return outline(stage) | {"environment": _environment(), "parts": parts}


def program_identity(function: Callable[..., Any], *example_arguments: Any) -> dict[str, Any]:
    """The identity of a traceable function of pytrees of arrays."""
    closed = jax.make_jaxpr(lambda *arguments: function(*arguments))(*example_arguments)
    return {
        "environment": _environment(),
        "parts": [{"name": "its function", **_identity(closed.jaxpr, closed.consts)}],
    }


def difference(saved: dict[str, Any], current: dict[str, Any]) -> str | None:
    """A sentence on what differs between two identities, or None if nothing does."""
    for old, new in itertools.zip_longest(saved.get("stages", []), current.get("stages", [])):
        if old != new:
            return f"it had {old or 'no further stage'} where there is now {new or 'no further stage'}"
    if saved.get("spec") != current.get("spec"):
        return f"its elements were {saved['spec']} and are now {current['spec']}"
    exact = saved.get("environment") == current.get("environment")
    for old, new in zip(saved.get("parts", []), current.get("parts", []), strict=False):
        if old["exact"] != new["exact"] and (exact or not _close(old["probe"], new["probe"])):
            what = (
                "holds other values"
                if new["name"] == "the data"
                else "computes something else (a constant or its code changed)"
            )
            return f"{new['name']} {what}"
    return None


def contents_digest(stage: Stage, cache: Path) -> str:
    """A digest of everything that a pipeline's elements depend on, files included."""
    value, parts = ValueDigest(cache), []
    for each in stage.walk():
        parts.append(each.describe())
        if (traced := _traced_program(each)) is not None:
            program = each.function.program(each.inputs[0].layout(each.inputs[0].forms.known[0]))[0]  # type: ignore[attr-defined]
            inner = (
                [s.describe() for s in program.output.walk()]
                if isinstance(program.output, Stage)
                else repr(program.output)
            )
            parts.append(digest(jaxpr_digest(traced[0]), value(tuple(traced[1])), program.sources, inner))
            if isinstance(program.output, Stage):
                parts.append(value(each.function.traces.function))  # type: ignore[attr-defined]
        elif isinstance(each, Columns):
            columns = jax.tree.leaves_with_path(each.columns)
            parts += [str(path) + value(c.array if isinstance(c, ArrayColumn) else c) for path, c in columns]
        elif isinstance(each, Records):
            parts.append(value(each.source))
        elif isinstance(each, Slices | Constant):
            parts += [_spec_text(each), value(tuple(jax.tree.leaves(each)))]
        elif isinstance(each, Select | Limit):
            parts.append(value(each.rows if isinstance(each, Select) else each.count))
        else:
            parts.append(value(_python_function(each)))
        if isinstance(each, Records | HostMap | Generator) and not each.conformer.guessed:
            parts.append(repr(each.conformer.spec))
    return digest(*parts)


def check_no_leak(train: Any, validation: Any) -> None:
    """Refuse training and validation data that were both cut from a reshuffled copy of one source."""
    cuts = [_reshuffled_cuts(dataset._stage) for dataset in (train, validation)]
    for a, b in itertools.product(*cuts):
        if a is b or (
            a.describe() == b.describe() and contents_digest(a, Path()) == contents_digest(b, Path())
        ):
            raise ArgumentError(
                "The training and validation data are both cut (by take, skip, shard or a slice) from the same "
                "data after shuffle(), which reshuffles every epoch, so validation rows would be trained on.\n"
                "    write:  train, validation = data.split([0.8, 0.2]), and then shuffle train"
            )


def _reshuffled_cuts(stage: Stage) -> list[Stage]:
    """The origin of the rows of each reshuffle that is later cut."""
    origins = []
    for cut in (each for each in stage.walk() if isinstance(each, Slice | Limit)):
        for origin in (each for each in cut.walk() if isinstance(each, Shuffle) and each.reshuffle):
            while len(origin.inputs) == 1 and (
                origin.random or not isinstance(origin, Slice | Select | Filter)
            ):
                origin = origin.inputs[0]  # type: ignore[assignment]
            origins.append(origin)
    return list(origins)


def _traced_program(stage: Any) -> tuple[Any, list[Any]] | None:
    function = getattr(stage, "function", None)
    if not isinstance(function, UserFunction) or function.eager or type(stage) is HostFlatMap:
        return None
    layout = stage.parent.layout(stage.parent.forms.known[0])
    if not function.serves(layout):
        return None
    program, constants = function.program(layout)
    return program.jaxpr, constants


def _python_function(stage: Any) -> Any:
    if isinstance(stage, Generator):
        return stage.passes.make_iterator
    function = stage.measure if isinstance(stage, Bucket) else getattr(stage, "function", None)
    return function.traces.function if isinstance(function, UserFunction) else function


def _arrays(stage: Stage) -> list[Any]:
    if isinstance(stage, Columns):
        return [column.array for column in jax.tree.leaves(stage.columns) if isinstance(column, ArrayColumn)]
    return jax.tree.leaves(stage) if isinstance(stage, Slices | Constant) else []


def _sample(array: Any) -> np.ndarray:
    """Evenly spaced rows, so that the cost does not grow with the data."""
    array = np.atleast_1d(array if isinstance(array, np.ndarray) else host_array(array))
    return np.array(array[:: max(array.size // _SAMPLED_VALUES, len(array) // 4096, 1)])


def _identity(jaxpr: Any, constants: Any) -> dict[str, Any]:
    exact = digest(jaxpr_digest(jaxpr), [array_fingerprint(host_array(each)) for each in constants])
    if exact not in _probed:
        # A program with effects would print or call back.
        _probed[exact] = None if jaxpr.effects else _probe(jaxpr, constants)
    return {"exact": exact, "probe": _probed[exact]}


def _probe(jaxpr: Any, constants: Any) -> list[float]:
    run = jax.jit(lambda constants, inputs: jax.core.eval_jaxpr(jaxpr, constants, *inputs))
    constants = jax.device_put([c if isinstance(c, jax.Array) else np.asarray(c) for c in constants])
    totals: list[float] = []
    for trial in range(_PROBES):
        inputs = [_made_up(variable.aval, trial) for variable in jaxpr.invars]
        outputs = [_summary(host_array(each)) for each in run(constants, inputs)]
        totals += np.sum(outputs, axis=0).tolist() if outputs else []
        totals += [min((size for _, size in outputs if size), default=0.0)] * 2
    return totals


def _made_up(abstract: Any, trial: int) -> Any:
    """Values that do not depend on the order of a function's inputs: positive floats, ever larger integers."""
    if jax.dtypes.issubdtype(abstract.dtype, jax.dtypes.prng_key):
        data = jax.eval_shape(jax.random.key_data, abstract)
        return jax.random.wrap_key_data(
            jax.device_put(np.full(data.shape, trial, np.uint32)), dtype=abstract.dtype
        )
    uniform = _uniform(abstract.shape, trial)
    if abstract.dtype.kind in "iu":
        uniform = uniform * min(2 * 4**trial, np.iinfo(abstract.dtype).max)
    return jax.device_put(
        np.asarray(uniform > 0.5 if abstract.dtype == bool else uniform).astype(abstract.dtype)
    )


def _uniform(shape: tuple[int, ...], trial: int) -> np.ndarray:
    bits = mix(np.arange(1, int(np.prod(shape)) + 1, dtype=np.uint32) + np.uint32(trial << 24))
    return (bits.astype(np.float32) / np.float32(2**32)).reshape(shape)


def _summary(array: np.ndarray) -> list[float]:
    """A weighted mean of the finite values, and their mean size."""
    values = np.nan_to_num(np.real(array).astype(np.float64).reshape(-1), nan=0, posinf=0, neginf=0)
    count = max(values.size, 1)
    return [float(values @ _uniform(values.shape, 255)) / count, float(np.abs(values).sum()) / count]


def _close(old: list[float] | None, new: list[float] | None) -> bool:
    if old is None or new is None:
        return True
    if len(old) != len(new):
        return False
    a, b = np.reshape(old, (-1, 2)), np.reshape(new, (-1, 2))
    return bool((np.abs(a - b) <= 1e-4 * np.maximum(a, b)[:, 1:]).all())
