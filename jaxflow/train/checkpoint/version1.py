"""Reading checkpoints of version 1."""

import json

import numpy as np

from jaxflow.train.checkpoint.backend import Snapshot


def upgraded(snapshot: Snapshot) -> Snapshot:
    """`snapshot` with its position in the data among the arrays. Version 1 had it in the info."""
    if (position := snapshot.info.get("position")) is None:
        return snapshot
    text = np.frombuffer(json.dumps(position).encode(), np.uint8)
    return snapshot._replace(arrays=snapshot.arrays | {"position.json": text})
