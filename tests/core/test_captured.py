"""Noticing that a function's surroundings have changed."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflow as jf
from jaxflow.core.captured import Captured


class Scaler:
    factor = 1

    def __init__(self):
        self.offset, self.epoch = 0, 0

    def __call__(self, x):
        return x * self.factor + self.offset


def cases():
    scaler, config, table = Scaler(), {"rate": 1, "epoch": 0}, np.zeros(3)
    options = types.SimpleNamespace(weights=jnp.ones(2), epoch=0)

    def helper(x, given):
        return x * given.weights

    return {
        "self.offset": (scaler, lambda: setattr(scaler, "offset", 1)),
        "scaler.factor": (lambda x: scaler(x), lambda: setattr(scaler, "factor", 2)),
        "config['rate']": (jax.jit(lambda x: x * config["rate"]), lambda: config.update(rate=2)),
        "table": (functools.partial(jnp.add, table=table), lambda: table.fill(1)),
        "options.weights": (lambda x: helper(x, options), lambda: setattr(options, "weights", jnp.zeros(2))),
    }, [vars(scaler), config, vars(options)]


@pytest.mark.parametrize("name", cases()[0])
def test_a_change_is_named_and_an_unread_value_does_not_count(name):
    table, holders = cases()
    function, change = table[name]
    captured = Captured(function)
    for holder in holders:
        holder["epoch"] += 1
    holders[2]["weights"] = jnp.ones(2)
    captured.check("f")
    change()
    assert captured.changed() == name
    with pytest.raises(jf.TraceError, match="f reads"):
        captured.check("f")


def test_what_a_function_changes_itself_does_not_count():
    calls, total, counts = [], 0, {"f": 0}

    def counting(x):
        nonlocal total
        calls.append(x)
        total += 1
        counts["f"] += 1

    captured = Captured(counting)
    with captured.running():
        counting(1)
    counting(2)
    assert captured.changed() is None and captured.drawn_from() is None
