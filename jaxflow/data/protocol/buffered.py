"""Addresses that hold their elements, for stages that have already computed them."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.aliases import Address, Array, Block, Element, ElementSpec, TreeDef
from jaxflow.core.blocks import block_bytes, column_of, is_itemised, join, take_rows
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import RecordError, UsageError
from jaxflow.core.pytree import pytree
from jaxflow.data.protocol.shapes import MAX_BRANCHES
from jaxflow.data.protocol.stage import Stage, variant_at

# A row in a long-lived buffer keeps its whole block alive. Above this size it is copied out.
_LARGE_ROW_BYTES = 2**12


@pytree
class Buffered:
    """On the device: `slots` has room for an element of each variant, and `variant` says which is in use."""

    variant: Array
    slots: dict[int, Element]


@dataclass(frozen=True, eq=False)
class BufferedBlock:
    """A block's columns. A restored one has no `structure`, and a record that failed is one row with an `error`.

    A stream that puts off reading gives a subclass with no columns, and fetches its rows itself.
    """

    columns: Sequence[np.ndarray]
    structure: TreeDef = None
    error: RecordError | None = None

    @classmethod
    def of(cls, block: Block | RecordError | None) -> "BufferedBlock | None":
        if isinstance(block, RecordError):
            return cls((), None, block)
        return block if isinstance(block, BufferedBlock | None) else cls(*jax.tree.flatten(block))

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 1

    def row(self, index: int) -> list[np.ndarray]:
        """The leaves of one element."""
        return [column[index] for column in self.columns]

    @cached_property
    def nbytes(self) -> int:
        return block_bytes(self.columns)


@pytree
class BlockRows:
    """On the host: element `i` is row `rows[i]` of `blocks[i]`, which is a `BufferedBlock`."""

    blocks: np.ndarray
    rows: np.ndarray

    @classmethod
    def blank(cls, size: int) -> "BlockRows":
        return cls(np.empty(size, object), np.zeros(size, np.int64))

    @classmethod
    def of(cls, block: Block | None, size: int) -> "BlockRows":
        """`size` addresses, the first of which are the rows of `block`."""
        addresses = cls.blank(size)
        if kept := BufferedBlock.of(block):
            addresses.put(0, kept, 0, len(kept))
        return addresses

    def put(self, at: int, block: BufferedBlock, first: int, count: int) -> None:
        self.blocks[at : at + count].fill(block)
        self.rows[at : at + count] = np.arange(first, first + count)

    def runs(self) -> list[tuple[BufferedBlock, slice]]:
        """Each stretch of addresses that lies in one block."""
        blocks = self.blocks.reshape(-1)
        edges = [0, *(np.flatnonzero(blocks[1:] != blocks[:-1]) + 1).tolist(), len(blocks)]
        return [(blocks[start], slice(start, stop)) for start, stop in itertools.pairwise(edges) if stop]

    def columns(self) -> list[np.ndarray]:
        """The columns of these elements. A record that failed raises now, after those before it were delivered."""
        runs = self.runs()
        for block, _ in runs:
            if block.error:
                raise block.error
        if len(runs) > 1 + len(self.rows) // 8:  # Scattered, as after a shuffle.
            pairs = zip(self.blocks, self.rows.tolist(), strict=True)
            rows = [[column[row] for column in block.columns] for block, row in pairs]
            return [column_of(items) for items in zip(*rows, strict=True)]
        columns = join([take_rows(list(block.columns), _sliced(self.rows[span])) for block, span in runs])
        return [
            column_of(each) if isinstance(each, np.ndarray) and is_itemised(each) else each
            for each in columns
        ]


def _sliced(rows: np.ndarray) -> np.ndarray | slice:
    """Consecutive rows as a slice, which takes them without a copy."""
    return slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows


def gather(stage: Stage, addresses: BlockRows) -> Block:
    """The block of the elements of `stage` that these addresses hold."""
    columns, structure = addresses.columns(), addresses.blocks[0].structure
    return (jax.tree.structure(stage.spec) if structure is None else structure).unflatten(columns)


def _holds_rows(node: object) -> bool:
    return isinstance(node, BlockRows)


def buffered_bytes(addresses: Address) -> int:
    """The memory that host addresses keep alive."""
    nodes = [node for node in jax.tree.leaves(addresses, is_leaf=_holds_rows) if _holds_rows(node)]
    blocks = {block for node in nodes for block, _ in node.runs() if block is not None}
    return sum(block.nbytes for block in blocks) + sum(leaf.nbytes for leaf in jax.tree.leaves(addresses))


def detached(addresses: Address, singly: bool = False) -> Address:
    """Host addresses that keep no other rows alive or, `singly`, whose large rows do not keep each other alive."""

    def copied(node: BlockRows) -> BlockRows:
        flat = BlockRows(node.blocks.flatten(), node.rows.flatten())
        for block, span in node.runs():
            if block is None or not block.columns:
                continue
            if len(block) == 1 or (singly and block.nbytes < _LARGE_ROW_BYTES * len(block)):
                continue
            step = 1 if singly else span.stop - span.start
            for start in range(span.start, span.stop, step):
                columns = take_rows(block.columns, flat.rows[start : start + step])
                flat.put(start, BufferedBlock(columns, block.structure), 0, step)
        return BlockRows(flat.blocks.reshape(node.rows.shape), flat.rows.reshape(node.rows.shape))

    return jax.tree.map(
        lambda node: copied(node) if _holds_rows(node) else node, addresses, is_leaf=_holds_rows
    )


def fetch_first(stage: Stage, engine: HostEngine, addresses: Address, count: Array) -> Block | None:
    """The elements at the first `count` addresses, if there are any."""
    return stage.fetch_block(engine, take_rows(addresses, slice(int(count)))) if count else None


def branches(stage: Stage) -> list[int]:
    """The variants that a compiled program must be ready for."""
    if stage.shapes.open and stage.shapes.count > MAX_BRANCHES:
        raise UsageError(
            f"After {stage.describe()}, elements may come in {stage.shapes.count} shapes, too many for one "
            "compiled program. Batch with drop_remainder=True or pad_remainder=True."
        )
    return list(stage.shapes.possible)


def for_each(stage: Stage, addresses: Address, compute: Callable[[Element], Array]) -> Array:
    """`compute(element)` at each address, traced. Its result must have one shape for all variants."""

    def all_as(variant: int) -> Array:
        return jax.vmap(lambda address: compute(stage.fetch(address, variant)))(addresses)

    first, *others = branches(stage)
    results = all_as(first)
    if others:
        variants = jax.vmap(stage.variant_of)(addresses)
    for variant in others:
        results = jax.lax.cond(
            (variants == variant).any(),
            lambda results, variant=variant: Engine().where(variants == variant, all_as(variant), results),
            lambda results: results,
            results,
        )
    return results


def zeros(spec: ElementSpec, *leading: int) -> Element:
    return jax.tree.map(lambda leaf: jnp.zeros((*leading, *leaf.shape), leaf.dtype), spec)


def blank_buffer(engine: Engine, stage: Stage, size: int) -> Buffered | BlockRows:
    """Filler for addresses that hold elements of `stage`."""
    if engine.on_host:
        return BlockRows.blank(size)
    slots = {variant: zeros(stage.variant_spec(variant), size) for variant in branches(stage)}
    return Buffered(jnp.full(size, stage.shapes.usual, np.int32), slots)


def buffer(stage: Stage, addresses: Address, into: Mapping[int, int]) -> Buffered:
    """Fetch the elements of `stage` into device addresses of their own. `into` renumbers the variants."""
    variants = jax.vmap(lambda address: variant_at(stage, address))(addresses)
    slots: dict[int, Element] = {}
    for variant, slot in into.items():
        elements = jax.vmap(lambda address, variant=variant: stage.fetch(address, variant))(addresses)
        slots[slot] = (
            Engine().where(variants == variant, elements, slots[slot]) if slot in slots else elements
        )
    return Buffered(renumber(variants, into), slots)


def renumber(variant: Array, table: Mapping[int, int]) -> Array:
    return jnp.array([table.get(old, 0) for old in range(max(table) + 1)], np.int32)[variant]
