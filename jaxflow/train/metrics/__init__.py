"""Metrics to give to `Trainer`, or to use by themselves. They are immutable, and their methods are pure.

Examples:
    >>> metric = jf.metrics.Accuracy()
    >>> state = metric.update(metric.init(), jnp.array([[2.0, 1.0], [0.0, 3.0]]), jnp.array([0, 0]))
    >>> float(metric.result(state))
    0.5
"""

from jaxflow.train.metrics.auc import AUC
from jaxflow.train.metrics.classification import (
    Accuracy,
    ConfusionMatrix,
    ErrorRate,
    F1Score,
    MeanIoU,
    Precision,
    Recall,
    TopKAccuracy,
)
from jaxflow.train.metrics.metric import Mean, Metric
from jaxflow.train.metrics.perplexity import Perplexity
from jaxflow.train.metrics.regression import MeanAbsoluteError, R2Score, RootMeanSquaredError

__all__ = [
    "AUC",
    "Accuracy",
    "ConfusionMatrix",
    "ErrorRate",
    "F1Score",
    "Mean",
    "MeanAbsoluteError",
    "MeanIoU",
    "Metric",
    "Perplexity",
    "Precision",
    "R2Score",
    "Recall",
    "RootMeanSquaredError",
    "TopKAccuracy",
]
