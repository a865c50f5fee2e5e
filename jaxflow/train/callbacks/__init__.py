"""Callbacks for `fit`, `evaluate`, `predict` and `loop`, with Keras's names and hooks."""

from jaxflow.train.callbacks.loggers import CSVLogger, TensorBoard
from jaxflow.train.callbacks.monitors import EarlyStopping, ModelCheckpoint, ReduceLROnPlateau, TerminateOnNaN
from jaxflow.train.hooks import Callback

__all__ = [
    "CSVLogger",
    "Callback",
    "EarlyStopping",
    "ModelCheckpoint",
    "ReduceLROnPlateau",
    "TensorBoard",
    "TerminateOnNaN",
]
