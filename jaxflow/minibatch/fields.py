"""Which fields of a dataset are streams, which are sequences, and which sets a minibatch's size."""

from typing import Any

import numpy as np

from jaxflow.core.blocks import is_itemised
from jaxflow.core.errors import ArgumentError, UsageError
from jaxflow.core.spec import RaggedSpec, Spec
from jaxflow.data.dataset import Dataset
from jaxflow.data.protocol.pulling import first_block
from jaxflow.data.protocol.stage import walk
from jaxflow.io.ctf import StreamColumns
from jaxflow.io.streams import Stream


def field_keys(spec: Any, names: list[str]) -> dict[str, Any]:
    """Each stream's key in an element."""
    fields = dict(enumerate(spec)) if isinstance(spec, tuple) else spec
    if not isinstance(fields, dict) or not all(isinstance(each, Spec) for each in fields.values()):
        raise UsageError(
            f"MinibatchSource needs elements that are a dict or tuple of arrays, not {spec}.\n"
            '    name the streams:  dataset.map(lambda x: {"features": x})'
        )
    if isinstance(spec, dict):
        if unknown := [name for name in names if name not in spec]:
            raise ArgumentError(f"There is no stream {unknown[0]!r}. The streams are {list(spec)}.")
        return {name: name for name in names or spec}
    names = names or getattr(spec, "_fields", ["features", "labels"])
    if not len(set(names)) == len(names) == len(spec):
        raise ArgumentError(f"The elements have {len(spec)} fields, so streams must give that many names.")
    return {name: place for place, name in enumerate(names)}


def holds_sequences(dataset: Dataset, key: Any, stream: Stream | None) -> bool:
    spec = dataset.element_spec[key]
    if stream is not None and stream.sequence is not None:
        if stream.sequence and not spec.shape:
            raise ArgumentError(f"Stream {stream.name!r} is declared a sequence, but it is {spec}.")
        return stream.sequence
    if isinstance(spec, RaggedSpec) or None in spec.shape:
        return isinstance(spec, RaggedSpec) or None not in spec.shape[1:]
    if stream is not None and len(spec.shape) > 1 and np.prod(spec.shape[1:]) == stream.dim:
        return True
    # A spec that was guessed from one element does not show what varies.
    sample = first_block(dataset._stage, 64) if dataset._stage.shapes.guessed and spec.shape else None
    return sample is not None and is_itemised(sample[key]) and len({item.shape for item in sample[key]}) > 1


def sizing_stream(dataset: Dataset, streams: list[Stream]) -> str | None:
    """The stream with `defines_mb_size`, among `streams` or else among those that CTF files were read as."""
    sources = (column for stage in walk(dataset._stage) for _, column in stage.dependencies.columns)
    streams = streams or [
        stream for source in sources if isinstance(source, StreamColumns) for stream in source.streams
    ]
    names = sorted({stream.name for stream in streams if stream.defines_mb_size})
    if len(names) > 1:
        raise ArgumentError(f"Only one stream can have defines_mb_size, but {names} do.")
    return names[0] if names else None
