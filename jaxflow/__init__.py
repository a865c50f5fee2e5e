"""The data pipeline and training loop for JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxflow.core.errors import (
    ArgumentError,
    DataError,
    Error,
    FileError,
    FormatError,
    MissingExtraError,
    MissingFileError,
    OutOfRangeError,
    RecordError,
    StateError,
    TraceError,
    UsageError,
)
from jaxflow.core.padding import Masked, Padded
from jaxflow.core.ragged import Ragged
from jaxflow.core.source import Source
from jaxflow.core.spec import Spec

if TYPE_CHECKING:
    from jaxflow import datasets, image, io, models, preprocessing, testing, text
    from jaxflow.data.dataset import Dataset
    from jaxflow.data.options import AUTOTUNE, Options
    from jaxflow.data.protocol.extent import INFINITE, UNKNOWN
    from jaxflow.graph.function import Function, trace
    from jaxflow.graph.graphdef import load_graphdef
    from jaxflow.graph.saving import load, save
    from jaxflow.minibatch.source import MinibatchSource
    from jaxflow.train import callbacks, metrics
    from jaxflow.train.checkpoint.checkpoint import Checkpoint
    from jaxflow.train.loop import loop
    from jaxflow.train.model.model import Model
    from jaxflow.train.run.splitting import fsdp
    from jaxflow.train.scoring.weights import Weighted
    from jaxflow.train.sweep import sweep
    from jaxflow.train.trainer import Trainer

__version__ = "0.2.0"

# Loaded on first use, so that importing jaxflow costs almost nothing.
_MODULES = {
    "callbacks": "train.callbacks",
    "datasets": "datasets",
    "image": "image",
    "io": "io",
    "metrics": "train.metrics",
    "models": "models",
    "preprocessing": "preprocessing",
    "testing": "testing",
    "text": "text",
}
_HOMES = {
    "AUTOTUNE": "data.options",
    "Checkpoint": "train.checkpoint.checkpoint",
    "Dataset": "data.dataset",
    "Function": "graph.function",
    "INFINITE": "data.protocol.extent",
    "MinibatchSource": "minibatch.source",
    "Model": "train.model.model",
    "Options": "data.options",
    "Trainer": "train.trainer",
    "UNKNOWN": "data.protocol.extent",
    "Weighted": "train.scoring.weights",
    "fsdp": "train.run.splitting",
    "load": "graph.saving",
    "load_graphdef": "graph.graphdef",
    "loop": "train.loop",
    "save": "graph.saving",
    "sweep": "train.sweep",
    "trace": "graph.function",
}

__all__ = [
    "AUTOTUNE",
    "INFINITE",
    "UNKNOWN",
    "ArgumentError",
    "Checkpoint",
    "DataError",
    "Dataset",
    "Error",
    "FileError",
    "FormatError",
    "Function",
    "Masked",
    "MinibatchSource",
    "MissingExtraError",
    "MissingFileError",
    "Model",
    "Options",
    "OutOfRangeError",
    "Padded",
    "Ragged",
    "RecordError",
    "Source",
    "Spec",
    "StateError",
    "TraceError",
    "Trainer",
    "UsageError",
    "Weighted",
    "callbacks",
    "datasets",
    "fsdp",
    "image",
    "io",
    "load",
    "load_graphdef",
    "loop",
    "metrics",
    "models",
    "preprocessing",
    "save",
    "sweep",
    "testing",
    "text",
    "trace",
]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        value = importlib.import_module(f"jaxflow.{_MODULES[name]}")
    elif name in _HOMES:
        value = getattr(importlib.import_module(f"jaxflow.{_HOMES[name]}"), name)
    else:
        raise AttributeError(f"module 'jaxflow' has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
