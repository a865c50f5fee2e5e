"""A model, and what a step does with it: score it, differentiate it and update it."""

# Pickled models name their classes by this path.
from jaxflow.train.model.model import Model, _Stateless  # noqa: F401
