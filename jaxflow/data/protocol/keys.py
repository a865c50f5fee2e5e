"""How a random stage gets its key."""

import uuid
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from jaxflow.core.counter import Counter
from jaxflow.core.device import is_traced
from jaxflow.core.keys import Key, Seed, fold, mix, seed_words, word
from jaxflow.core.pytree import pytree, static


@dataclass
class Token:
    """Tells separate random stages apart. All tokens compare equal, so they cause no recompilation."""

    identity: int = field(default_factory=lambda: uuid.uuid4().int, compare=False)
    bare_reads: int = field(default=0, compare=False)

    def __hash__(self) -> int:
        return 0


@dataclass(frozen=True)
class Randomness:
    """The random stages up to and including one stage."""

    depth: int = 0  # how many follow one another
    salt: tuple[int, ...] = ()  # the shards taken, so that each draws afresh
    random: bool = False  # the elements or their order depend on the seed and epoch
    stable: bool = True  # every seed gives the same elements, if in another order
    draws: tuple[tuple[Token, Hashable], ...] = ()  # equal signatures draw alike; None is seeded

    @classmethod
    def of(cls, inputs: Sequence["Randomness"]) -> "Randomness":
        """That of a stage that does not draw, and whose elements may depend on its inputs' order."""
        random = any(each.random for each in inputs)
        salt = tuple(number for each in inputs for number in each.salt)
        draws = tuple(draw for each in inputs for draw in each.draws)
        return cls(max((each.depth for each in inputs), default=0), salt, random, not random, draws)

    def beneath(self, label: Hashable) -> "Randomness":
        """As seen by a stage that folds this input's key with `label`."""
        return replace(self, draws=tuple((token, mark and (label, mark)) for token, mark in self.draws))

    def drawing(self, draw: "Draw", kind: str, stable: bool = False) -> "Randomness":
        """With one more random stage."""
        signature = None if draw.is_seeded else (kind, self.depth + 1, self.salt)
        return Randomness(self.depth + 1, self.salt, True, stable, (*self.draws, (draw.token, signature)))


@pytree
class Draw:
    """A random stage's own seed: fixed, traced, or absent."""

    traced: Key | None
    fixed: tuple[int, int] | None = static()
    token: Token = static()

    @classmethod
    def of(cls, seed: Seed | None) -> "Draw":
        words = None if seed is None else seed_words(seed)
        if words is None or is_traced(words):
            return cls(words, None, Token())
        return cls(None, (int(words[0]), int(words[1])), Token())

    def __str__(self) -> str:
        if self.fixed is None:
            return "seed=None" if self.traced is None else "seed=traced"
        return f"seed={self.fixed[0] << 32 | self.fixed[1]}"

    @property
    def is_seeded(self) -> bool:
        return self.fixed is not None or self.traced is not None

    def own_key(self, kind: str) -> Key:
        """A key that depends on this seed alone."""
        return fold((word("jaxflow"), word(kind)), *(self.traced or self.fixed or (0, 0)))

    def key(self, run: Key, kind: str, at: Randomness) -> Key:
        """The key of the stage whose randomness is `at`."""
        return branch(run, *self.own_key(kind), int(self.is_seeded), at.depth, *at.salt)


def branch(key: Key, *labels: object) -> Key:
    """Like `fold`, but with constant labels it adds one fold to a program, not one for each."""
    high, low = fold((word("jaxflow"), word("branch")), *labels)
    return fold((key[0] ^ high, key[1] ^ low), 0)


def at_position(key: Key, label: str, position: Counter) -> Key:
    """A key for each pass, element or inner dataset."""
    return fold((key[0], key[1] ^ word(label) ^ mix(position[0])), position[1])
