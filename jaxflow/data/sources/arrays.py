"""Where a pipeline of device data starts."""

import math
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.fusion import unfused
from jaxflow.core.keys import Key
from jaxflow.core.spec import Spec, spec_bytes, spec_of
from jaxflow.data.protocol.stage import Stage, pytree, static

_WIDE_ROW = 64


class Source(Stage):
    """A stage whose address is the row number."""

    @cached_property
    def reach(self) -> int:
        return self.length

    @cached_property
    def footprint(self) -> int:
        return spec_bytes(self.layout(0))

    def describe(self) -> str:
        return f"{self.name}({self.length} rows)"

    def locate(self, engine: Engine, key: Key, indices: Any) -> Any:
        return indices


@pytree
class Range(Source):
    values: range = static()
    dtype: np.dtype = static()

    name = "range"

    def describe(self) -> str:
        return f"range({self.values.start}, {self.values.stop}, {self.values.step})"

    @cached_property
    def length(self) -> int:
        return len(self.values)

    def layout(self, form: int) -> Any:
        return Spec((), self.dtype)

    def fetch(self, address: Any, form: int) -> Any:
        # The step may not fit the dtype, but every value does, so wrapping around cancels out.
        start, step = np.array([self.values.start % 2**64, self.values.step % 2**64], np.uint64).astype(
            self.dtype
        )
        return start + address.astype(self.dtype) * step

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        return self.fetch(addresses, 0)


@pytree
class Slices(Source):
    arrays: Any

    name = "from_tensor_slices"

    @cached_property
    def length(self) -> int:
        return int(jax.tree.leaves(self.arrays)[0].shape[0])

    def layout(self, form: int) -> Any:
        return jax.tree.map(lambda array: Spec(array.shape[1:], array.dtype), self.arrays)

    def fetch(self, address: Any, form: int) -> Any:
        def row_of(array: Any) -> Any:
            width = math.prod(array.shape[1:])
            if width < _WIDE_ROW or jax.default_backend() != "cpu":
                return jnp.take(array, address, axis=0, mode="clip")
            # A CPU gathers flat rows several times as fast, provided that no map is fused into the copy.
            row = unfused(lambda: jnp.take(array.reshape(len(array), width), address, axis=0, mode="clip"))
            return row.reshape(array.shape[1:])

        return jax.tree.map(row_of, self.arrays)

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        return engine.take(jax.device_get(self.arrays), addresses)


@pytree
class Constant(Source):
    element: Any

    name = "from_tensors"
    length = 1
    footprint = 0

    def describe(self) -> str:
        return "from_tensors()"

    def layout(self, form: int) -> Any:
        return jax.tree.map(spec_of, self.element)

    def fetch(self, address: Any, form: int) -> Any:
        return self.element

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        element = jax.device_get(self.element)
        return jax.tree.map(lambda array: np.broadcast_to(array, (len(addresses), *array.shape)), element)
