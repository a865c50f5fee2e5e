"""A run's place in its data, as arrays of a checkpoint."""

import json

import numpy as np

from jaxflow.core.nesting import parse_json
from jaxflow.train.aliases import Array
from jaxflow.train.state import DataPosition


def position_arrays(position: DataPosition) -> dict[str, np.ndarray]:
    # Not metadata, since buffered elements can outgrow the 100 MB that safetensors allows that.
    saved = {"pass": position.pass_number, "feed": position.feed, "counts_passes": position.counts_passes}
    text = json.dumps(saved).encode()
    return {
        "position.json": np.frombuffer(text, np.uint8),
        "position.buffer": np.frombuffer(position.buffer, np.uint8),
    }


def saved_position(arrays: dict[str, Array], recount: bool = False) -> DataPosition | None:
    if "position.json" not in arrays:
        return None
    saved = parse_json(arrays["position.json"].tobytes(), "A checkpoint's position")
    buffer = arrays.get("position.buffer")
    return DataPosition(saved["pass"], saved["feed"], buffer, recount, saved.get("counts_passes", False))
