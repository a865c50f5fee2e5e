"""Where plain weights lie: in one safetensors file, or in a folder as Hugging Face lays it out."""

import itertools
import json
import posixpath
import re
import uuid
from collections.abc import Iterator, Mapping

import numpy as np

from jaxflow.core.errors import FormatError, MissingFileError
from jaxflow.core.nesting import parse_json
from jaxflow.core.paths import File, Location, Paths, StorageOptions, expand, in_parallel
from jaxflow.core.tensor_files import Tensor, runs_of, tensors_in, write_tensors
from jaxflow.train.aliases import Array

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}(-[0-9a-f]{8})?\.safetensors")
_METADATA = {"format": "pt"}  # without which older releases of transformers refuse a file


def find_weights(path: Paths, storage_options: StorageOptions) -> dict[File, list[Tensor]]:
    """The files that `path` stands for, each with its tensors. Only indexes and headers are read."""
    found: dict[File, list[Tensor]] = {}
    for location in expand(path, storage_options):
        location = _chosen_in(location) if location.is_folder() else location
        if location.name.endswith(".index.json"):
            found |= _shards_of(location)
        else:
            found |= [_opened(location)]
    homes: dict[str, File] = {}
    for file, tensors in found.items():
        for tensor in tensors:
            if (other := homes.setdefault(tensor.name, file)) is not file:
                raise FormatError(f"{other} and {file} both hold {tensor.name}. Name only one model's files.")
    return found


def write_weights(
    target: Location, shapes: Mapping[str, Array], values: Iterator[np.ndarray], max_shard_bytes: int
) -> None:
    """A reader finds the old weights or the new, wherever the writer is killed."""
    if target.name.endswith(".safetensors"):
        target.parent.make_folder()
        return write_tensors(target, shapes, values, _METADATA)
    target.make_folder()
    old = [each.name for each in target.children() if _SHARD.fullmatch(each.name)]
    sizes = {name: like.size * like.dtype.itemsize for name, like in shapes.items()}
    runs = runs_of(sizes, max_shard_bytes)
    if len(runs) < 2:
        write_tensors(target / _WHOLE, shapes, values, _METADATA)
    else:
        # The old index needs its shards until it is replaced.
        tag = f"-{uuid.uuid4().hex[:8]}" if old else ""
        homes: dict[str, str] = {}
        for number, names in enumerate(runs, 1):
            shard = target / f"model-{number:05d}-of-{len(runs):05d}{tag}.safetensors"
            part = {name: shapes[name] for name in names}
            write_tensors(shard, part, itertools.islice(values, len(names)), _METADATA)
            homes |= dict.fromkeys(names, shard.name)
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes}
        with (target / _INDEX).write() as file:
            file.write(json.dumps(index, indent=2, sort_keys=True).encode())
    for name in [_INDEX if len(runs) < 2 else _WHOLE, *old]:
        (target / name).remove()


def _opened(location: Location) -> tuple[File, list[Tensor]]:
    file = location.file()
    return file, tensors_in(file)


def _chosen_in(folder: Location) -> Location:
    """The file or index of a folder, preferred in the order of transformers."""
    names = [each.name for each in folder.children() if not each.name.startswith(".")]
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    files = [name for name in names if name.endswith(".safetensors")]
    choices = [name for name in (_WHOLE, _INDEX) if name in names][:1] or indexes or files
    if not choices:
        raise MissingFileError(
            f"{folder} has no safetensors file. It holds: {', '.join(names) or 'nothing'}."
        )
    if len(choices) > 1 or _SHARD.fullmatch(choices[0]):
        raise MissingFileError(
            f"{folder} has neither {_WHOLE} nor {_INDEX}, as after a download or a save that did not end. "
            f"Otherwise name the file, or a glob for the files, among: {', '.join(choices)}."
        )
    return folder / choices[0]


def _shards_of(index: Location) -> dict[File, list[Tensor]]:
    try:
        homes = dict(parse_json(index.read_bytes(), index)["weight_map"].items())
        names = sorted(set(homes.values()))
        outside = [name for name in names if posixpath.isabs(name) or ".." in name.split("/")]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise FormatError(
            f"{index} is not an index with a weight_map of names to files: {error!r}."
        ) from error
    if outside:
        raise FormatError(f"{index} names {outside[0]}, which is outside its folder.")
    shards = dict(in_parallel(_opened, [index.parent / name for name in names]))
    held = {(tensor.name, name) for name, each in zip(names, shards.values(), strict=True) for tensor in each}
    if absent := sorted(homes.items() - held):
        raise FormatError(
            f"{index} says that {absent[0][0]} is in {absent[0][1]}, and it is not. Copy the folder again."
        )
    return shards
