"""A stage's `fetch`, without what only decides the order.

Pipelines that differ only in which rows they take, as the folds of a cross-validation do, then have fetches of
one structure, and a training step that is compiled for one serves them all.
"""

from collections.abc import Callable

from jaxflow.core.aliases import Address, Element
from jaxflow.core.pytree import pytree, static
from jaxflow.data.protocol.stage import Stage, Unary

Fetch = Callable[[Address], Element]  # and a pytree


@pytree
class _WholeStage:
    stage: Stage
    variant: int = static()

    def __call__(self, address: Address) -> Element:
        return self.stage.fetch(address, self.variant)


def fetch_of(stage: Stage, variant: int) -> Fetch:
    """A stage whose `fetch` needs less than its whole input has a method `bare_fetch(variant)`."""
    if type(stage).fetch is Unary.fetch:
        return fetch_of(stage.inputs[0], variant)
    return getattr(stage, "bare_fetch", lambda _: None)(variant) or _WholeStage(stage, variant)
