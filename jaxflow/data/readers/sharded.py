"""`iterate(sharding=)`: the feed of a training run, a batch at a time."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding

from jaxflow.core.aliases import Array, Element
from jaxflow.core.errors import ArgumentError, shown
from jaxflow.core.keys import Key
from jaxflow.data.options import Settings
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.readers.chunks import Chunk, Chunks
from jaxflow.data.readers.feed import Batches, Feeder
from jaxflow.data.readers.placing import Place, fitted, place_of
from jaxflow.data.readers.python import DatasetIterator, elements_in_a_chunk

_MOST_BATCHES = 16


class ShardedIterator(DatasetIterator):
    """Reading threads only transfer. The last maps may hold collectives, so they run when a chunk is taken."""

    def __init__(
        self, stage: Stage, settings: Settings, key: Key, sharding: "Sharding | Mesh | jax.Device"
    ) -> None:
        self._sharding = _checked(sharding)
        super().__init__(stage, settings, key, numpy=False)

    def _chunks_on(self, host: bool) -> Chunks:
        steps = elements_in_a_chunk(self._stage, self._settings, _MOST_BATCHES, host)
        self._feeder = Feeder(self._stage, self._settings, steps, place_of(self._sharding))
        return self._feeder.chunks(host)

    def _elements(self, chunk: Chunk) -> list[Element]:
        with jax.transfer_guard_host_to_device("allow"), jax.transfer_guard_device_to_device("allow"):
            batches = [
                _batch(segment.batches, np.int32(index))
                for segment in self._feeder.segments(chunk)
                for index in range(segment.start, segment.stop)
            ]
        if not isinstance(sharding := self._sharding, NamedSharding):
            return jax.device_put(batches, sharding)
        # On the caller's own mesh, whose axes may be explicit.
        return jax.device_put(batches, jax.tree.map(lambda leaf: fitted(sharding, leaf.shape), batches))


@jax.jit
def _batch(batches: Batches, index: Array) -> Element:
    return batches.at(index)


def _checked(sharding: "Sharding | Mesh | jax.Device") -> Place:
    if isinstance(sharding, Mesh) and not sharding.empty:
        return NamedSharding(sharding, jax.sharding.PartitionSpec(sharding.axis_names[0]))
    if isinstance(sharding, jax.Device) or isinstance(getattr(sharding, "mesh", None), Mesh):
        return sharding
    if (
        isinstance(sharding, Sharding)
        and not isinstance(sharding, NamedSharding)
        and sharding.num_devices == 1
    ):
        return next(iter(sharding.device_set))
    raise ArgumentError(
        f"iterate()'s sharding must be a NamedSharding on real devices, a Mesh or a device, not {shown(sharding)}.\n"
        '    write:  iterate(sharding=NamedSharding(mesh, PartitionSpec("data")))'
    )
