"""An error says what an array is, and never prints it whole."""

import inspect
import re
import warnings

import jax
import numpy as np
import optax
import pytest

import jaxflow as jf
from tests import public

# Negative fractions are no size, count or seed, so whatever accepts them stays cheap.
ARRAY = -7000.5 - np.arange(300, dtype=np.float32)
MISPLACED = [ARRAY, ARRAY.tolist(), (ARRAY, ARRAY)]
# These download, or compile for other machines.
LEFT_OUT = ("jf.datasets", "jf.testing.absent_gpus")


def sound_arguments(folder):
    """By name, values with which a call gets as far as checking its other arguments."""
    x = np.ones((4, 2), np.float32)
    (folder / "t.csv").write_text("a,b\n1,2\n")
    data, model = jf.Dataset.from_tensor_slices(x, x), jf.models.mlp([2, 2])
    values = {
        "path paths filepath filename": folder / "t.csv",
        "directory": folder / "new",
        "data dataset": data,
        "datasets": [data],
        "weights": [1],
        "fractions": [1.0],
        "model model_or_make": model,
        "optimizer": optax.sgd(0.1),
        "loss": optax.squared_error,
        "map_func predicate fn f apply make_iterator step": lambda *given: given,
        "key": jax.random.key(0),
        "image": np.ones((4, 4, 3), np.float32),
        "images": np.ones((2, 4, 4, 3), np.float32),
        "labels": np.eye(2, dtype=np.float32),
        "sequences": [[1]],
        "source": [1],
        "seeds": [0],
        "name": "a",
        "streams": [jf.io.Stream("a", 1)],
        "input_shape": (4, 4),
    }
    return {name: value for names, value in values.items() for name in names.split()}


def callables(sound):
    owners = {
        "Dataset": sound["data"],
        "Model": sound["model"],
        "Trainer": jf.Trainer(sound["optimizer"], sound["loss"]),
        "Checkpoint": jf.Checkpoint(sound["directory"]),
        "DatasetIterator": sound["data"].iterate(),
        "Function": jf.trace(lambda x: x, jf.Spec((2,), "float32")),
        "MinibatchSource": jf.MinibatchSource(sound["data"]),
        "Normalization": jf.preprocessing.Normalization(),
        "StringLookup": jf.preprocessing.StringLookup(),
    }
    yield "ds[]", sound["data"].__getitem__
    for name, value in public.public():
        owner, _, method = name.partition(".")
        found = value if owner == "jf" else getattr(owners.get(owner), method, None)
        if callable(found) and not name.startswith(LEFT_OUT) and not name.endswith(("Error", "Warning")):
            yield name, found


def message_of(function, sound, wrong, value):
    parameters = inspect.signature(function).parameters.values()
    required = [each for each in parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD]
    given = {each.name: sound.get(each.name, 2) for each in required if each.kind != each.VAR_POSITIONAL}
    given |= {each.name: sound["loss"] for each in parameters if each.name == "loss"}
    try:
        with warnings.catch_warnings(action="ignore"):
            if wrong.kind == wrong.VAR_POSITIONAL:
                function(*given.values(), value)
            elif function.__module__.startswith("jaxflow.image"):  # traced only, to compile nothing
                jax.eval_shape(lambda: function(**given | {wrong.name: value}))
            else:
                function(**given | {wrong.name: value})
    except Exception as error:
        return str(error) if isinstance(error, jf.Error) else ""
    return ""


@pytest.mark.slow
def test_no_argument_of_a_public_function_is_printed_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sound, messages = sound_arguments(tmp_path), []
    for name, function in callables(sound):
        for wrong in inspect.signature(function).parameters.values():
            messages += [
                (f"{name}({wrong.name})", message_of(function, sound, wrong, each)) for each in MISPLACED
            ]
    assert sum(bool(message) for _, message in messages) > 1000
    assert not {
        place: message[:100] for place, message in messages if len(re.findall(r"-7\d{3}", message)) > 20
    }


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (ARRAY, "an array of float32[300]"),
        (jax.random.split(jax.random.PRNGKey(0), 9), "an array of uint32[9, 2]"),
        ([1, 2], "[1, 2]"),
        (list(range(300)), "[0, 1, 2, 3, 4, 5, 6, 7, ...]"),
        ((ARRAY, "y"), "(an array of float32[300], 'y')"),
        (np.float32(1.5), "np.float32(1.5)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_value_is_shown_in_a_few_words(value, shown):
    with pytest.raises(jf.UsageError, match=re.escape(f"not {shown}.") + "$"):
        jf.Dataset.range(3).batch(value)


def test_a_record_that_does_not_fit_is_not_printed_whole():
    rows = jf.Dataset.from_tensors(ARRAY)
    for dataset in [
        rows.host_map(lambda x: x.tolist(), element_spec={"x": jf.Spec((300,), "float32")}),
        rows.host_map(lambda x: (x, x, x), element_spec=(jf.Spec((300,), "float32"),) * 2),
    ]:
        with pytest.raises(jf.DataError, match="has the structure") as caught:
            list(dataset)
        assert "-7" not in str(caught.value)
