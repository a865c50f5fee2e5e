"""Writing the CNTK Text Format."""

import contextlib
import gzip
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxflow.core.columns import ArrayColumn, Column
from jaxflow.core.errors import ArgumentError, DataError, UsageError
from jaxflow.core.extras import import_extra
from jaxflow.core.files import PathLike
from jaxflow.core.paths import StorageOptions, locate
from jaxflow.core.spec import Spec, spec_bytes
from jaxflow.data.dataset import Dataset
from jaxflow.io.runs import offsets_of
from jaxflow.io.streams import Stream, checked_streams


def write_ctf(
    path: PathLike,
    data: Dataset | Mapping[str, Any],
    streams: Sequence[Stream] | None = None,
    *,
    storage_options: StorageOptions = None,
) -> None:
    """Write a dataset of dicts, or a dict of arrays, as a CTF file, gzipped if `path` ends in `.gz`.

    An array of a stream's `dim` values is one sample, and one of shape `(samples, dim)` is a
    sequence. An integer in a sparse stream is the index of a single 1, so class labels and token
    ids need no one-hot step. Without `streams` every field is written densely: as a sequence if
    its first size varies, else flattened.
    """
    if isinstance(data, Mapping):
        data = Dataset.from_tensor_slices(
            {
                name: rows if isinstance(rows, Column) else ArrayColumn(np.asarray(rows))
                for name, rows in data.items()
            }
        )
    specs = data.element_spec if isinstance(data, Dataset) else None
    if not isinstance(specs, dict) or not all(isinstance(spec, Spec) for spec in specs.values()):
        raise UsageError(
            "write_ctf takes a dataset of dicts of arrays, or a dict of arrays.\n"
            '    for pairs, write:  data.map(lambda x, y: {"features": x, "labels": y})'
        )
    if data._is_endless:
        raise ArgumentError("write_ctf cannot write an endless dataset. Cut it with take().")
    streams = checked_streams(
        [_dense_stream(*item) for item in specs.items()] if streams is None else streams
    )
    for stream in streams:
        if stream.name not in specs or specs[stream.name].dtype.kind in "OUSMmc":
            raise DataError(
                f"write_ctf: stream {stream.name!r} must be one of the real numeric fields of {specs}."
            )
    layouts = [_Layout(stream, specs[stream.name]) for stream in streams]
    with_ids = any(layout.is_sequence for layout in layouts)

    target, elements = locate(path, storage_options), iter(data.as_numpy_iterator())
    block = int(np.clip((1 << 20) // max(spec_bytes(specs), 1), 1, 4096))
    with target.write() as raw, contextlib.ExitStack() as stack:
        zipped = target.name.lower().endswith(".gz")
        file = stack.enter_context(gzip.GzipFile("", "wb", 6, raw, 0)) if zipped else raw
        for first in itertools.count(0, block):
            if not (group := list(itertools.islice(elements, block))):
                break
            columns = [
                layout.fields([element[layout.stream.name] for element in group], first) for layout in layouts
            ]
            lines = (
                f"{number} " * with_ids + " ".join(filter(None, fields)) + "\n"
                for number, sequence in enumerate(zip(*columns, strict=True), first)
                for fields in itertools.zip_longest(*sequence)
            )
            file.write("".join(lines).encode())


def _dense_stream(name: str, spec: Spec) -> Stream:
    sample = spec.shape[1:] if spec.shape[:1] == (None,) else spec.shape
    if None in sample:
        raise DataError(f"write_ctf: field {name!r} is {spec}, but only its first size may vary.")
    return Stream(name, int(np.prod(sample)))  # type: ignore[arg-type]


class _Layout:
    """How one field's arrays become a stream's samples."""

    def __init__(self, stream: Stream, spec: Spec) -> None:
        self.stream, shape = stream, spec.shape
        self.is_index = (
            stream.sparse and spec.dtype.kind in "iu" and len(shape) < 2 and shape != (stream.dim,)
        )
        self.width = 1 if self.is_index else stream.dim
        self.is_sequence = None in shape or np.prod(shape) != self.width  # type: ignore[arg-type]

    def fields(self, arrays: list[Any], first: int) -> list[list[str]]:
        """For each array, the text of each of its samples."""
        stream, arrays = self.stream, [np.asarray(array) for array in arrays]
        for number, array in enumerate(arrays, first):
            if not array.size or (array.size != self.width and np.prod(array.shape[1:]) != self.width):
                raise DataError(
                    f"write_ctf: element {number} has shape {array.shape} in stream {stream.name!r}, "
                    f"which takes one or more samples of dim {stream.dim}."
                )
        samples = np.concatenate([array.reshape(-1, self.width) for array in arrays])
        if self.is_index:
            if len(beyond := samples[(samples < 0) | (samples >= stream.dim)]):
                raise DataError(
                    f"write_ctf: stream {stream.name!r} of dim {stream.dim} has index {beyond[0]}."
                )
            texts = [f"{index}:1" for index in samples.ravel().tolist()]
        else:
            texts = _format(samples, stream.sparse)
        fields = iter([f"|{stream.field} {text}".rstrip() for text in texts])
        return [list(itertools.islice(fields, array.size // self.width)) for array in arrays]


def _format(samples: np.ndarray, sparse: bool) -> list[str]:
    pa, pc = import_extra("pyarrow", "tables"), import_extra("pyarrow.compute", "tables")
    if samples.dtype.kind not in "iu" and samples.dtype.itemsize < 4:
        samples = samples.astype(np.float32)
    # Arrow prints the shortest digits that read back as the same float.
    if sparse:
        rows, indices = np.nonzero(samples)
        counts = np.bincount(rows, minlength=len(samples))
        values = pa.array(samples[rows, indices]).cast("string")
        texts = pc.binary_join_element_wise(pa.array(indices).cast("string"), values, ":")
    else:
        counts, texts = np.full(len(samples), samples.shape[1]), pa.array(samples.ravel()).cast("string")
    return pc.binary_join(pa.LargeListArray.from_arrays(offsets_of(counts), texts), " ").to_pylist()
