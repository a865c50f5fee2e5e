"""How long a run is, and where its epochs end."""

from typing import NamedTuple

from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError

MOST_STEPS = 2**31 - 1


class Span(NamedTuple):
    """The checked arguments of `fit`. One of `epochs` and `steps` is None."""

    epochs: int | None
    steps: int | None
    steps_per_epoch: int | None
    validate_every: int | None

    @classmethod
    def of(
        cls, epochs: int | None, steps: int | None, steps_per_epoch: int | None, validate_every: int | None
    ) -> "Span":
        if steps is not None and epochs is not None:
            raise ArgumentError("Give either epochs or steps: each is the length of the whole run.")
        if steps_per_epoch is not None and (steps is not None or validate_every is not None):
            raise ArgumentError(
                "steps_per_epoch goes with epochs alone, not with steps or validate_every.\n"
                f"    write:  steps=..., validate_every={steps_per_epoch}"
            )
        if steps is None:
            epochs = 1 if epochs is None else integer(epochs, "epochs", 0)
        elif (steps := integer(steps, "steps", 0)) > MOST_STEPS:
            raise ArgumentError(f"A run takes at most {MOST_STEPS:,} steps, not {steps:,}.")
        return cls(
            epochs,
            steps,
            optional_count(steps_per_epoch, "steps_per_epoch"),
            optional_count(validate_every, "validate_every"),
        )

    @property
    def crosses_passes(self) -> bool:
        """Whether an epoch carries on into the next pass."""
        return bool(self.steps_per_epoch or self.validate_every)

    def limit(self, step: int, taken: int) -> int | None:
        """The most steps in the epoch under way, which has `taken` of the run's `step` steps so far."""
        ahead = [] if self.steps is None else [max(self.steps - step, 0)]
        if every := self.validate_every:
            ahead.append(-step % every if taken else every - step % every)
        return taken + min(ahead) if ahead else self.steps_per_epoch

    def title(self, epoch: int, step: int, counts_passes: bool) -> str:
        """The name of the epoch that ends at `step`, or at an unknown one if that is 0."""
        if not counts_passes:
            return f"epoch {epoch + 1}/{self.epochs}"
        return f"epoch {epoch + 1}" + (f" to step {step}/{self.steps or '?'}" if step else "")


def optional_count(value: int | None, name: str) -> int | None:
    return None if value is None else integer(value, name, 1)
