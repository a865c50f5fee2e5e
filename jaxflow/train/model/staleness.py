"""Noticing that a compiled step is out of date, because a variable that the user's functions read has changed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxflow.core.captured import Captured
from jaxflow.core.columns import array_fingerprint
from jaxflow.core.errors import TraceError
from jaxflow.core.fingerprint import digest, host_array, jaxpr_digest
from jaxflow.train.model.model import Model

# Traces a step on the shapes of its arguments.
Trace = Callable[..., jax.stages.Traced]


@dataclass
class _FirstTrace:
    captured: Captured
    shapes: tuple[Any, ...]
    digest: str


class Watch:
    """Remembers, for each kind of model, what a step's `functions` and the model's own read when first traced.

    `trace_afresh` must not be served from a cache.
    """

    def __init__(self, functions: Sequence[Any], trace_afresh: Trace) -> None:
        self._functions, self._trace_afresh = tuple(functions), trace_afresh
        self._first: dict[Any, _FirstTrace] = {}

    def trace(self, trace: Trace, *shapes: Any) -> jax.stages.Traced:
        """`trace(*shapes)`, if that is still what the functions compute."""
        models = _models(shapes)
        kind = jax.tree.structure(models)
        if kind in self._first:
            self.check(*shapes)
            return trace(*shapes)
        traced, self._first[kind] = self._traced(trace, shapes)
        return traced

    def check(self, *arguments: Any) -> None:
        """Raise if the step that was compiled for the models among `arguments` is out of date."""
        kind = jax.tree.structure(_models(arguments))
        first = self._first.get(kind)
        if first is None or (name := first.captured.changed()) is None:
            return
        # Many changes do no harm, as when `model = run.model` rebinds a name that lends only its function.
        _, now = self._traced(self._trace_afresh, first.shapes)
        if now.digest != first.digest:
            raise TraceError(
                f"The loss, metrics, model or step reads `{name.strip()}`, which has changed since the step was "
                "compiled with its old value.\n"
                "    make a new Trainer after the change, or to vary a value during a run, compute it from an "
                "objective's `step` or keep it in the state"
            )
        self._first[kind] = now

    def _traced(self, trace: Trace, shapes: tuple[Any, ...]) -> tuple[jax.stages.Traced, _FirstTrace]:
        of_models = (each for model in _models(shapes) for each in model._user_functions())
        captured = capture([*self._functions, *of_models])
        with captured.running():
            traced = trace(*shapes)
        constants = [
            array_fingerprint(host_array(c)) for c in traced.jaxpr.consts if not isinstance(c, jax.Ref)
        ]
        return traced, _FirstTrace(captured, shapes, digest(jaxpr_digest(traced.jaxpr.jaxpr), constants))


def capture(functions: Any) -> Captured:
    """What a list of functions and callable objects reads. The built-in metrics and models read nothing."""
    users = (each for each in functions if not str(getattr(each, "__module__", "")).startswith("jaxflow."))
    return Captured(tuple(users))  # type: ignore[arg-type]


def _models(tree: Any) -> list[Model]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Model))
    return [node for node in nodes if isinstance(node, Model)]
