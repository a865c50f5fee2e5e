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
import safetensors.numpy

from jaxflow.core.errors import FormatError
from jaxflow.core.files import PathLike, atomic_write, file_errors


@dataclass(frozen=True)
class Stored:
    """What `load_arrays` found in a file."""

    version: int
    info: Any
    arrays: dict[str, np.ndarray]


def save_arrays(path: PathLike, kind: str, version: int, info: Any, arrays: Mapping[str, Any]) -> None:
    """Atomically write named arrays and JSON-serialisable `info` as format `jaxflow.<kind>`."""
    # safetensors scrambles arrays that are not C-contiguous.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps(info)
    metadata = {
        "format": f"jaxflow.{kind}",
        "version": str(version),
        "info": text,
        "crc32": _checksum(text, contiguous),
    }
    with atomic_write(path) as file:
        file.write(safetensors.numpy.save(contiguous, metadata))


def load_arrays(path: PathLike, kind: str, newest_version: int) -> Stored:
    """Read a file of `save_arrays`, checking its kind, version and checksum."""
    try:
        with file_errors(path), open(path, "rb"), safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"jaxflow.{kind}":
                found = metadata.get("format", "plain safetensors")
                raise FormatError(f"{path} is not a jaxflow {kind} file: it holds {found}.")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        version, text, checksum = int(metadata["version"]), metadata["info"], metadata["crc32"]
    except FormatError:
        raise
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise FormatError(f"{path} is damaged or is not a jaxflow {kind} file ({error}).") from error
    if version > newest_version:
        raise NewerFormatError(
            f"{path} has {kind} format version {version}, and this jaxflow reads up to "
            f"{newest_version}. Upgrade jaxflow."
        )
    if checksum != _checksum(text, arrays):
        raise FormatError(f"{path} is damaged: its checksum does not match. Restore it from a copy.")
    return Stored(version, json.loads(text), arrays)


class NewerFormatError(FormatError):
    """A sound file, written by a later release."""


def _checksum(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    crc = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name}{array.dtype.name}{array.shape}".encode(), crc)
        crc = zlib.crc32(array.reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"
