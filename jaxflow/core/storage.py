"""The container of checkpoints, saved models and fitted preprocessing.

It is a safetensors file. Its metadata holds `format`, `version`, a JSON `info` and a `crc32` of
the info and the arrays, so any safetensors reader can get at the weights.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors

from jaxflow.core.columns import native
from jaxflow.core.errors import DataError, Error, FormatError
from jaxflow.core.files import PathLike, file_errors
from jaxflow.core.nesting import check_depth, parse_json
from jaxflow.core.paths import Location, locate
from jaxflow.core.tensor_files import FLOAT8, raw_bytes, require_storable, widest_first, write_tensors


@dataclass(frozen=True)
class Stored:
    """What `load_arrays` found in a file."""

    version: int
    info: Any
    arrays: dict[str, np.ndarray]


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
    ordered = widest_first(contiguous)
    write_tensors(locate(path), ordered, ordered.values(), metadata)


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
            plain = {name: file.get_slice(name).get_dtype() not in FLOAT8 for name in file.keys()}  # noqa: SIM118
            arrays = {name: file.get_tensor(name) for name in plain if plain[name]}
            for name, view in () if all(plain.values()) else safetensors.deserialize(raw.read()):
                if not plain[name]:
                    arrays[name] = np.frombuffer(view["data"], FLOAT8[view["dtype"]]).reshape(view["shape"])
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


def _checksum(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    crc = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name}{array.dtype.name}{array.shape}".encode(), crc)
        crc = zlib.crc32(raw_bytes(array), crc)
    return f"{crc:08x}"
