"""The arguments that `fit`, `loop` and `sweep` share."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax

from jaxflow.core.keys import Seed, seed_words
from jaxflow.train.checkpoint.checkpoint import Checkpoint
from jaxflow.train.hooks import Callback


class Settings(NamedTuple):
    epochs: int | None
    steps: int | None
    validate_every: int | None
    log_every: int | None
    seed: Seed | None
    steps_per_epoch: int | None
    initial_epoch: int | None
    callbacks: Iterable[Callback]
    checkpoint: Checkpoint | None
    steps_per_execution: int | None
    mesh: jax.sharding.Mesh | str | None
    verbose: int | str

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Settings":
        return cls._make(arguments[name] for name in cls._fields)


def seed_number(seed: Seed) -> int:
    high, low = seed_words(seed)
    return int(high) << 32 | int(low)
