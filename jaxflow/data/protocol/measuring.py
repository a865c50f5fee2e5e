"""Learning how long sequences are without reading them, so that padding and packing can be planned."""

from collections.abc import Callable

import numpy as np

from jaxflow.core.aliases import Address

Measure = Callable[[Address], np.ndarray]  # the length at each of some host addresses


def measure_of(holder: object, leaf: int) -> Measure | None:
    """How to measure one leaf of the elements of a stage or a column. One that can tell has a method `measure`."""
    return getattr(holder, "measure", lambda _: None)(leaf)
