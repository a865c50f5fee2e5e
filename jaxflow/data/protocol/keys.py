"""How a random stage gets its key."""

import uuid
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax

from jaxflow.core.counter import Counter
from jaxflow.core.device import is_traced
from jaxflow.core.keys import Key, fold, mix, seed_words, word
from jaxflow.data.protocol.stage import Stage, pytree, static


@dataclass
class Token:
    """Tells separate random stages apart. All tokens compare equal, so they cause no recompilation."""

    identity: int = field(default_factory=lambda: uuid.uuid4().int, compare=False)
    bare_reads: int = field(default=0, compare=False)

    def __hash__(self) -> int:
        return 0


@pytree
class Draw:
    """A random stage's own seed: fixed, traced, or absent."""

    traced: Any
    fixed: tuple[int, int] | None = static()
    token: Token = static()

    @classmethod
    def of(cls, seed: Any) -> "Draw":
        words = None if seed is None else seed_words(seed)
        if words is None or is_traced(words):
            return cls(words, None, Token())
        return cls(None, (int(words[0]), int(words[1])), Token())

    def __str__(self) -> str:
        if self.fixed is None:
            return "seed=None" if self.traced is None else "seed=traced"
        return f"seed={self.fixed[0] << 32 | self.fixed[1]}"

    def own_key(self, kind: str) -> Key:
        """A key that depends on this seed alone."""
        return fold((word("jaxflow"), word(kind)), *(self.traced or self.fixed or (0, 0)))

    def key(self, run: Key, kind: str, depth: int, salt: tuple[int, ...]) -> Key:
        seeded = self.fixed is not None or self.traced is not None
        return branch(run, *self.own_key(kind), int(seeded), depth, *salt)


def branch(key: Key, *labels: Any) -> Key:
    """Like `fold`, but with constant labels it adds one fold to a program, not one for each."""
    high, low = fold((word("jaxflow"), word("branch")), *labels)
    return fold((key[0] ^ high, key[1] ^ low), 0)


def at_position(key: Key, label: str, position: Counter) -> Key:
    """A key for each pass, element or inner dataset."""
    return fold((key[0], key[1] ^ word(label) ^ mix(position[0])), position[1])


def beneath(label: Any, draws: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """The draws of an input whose key a stage folds with `label`."""
    return [(token, signature and (label, signature)) for token, signature in draws]


class Drawing(Stage):
    """A stage that draws from its `draw` field, unless that is None."""

    draw: Any

    @property
    def drawing(self) -> bool:
        return self.draw is not None

    @cached_property
    def depth(self) -> int:
        return max(stage.depth for stage in self.inputs) + self.drawing

    @cached_property
    def random(self) -> bool:
        return self.drawing or any(stage.random for stage in self.inputs)

    def stage_key(self, run: Key) -> Key:
        return self.draw.key(run, self.name, self.depth, self.salt)

    def draws(self) -> list[tuple[Any, Any]]:
        if not self.drawing:
            return super().draws()
        unseeded = self.draw.fixed is None and not jax.tree.leaves(self.draw)
        return [*super().draws(), (self.draw.token, (self.name, self.depth, self.salt) if unseeded else None)]
