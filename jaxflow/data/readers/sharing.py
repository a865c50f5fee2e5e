"""Which stages keep several processes from each reading only its share of the records."""

import warnings

import jax
import numpy as np

from jaxflow.data.functions.deferred import Deferred, deferred
from jaxflow.data.protocol.host_stream import HostStream
from jaxflow.data.protocol.stage import Stage, walk


def unshared(stage: Stage, raw: Deferred | None = None) -> dict[Stage, str]:
    """The stages that every process runs on all records, as it does those before them, and why."""
    if not stage.traits.host_reason or not stage.extent.length:
        return {}
    # With no mesh at hand, this much is sure: a size that the processes do not divide is whole in each.
    raw = raw or deferred(stage, own_rows=lambda size: np.arange(size if size % jax.process_count() else 0))
    ordering = {
        each: "it reads records to learn which come next"
        for each in walk(stage)
        if each.traits.host_reason
        and getattr(each, "reads_to_order", each.traits.inspects or isinstance(each, HostStream))
    }
    return ordering | {each: why for each, why in raw.unshared if each not in ordering}


def warn_if_unshared(stage: Stage, raw: Deferred) -> None:
    if causes := unshared(stage, raw):
        listed = "".join(f"\n    {each.describe()}: {why}" for each, why in causes.items())
        warnings.warn(
            f"Every process reads all of this dataset's records, and not just its share, because of:{listed}\n"
            "The results are right. To divide the work, cache(filename) what must be read in order, put "
            "host_map() before batch(), give padded_batch() a width, and use a batch size that the devices divide.",
            stacklevel=2,
        )
