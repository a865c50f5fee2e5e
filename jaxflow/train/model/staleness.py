"""Noticing that compiled code is out of date, because a variable that the user's functions read has changed."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jaxflow.core.captured import Captured
from jaxflow.core.columns import array_fingerprint
from jaxflow.core.errors import TraceError
from jaxflow.core.fingerprint import digest, host_array, jaxpr_digest
from jaxflow.train.aliases import Batch, Outputs, PyTree, Shapes, TreeDef

# Traces a step on the shapes of its arguments.
Trace = Callable[..., jax.stages.Traced]


class _FirstTrace(NamedTuple):
    captured: Captured
    shapes: Shapes
    digest: str


class Watch:
    """Remembers, for each kind of model, what a step's `functions` and the model's own read when first traced.

    `trace_afresh` must not be served from a cache.
    """

    def __init__(self, functions: Sequence[object], trace_afresh: Trace) -> None:
        self._functions, self._trace_afresh = tuple(functions), trace_afresh
        self._first: dict[TreeDef, _FirstTrace] = {}

    def trace(self, trace: Trace, *shapes: Shapes) -> jax.stages.Traced:
        """`trace(*shapes)`, if that is still what the functions compute."""
        kind = jax.tree.structure(_models(shapes))
        if kind in self._first:
            self.check(*shapes)
            return trace(*shapes)
        traced, self._first[kind] = self._traced(trace, shapes)
        return traced

    def check(self, *arguments: PyTree) -> None:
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

    def _traced(self, trace: Trace, shapes: Shapes) -> tuple[jax.stages.Traced, _FirstTrace]:
        captured = _capture(shapes, self._functions)
        with captured.running():
            traced = trace(*shapes)
        constants = [
            array_fingerprint(host_array(c)) for c in traced.jaxpr.consts if not isinstance(c, jax.Ref)
        ]
        return traced, _FirstTrace(captured, shapes, digest(jaxpr_digest(traced.jaxpr.jaxpr), constants))


class _Inference:
    """The compiled call of one kind of model, made anew when a variable that it reads has changed."""

    captured: Captured | None = None

    def current(self, model: PyTree) -> Callable[[PyTree, Batch], Outputs]:
        def call(model: PyTree, x: Batch) -> Outputs:
            captured.check("The model")
            with captured.running():
                return model(x)

        if self.captured is None or self.captured.changed():
            self.captured = captured = _capture(model)
            self.call = jax.jit(call)
        return self.call


_inference_of_kind = functools.lru_cache(64)(lambda structure: _Inference())


def inference(model: PyTree) -> Callable[[PyTree, Batch], Outputs]:
    """`model(x)` as a compiled function of the two, which later calls with such a model share."""
    return _inference_of_kind(jax.tree.structure(model)).current(model)


def _capture(tree: PyTree, functions: Sequence[object] = ()) -> Captured:
    """What `functions` and the models in `tree` read. The built-in metrics and models read nothing."""
    found = [*functions, *(each for model in _models(tree) for each in model._user_functions())]
    users = (each for each in found if not str(getattr(each, "__module__", "")).startswith("jaxflow."))
    return Captured(tuple(users))  # type: ignore[arg-type]


def _models(tree: PyTree) -> list[PyTree]:
    def is_model(node: PyTree) -> bool:
        return hasattr(type(node), "_user_functions")

    return list(filter(is_model, jax.tree.leaves(tree, is_leaf=is_model)))
