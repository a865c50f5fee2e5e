"""Where a pipeline of device data starts."""

import abc
import math
from functools import cached_property

import jax
import numpy as np

from jaxflow.core.aliases import Address, Array, Block, Element, ElementSpec
from jaxflow.core.arguments import integer
from jaxflow.core.device import is_traced, narrow, to_host
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import ArgumentError, UsageError
from jaxflow.core.fusion import unfused_on_cpu
from jaxflow.core.keys import Key
from jaxflow.core.meshes import is_split, take, unsplit
from jaxflow.core.pytree import pytree, static
from jaxflow.core.spec import Spec, size_varies, spec_bytes, spec_of
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.extent import Extent, check_length
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.protocol.traits import Cost

_WIDE_ROW = 64


class RowSource(Stage):
    """A stage whose address is the row number."""

    @abc.abstractmethod
    def row_count(self) -> int: ...

    def describe(self) -> str:
        return f"{self.name}({self.row_count()} rows)"

    @cached_property
    def extent(self) -> Extent:
        return Extent.of([], self.row_count(), self.row_count())

    @cached_property
    def cost(self) -> Cost:
        return Cost(spec_bytes(self.variant_spec(0)), is_guess=size_varies(self.variant_spec(0)))

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        return indices


@pytree
class Range(RowSource):
    values: range = static()
    dtype: np.dtype = static()

    name = "range"

    def describe(self) -> str:
        return f"range({self.values.start}, {self.values.stop}, {self.values.step})"

    def row_count(self) -> int:
        return len(self.values)

    def variant_spec(self, variant: int) -> ElementSpec:
        return Spec((), self.dtype)

    def fetch(self, address: Address, variant: int) -> Element:
        # The step may not fit the dtype, but every value does, so wrapping around cancels out.
        start, step = np.array([self.values.start % 2**64, self.values.step % 2**64], np.uint64).astype(
            self.dtype
        )
        return start + address.astype(self.dtype) * step

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        return self.fetch(addresses, 0)


def range_of(*bounds: int) -> Stage:
    if not 1 <= len(bounds) <= 3:
        raise UsageError("range() takes (stop), (start, stop) or (start, stop, step).")
    if is_traced(bounds):
        raise UsageError("range() needs Python ints.\n    for a traced n, write:  range(most).take(n)")
    numbers = [integer(bound, "An argument of range()") for bound in bounds]
    if numbers[2:] == [0]:
        raise ArgumentError("The step of range() must not be 0.")
    values = range(*numbers)
    dtype = narrow(np.array([values[0], values[-1]] if values else [0]), f"{values}").dtype
    check_length((values[-1] - values[0]) // values.step + 1 if values else 0, f"{values}")
    return Range(values, dtype)


@pytree
class Slices(RowSource):
    arrays: Element

    name = "from_tensor_slices"

    def row_count(self) -> int:
        return int(jax.tree.leaves(self.arrays)[0].shape[0])

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies("arrays", arrays=jax.tree.leaves(self.arrays))

    def variant_spec(self, variant: int) -> ElementSpec:
        return jax.tree.map(lambda array: Spec(array.shape[1:], array.dtype), self.arrays)

    def fetch(self, address: Address, variant: int) -> Element:
        def row_of(array: Array) -> Array:
            width = math.prod(array.shape[1:])
            if width < _WIDE_ROW or is_split(array):
                return take(array, address)
            # A CPU gathers flat rows several times as fast, provided that no map is fused into the copy.
            flat = unfused_on_cpu(
                lambda: take(array.reshape(len(array), width), address),
                lambda: take(array, address).reshape(width),
            )
            return flat.reshape(array.shape[1:])

        return jax.tree.map(row_of, self.arrays)

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        return engine.take(to_host(self.arrays), addresses)


@pytree
class Constant(RowSource):
    element: Element

    name = "from_tensors"
    cost = Cost(0)

    def row_count(self) -> int:
        return 1

    def describe(self) -> str:
        return "from_tensors()"

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies(arrays=jax.tree.leaves(self.element))

    def variant_spec(self, variant: int) -> ElementSpec:
        return jax.tree.map(spec_of, self.element)

    def fetch(self, address: Address, variant: int) -> Element:
        return unsplit(self.element)

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        element = to_host(self.element)
        return jax.tree.map(lambda array: np.broadcast_to(array, (len(addresses), *array.shape)), element)
