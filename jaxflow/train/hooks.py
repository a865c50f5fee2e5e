"""The base of all callbacks, and the calling of their hooks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from jaxflow.core.errors import UsageError, shown
from jaxflow.core.meshes import context_mesh, using_mesh
from jaxflow.train.aliases import PREFIX, Logs, PyTree, Ranks, State


@dataclass
class Figures:
    """What an epoch's logs will hold: each name with its number of axes."""

    ranks: Ranks
    validation_unknown: bool = False  # any name that starts with `val_` may appear

    def may_gain(self, name: str) -> bool:
        prefixes = [each for each, rank in self.ranks.items() if rank == PREFIX]
        return name.startswith((*prefixes, *["val_"] * self.validation_unknown))


class Host(Protocol):
    """What a callback is attached to."""

    is_leader: bool
    log_every: int | None  # as the caller gave it

    @property
    def step(self) -> int: ...

    def lend_state(self) -> State: ...

    def replace_state(self, state: State) -> None: ...

    def reclaim_state(self) -> None:
        """Called after a hook, which may have kept some of what it was lent."""


@dataclass
class ReadOnlyHost:
    """The host of `evaluate` and `predict`, which change nothing."""

    state: State
    step: int = 0
    is_leader: bool = True
    log_every: int | None = None

    def lend_state(self) -> State:
        return self.state

    def replace_state(self, state: State) -> None:
        raise UsageError("A callback's on_predict hooks cannot change the model, and must return None.")

    def reclaim_state(self) -> None:
        pass


class Callback:
    """The base class for code that runs during `fit`, `evaluate`, `predict` or `loop`. Override the hooks you need.

    An `on_train_*` or `on_epoch_*` hook may return a changed state. Set `self.stop_training = True` to end the
    run. Epochs and batches count from 0.

    A batch hook gets the logs of that step alone, and makes the run wait for each step, so prefer `on_logs` for
    logging. An epoch hook waits once an epoch.

    Examples:
        >>> class HalveRate(jf.callbacks.Callback):
        ...     def on_epoch_end(self, epoch, logs):
        ...         return self.state.replace(lr_scale=self.state.lr_scale / 2)
    """

    stop_training = False
    _host: Host | None = None
    _halts = False
    _log_every: int | None = None  # the step logs that it needs, even if the run is given no `log_every`
    _writes_files = False

    @property
    def state(self) -> State:
        """The current state. What you keep of it stays valid, and only that takes memory. Do not donate it."""
        return self._attached().lend_state()

    @property
    def model(self) -> PyTree:
        """The current model, as validation sees it."""
        state = self.state
        return getattr(state, "eval_model", getattr(state, "model", state))

    @property
    def step(self) -> int:
        """The number of training steps taken so far."""
        return self._attached().step

    def get_state(self) -> PyTree:
        """Return what a checkpoint should save of this callback: JSON values and arrays, in dicts, lists and tuples."""
        return None

    def set_state(self, state: PyTree) -> None:
        """Take back what `get_state` returned. On resuming, this is called after `on_train_begin`."""

    def on_train_begin(self, logs: Logs) -> State:
        """Called at the start of `fit` or `loop`, also when it resumes."""

    def on_train_end(self, logs: Logs) -> State:
        """Called at the end, with the last epoch's logs."""

    def on_epoch_begin(self, epoch: int, logs: Logs) -> State:
        """Called before an epoch's first step."""

    def on_epoch_end(self, epoch: int, logs: Logs) -> State:
        """Called after validation. What is added to `logs` goes into the history."""

    def on_train_batch_begin(self, batch: int, logs: Logs) -> State:
        """Called before each training step."""

    def on_train_batch_end(self, batch: int, logs: Logs) -> State:
        """Called after each training step."""

    def on_logs(self, step: int, logs: Logs) -> None:
        """Called for every `log_every`th step, with the figures since the last call. It does not hold up the device.

        So training has moved on: `self.step` and `self.state` are later than `step`, by an amount that varies.
        A stop takes effect a little later too, but at a fixed step. Numbers added to `logs` go into `run.logs`.
        """

    def on_test_begin(self, logs: Logs) -> None:
        """Called at the start of `evaluate` and of each validation."""

    def on_test_end(self, logs: Logs) -> None:
        """Called with their results."""

    def on_test_batch_begin(self, batch: int, logs: Logs) -> None:
        """Called before each evaluation step."""

    def on_test_batch_end(self, batch: int, logs: Logs) -> None:
        """Called after each evaluation step."""

    def on_predict_begin(self, logs: Logs) -> None:
        """Called at the start of `predict`."""

    def on_predict_end(self, logs: Logs) -> None:
        """Called at the end of `predict`."""

    def on_predict_batch_begin(self, batch: int, logs: Logs) -> None:
        """Called before each batch of `predict`."""

    def on_predict_batch_end(self, batch: int, logs: Logs) -> None:
        """Called after each batch of `predict`, with `logs["outputs"]`."""

    def _attached(self) -> Host:
        if self._host is None:
            raise UsageError("A callback has a state, model and step only while fit, evaluate or loop runs.")
        return self._host

    def _wants(self, hook: str) -> bool:
        return getattr(getattr(self, hook), "__func__", None) is not getattr(Callback, hook)

    def _rehearse(self, figures: Figures) -> None:
        """Before the first step, raise if `on_epoch_end` would, and add the figures that it logs."""

    def _on_divergence(self) -> None:
        """Called, if `_halts` is set, once a step's loss has stopped the run."""

    def _close(self) -> None:
        """Called when the run ends, however it ends."""


class Hooks:
    """The callbacks of one run. As a context manager, it attaches them to `host`."""

    def __init__(self, callbacks: Iterable[Callback] | Callback | None, host: Host) -> None:
        self.callbacks = list(
            callbacks if isinstance(callbacks, Iterable) else [callbacks] if callbacks else []
        )
        for callback in self.callbacks:
            if not isinstance(callback, Callback):
                raise UsageError(
                    f"A callback must be an instance of jf.callbacks.Callback, not {shown(callback)}."
                )
        self.host = host
        self._mesh = context_mesh()  # Hooks are the caller's code, and run in the caller's context.
        self.halts = any(callback._halts for callback in self.callbacks)
        self._asked_to_stop: list[Callback] = []  # in `on_logs`
        self._told_to_stop = False

    def __enter__(self) -> "Hooks":
        self._outer = [(callback._host, callback.stop_training) for callback in self.callbacks]
        for callback in self.callbacks:
            callback._host, callback.stop_training = self.host, False
        return self

    def __exit__(self, *exception: object) -> None:
        for callback, (host, stop) in zip(self.callbacks, self._outer, strict=True):
            callback._host = host
            if host is None:
                callback._close()
            else:
                callback.stop_training |= stop

    @property
    def stopped(self) -> bool:
        return self._told_to_stop or any(callback.stop_training for callback in self.callbacks)

    def log_every(self, given: int | None) -> int | None:
        """The steps between logs: as `given`, or else as often as the callbacks need."""
        return given or math.gcd(*(callback._log_every or 0 for callback in self.callbacks)) or None

    def listens_to_logs(self) -> bool:
        """Whether there is an `on_logs` of the user's, which might stop the run."""
        return any(_is_users(callback, "on_logs") for callback in self.callbacks)

    def call_on_logs(self, step: int, logs: Logs) -> bool:
        """Returns whether a hook asked to stop. That is held back until `stop_as_asked`."""
        running = [callback for callback in self.callbacks if not callback.stop_training]
        for callback in self.callbacks:
            with using_mesh(self._mesh):
                returned = callback.on_logs(step, logs)  # type: ignore[func-returns-value]
            if returned is not None:
                raise UsageError(
                    f"{type(callback).__name__}.on_logs must return None. It runs behind the device, and cannot "
                    "change the state: do that in on_epoch_end, with validate_every."
                )
        self.host.reclaim_state()
        asked = [callback for callback in running if callback.stop_training]
        for callback in asked:
            callback.stop_training = False
        self._asked_to_stop = self._asked_to_stop or asked
        return bool(asked)

    def stop_as_asked(self) -> None:
        self._told_to_stop = True
        for callback in self._asked_to_stop:
            callback.stop_training = True

    def wants_steps(self, phase: str) -> bool:
        hooks = (f"on_{phase}_batch_begin", f"on_{phase}_batch_end")
        return any(callback._wants(hook) for callback in self.callbacks for hook in hooks)

    def wants_epochs(self) -> bool:
        """Whether an epoch must be over, with its figures read, before the next begins."""
        hooks = ("on_epoch_begin", "on_epoch_end")
        wanted = any(callback._wants(hook) for callback in self.callbacks for hook in hooks)
        return wanted or self.wants_steps("train")

    def rehearse(self, figures: Figures) -> bool:
        """Let the callbacks check the figures to come. False, at once, if one may add some of its own."""
        if any(_is_users(callback, "on_test_end") for callback in self.callbacks):
            figures.validation_unknown = True
        for callback in self.callbacks:
            if _is_users(callback, "on_epoch_end"):
                return False
            callback._rehearse(figures)
        return True

    def call(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            with using_mesh(self._mesh):
                state = getattr(callback, hook)(*arguments)
            if not hook.startswith("on_test"):
                if state is not None:
                    self.host.replace_state(state)
                del state
                self.host.reclaim_state()

    def get_states(self) -> dict[str, PyTree]:
        with using_mesh(self._mesh):
            states = {name: callback.get_state() for name, callback in self._named().items()}
        self.host.reclaim_state()
        return states

    def set_states(self, states: dict[str, PyTree]) -> None:
        with using_mesh(self._mesh):
            for name, callback in self._named().items():
                if name in states:
                    callback.set_state(states[name])

    def _named(self) -> dict[str, Callback]:
        """Each callback under its class's name and its number among those of that class."""
        kinds = [type(callback).__name__ for callback in self.callbacks]
        return {f"{kind}.{kinds[:n].count(kind)}": self.callbacks[n] for n, kind in enumerate(kinds)}


def _is_users(callback: Callback, hook: str) -> bool:
    return not str(getattr(getattr(callback, hook), "__module__", "")).startswith("jaxflow.")
