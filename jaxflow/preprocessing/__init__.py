"""Transforms that are fitted to data, with Keras's names and results.

`adapt` returns the fitted value and leaves the original as it was.

Examples:
    >>> scale = jf.preprocessing.Normalization().adapt([[1.0], [3.0]])
    >>> scale([[5.0]]).tolist()
    [[3.0]]
"""

from jaxflow.preprocessing.discretization import Discretization
from jaxflow.preprocessing.lookup import IntegerLookup, StringLookup
from jaxflow.preprocessing.normalization import Normalization
from jaxflow.preprocessing.sequences import pad_sequences, timeseries_dataset_from_array
from jaxflow.preprocessing.stored import load
from jaxflow.preprocessing.text import TextVectorization

__all__ = [
    "Discretization",
    "IntegerLookup",
    "Normalization",
    "StringLookup",
    "TextVectorization",
    "load",
    "pad_sequences",
    "timeseries_dataset_from_array",
]
