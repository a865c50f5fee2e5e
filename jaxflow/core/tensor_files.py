"""Safetensors files, written and read a tensor at a time.

The library's writer first makes two copies of everything, and its reader needs the whole file on a disk.
"""

import functools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxflow.core.aliases import Array, Json
from jaxflow.core.columns import native
from jaxflow.core.errors import DataError, FormatError
from jaxflow.core.nesting import parse_json
from jaxflow.core.paths import File, Location

Item = TypeVar("Item")

_MOST_HEADER_BYTES = 100_000_000
_READ_AT_ONCE = 2**25  # bytes of neighbouring tensors, so that small ones do not each cost a request
# safetensors writes these from NumPy, but does not read them back into it.
FLOAT8 = {
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
    "F8_E8M0": jnp.float8_e8m0fnu,
}
_DTYPES: dict[str, Any] = {
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{"BOOL": bool, "BF16": jnp.bfloat16, "F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8"},
    **FLOAT8,
}


class Tensor(NamedTuple):
    """Where a tensor lies in its file."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    start: int
    stop: int


def require_storable(arrays: Mapping[str, Array], place: object) -> None:
    """Refuse named arrays, or shapes of arrays, of a dtype that cannot be written."""
    for name, array in arrays.items():
        if isinstance(array.dtype, np.dtype) and not _dtype_code(array.dtype):
            raise DataError(
                f"{place} cannot store {name}: safetensors {safetensors.__version__} has no {array.dtype.name}. "
                "Keep it in another dtype, and cast it where it is used."
            )


@functools.cache
def _dtype_code(dtype: np.dtype) -> str | None:
    """What safetensors calls a dtype, if it has it."""
    try:
        return safetensors.deserialize(safetensors.numpy.save({"": np.zeros(1, dtype)}))[0][1]["dtype"]
    except (safetensors.SafetensorError, TypeError, ValueError):
        return None


def widest_first(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """In the order that keeps each one aligned in a file."""
    return dict(sorted(arrays.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])))


def raw_bytes(array: np.ndarray) -> memoryview:
    return native(np.asarray(array, order="C")).reshape(-1).view(np.uint8).data


def write_tensors(
    target: Location, shapes: Mapping[str, Array], values: Iterable[np.ndarray], metadata: Mapping[str, str]
) -> None:
    """Atomically write tensors with the names, dtypes and order of `shapes`, taking each value as it is due."""
    entries, end = {}, 0
    for name, like in shapes.items():
        start, end = end, end + math.prod(like.shape) * like.dtype.itemsize
        entries[name] = {"dtype": _dtype_code(like.dtype), "shape": like.shape, "data_offsets": (start, end)}
    header = json.dumps({"__metadata__": metadata} | entries).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _MOST_HEADER_BYTES:
        raise DataError(
            f"Cannot write {target}: what it holds besides arrays takes {len(header):,} bytes, and safetensors "
            f"reads at most {_MOST_HEADER_BYTES:,}. Keep large values in arrays, not in lists or strings."
        )
    with target.write() as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for value in values:
            file.write(raw_bytes(value))


def tensors_in(file: File) -> list[Tensor]:
    """What the header of a file lists, in the order of their bytes."""
    head = file.read(0, 64)
    end = 8 + int.from_bytes(head[:8], "little")
    if head[8:9] != b"{" or end > 8 + _MOST_HEADER_BYTES:
        raise FormatError(f"{file} is not a safetensors file.{_other_format(head)}")
    tensors = []
    try:
        if end <= file.size:
            header = parse_json(file.read(8, end), file)
            tensors = [_tensor(name, header[name], end) for name in header if name != "__metadata__"]
        tensors.sort(key=lambda tensor: (tensor.start, tensor.stop))
        for tensor in tensors:
            if tensor.start != end:
                raise ValueError(f"{tensor.name} does not start where the one before it ends")
            end = tensor.stop
    except (ValueError, TypeError, KeyError) as error:
        raise FormatError(f"The header of {file} cannot be read: {error!r}.") from error
    if end != file.size:
        raise FormatError(
            f"{file} is damaged: it has {file.size:,} bytes, and its header accounts for {end:,}. Copy it again."
        )
    return tensors


def read_tensors(file: File, tensors: Iterable[Tensor]) -> Iterator[tuple[str, np.ndarray]]:
    """The name and the read-only values of each of these, with few in memory at a time."""
    for run in runs_of({tensor: tensor.stop - tensor.start for tensor in tensors}, _READ_AT_ONCE):
        contents = file.read_ranges([(tensor.start, tensor.stop) for tensor in run])[::-1]
        for tensor in run:
            yield tensor.name, np.frombuffer(contents.pop(), tensor.dtype).reshape(tensor.shape)


def runs_of(sizes: Mapping[Item, int], most: int) -> list[list[Item]]:
    """The items in order, cut into runs of at most this size. A larger item is a run of its own."""
    runs: list[list[Item]] = []
    filled = 0
    for item, size in sizes.items():
        if not runs or filled + size > most:
            runs.append([])
            filled = 0
        runs[-1].append(item)
        filled += size
    return runs


def _tensor(name: str, entry: Json, offset: int) -> Tensor:
    shape, (start, stop) = tuple(entry["shape"]), entry["data_offsets"]
    if entry["dtype"] not in _DTYPES:
        raise ValueError(f"{name} has the dtype {entry['dtype']}, and jaxflow reads {', '.join(_DTYPES)}")
    dtype = np.dtype(_DTYPES[entry["dtype"]])
    are_counts = all(type(number) is int and number >= 0 for number in (*shape, start, stop))
    if not are_counts or stop - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"the shape of {name} does not match its bytes")
    return Tensor(name, dtype, shape, offset + start, offset + stop)


def _other_format(head: bytes) -> str:
    if head.startswith(b"version https://git-lfs"):
        return " It is Git LFS's pointer to one: run `git lfs pull`."
    if head.startswith((b"PK\x03\x04", b"\x80\x02")):
        return (
            " It is a zip or a pickle, as torch.save writes, and loading a pickle can run code. Convert it with "
            "safetensors.torch.save_file."
        )
    return ""
