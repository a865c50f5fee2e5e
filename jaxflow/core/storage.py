"""The container of checkpoints, saved models and fitted preprocessing.

It is a safetensors file. Its metadata holds `format`, `version`, a JSON `info` and a `crc32` of
the info and the arrays, so any safetensors reader can get at the weights.
"""

import functools
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxflow.core.columns import native
from jaxflow.core.errors import DataError, Error, FormatError
from jaxflow.core.files import PathLike, file_errors
from jaxflow.core.nesting import check_depth, parse_json
from jaxflow.core.paths import Location, locate

_MOST_HEADER_BYTES = 100_000_000
# safetensors writes these from NumPy, but does not read them back into it.
_FLOAT8 = {
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
    "F8_E8M0": jnp.float8_e8m0fnu,
}


@dataclass(frozen=True)
class Stored:
    """What `load_arrays` found in a file."""

    version: int
    info: Any
    arrays: dict[str, np.ndarray]


def require_storable(arrays: Mapping[str, Any], place: object) -> None:
    """Refuse named arrays, or shapes of arrays, of a dtype that `save_arrays` cannot write."""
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


def save_arrays(
    path: PathLike | Location, kind: str, version: int, info: Any, arrays: Mapping[str, Any]
) -> None:
    """Atomically write named arrays and JSON-serialisable `info` as format `jaxflow.<kind>`."""
    contiguous = {name: native(np.asarray(array, order="C")) for name, array in arrays.items()}
    require_storable(contiguous, path)
    check_depth(info, f"The description in {path}", DataError)
    text = json.dumps(info)
    metadata = {
        "format": f"jaxflow.{kind}",
        "version": str(version),
        "info": text,
        "crc32": _checksum(text, contiguous),
    }
    # safetensors' own writer first makes two copies of everything. The widest go first, to stay aligned.
    ordered = sorted(contiguous.items(), key=lambda item: (-item[1].itemsize, item[0]))
    entries, end = {}, 0
    for name, array in ordered:
        start, end = end, end + array.nbytes
        entries[name] = {
            "dtype": _dtype_code(array.dtype),
            "shape": array.shape,
            "data_offsets": (start, end),
        }
    header = json.dumps({"__metadata__": metadata} | entries).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _MOST_HEADER_BYTES:
        raise DataError(
            f"Cannot write {path}: what it holds besides arrays takes {len(header):,} bytes, and safetensors "
            f"reads at most {_MOST_HEADER_BYTES:,}. Keep large values in arrays, not in lists or strings."
        )
    with locate(path).write() as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _, array in ordered:
            file.write(_raw(array))


def load_arrays(path: PathLike | Location, kind: str, newest_version: int) -> Stored:
    """Read a file of `save_arrays`, checking its kind, version and checksum."""
    try:
        with (
            locate(path).on_disk() as copy,
            file_errors(copy),
            open(copy, "rb") as raw,
            safetensors.safe_open(copy, "np") as file,
        ):
            metadata = file.metadata() or {}
            if metadata.get("format") != f"jaxflow.{kind}":
                found = metadata.get("format", "plain safetensors")
                raise FormatError(f"{path} is not a jaxflow {kind} file: it holds {found}.")
            plain = {name: file.get_slice(name).get_dtype() not in _FLOAT8 for name in file.keys()}  # noqa: SIM118
            arrays = {name: file.get_tensor(name) for name in plain if plain[name]}
            for name, view in () if all(plain.values()) else safetensors.deserialize(raw.read()):
                if not plain[name]:
                    arrays[name] = np.frombuffer(view["data"], _FLOAT8[view["dtype"]]).reshape(view["shape"])
        version, text, checksum = int(metadata["version"]), metadata["info"], metadata["crc32"]
    except Error:
        raise
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError, AttributeError) as error:
        raise FormatError(f"{path} is damaged or is not a jaxflow {kind} file ({error}).") from error
    if version > newest_version:
        raise NewerFormatError(
            f"{path} has {kind} format version {version}, and this jaxflow reads up to "
            f"{newest_version}. Upgrade jaxflow."
        )
    if checksum != _checksum(text, arrays):
        raise FormatError(f"{path} is damaged: its checksum does not match. Restore it from a copy.")
    return Stored(version, parse_json(text, path), arrays)


class NewerFormatError(FormatError):
    """A sound file, written by a later release."""


def _raw(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _checksum(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    crc = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name}{array.dtype.name}{array.shape}".encode(), crc)
        crc = zlib.crc32(_raw(array), crc)
    return f"{crc:08x}"
