"""A saved model or a frozen graph, fed from files as `evaluate` and `predict` are told to."""

import argparse
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxflow.cli.kinds import positive
from jaxflow.core.errors import ArgumentError, DataError, FormatError, listing
from jaxflow.core.files import file_errors
from jaxflow.core.spec import Spec
from jaxflow.graph.function import Function
from jaxflow.graph.graphdef import load_graphdef
from jaxflow.graph.opening import is_graph
from jaxflow.graph.program import named_outputs
from jaxflow.graph.saving import load
from jaxflow.io import decode_image

_CHANNELS = (1, 3, 4)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="FILE", type=Path, help="a saved model, or a frozen .pb graph")
    add = parser.add_argument
    add("--input", metavar="NAME", help="the tensor to feed, if there are several")
    add("--output", metavar="NAME", action="append", help="a tensor to fetch (default: every output)")
    add(
        "--feed",
        metavar="NAME=NUMBER",
        action="append",
        default=[],
        help="a fixed input, such as keep_prob=1",
    )
    add("--labels", metavar="FILE", type=Path, help="class names, one on each line")
    add("--batch-size", type=positive, default=32, metavar="N")
    add("--raw", action="store_true", help="do not apply the preprocessing saved with the model")
    add = parser.add_argument_group(
        "images", "Pixels from 0 to 255 become (pixel - mean) / std."
    ).add_argument
    add("--image-size", type=_size, metavar="H[,W]", help="default: what the model takes, else as it is")
    add("--channels", type=int, choices=_CHANNELS, help="default: what the model takes, else 3")
    add("--mean", type=_numbers, metavar="M[,M,M]", help="one number, or one for each channel")
    add("--std", type=_numbers, metavar="S[,S,S]", help="likewise")


class Predictor:
    """Runs a model file on examples, one array or one file's bytes each."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.feeds = args, dict(map(_feed, args.feed))
        if args.std is not None and not (args.std > 0).all():
            raise ArgumentError(f"--std must be above 0, not {args.std.tolist()}.")
        if is_graph(args.model):
            inputs = args.input and [args.input]
            self.model = load_graphdef(args.model, inputs=inputs, outputs=args.output)
        else:
            self.model = load(args.model)
        self.input, self.spec = self._input()
        self.recipe = self.model.metadata.get("recipe")
        self.class_names = _lines(args.labels) if args.labels else self.model.class_names
        self.preprocessing = None if args.raw else self.model.preprocessing
        if self.preprocessing is not None and not callable(self.preprocessing):
            raise ArgumentError(
                f"{args.model} was saved with several preprocessing layers, and only Python code can say how "
                "they combine. If the data is already prepared, add --raw."
            )
        self.takes_bytes = self.spec is not None and self.spec.dtype == np.dtype(bytes)
        self.shape: tuple[Any, ...] = () if self.spec is None else self.spec.shape[1:]
        self._channels_first = (
            len(self.shape) == 3 and self.shape[0] in _CHANNELS and self.shape[2] not in _CHANNELS
        )

    def decoding(self) -> dict[str, Any]:
        """The size and the channels that images are decoded to."""
        shape = (*self.shape[1:], self.shape[0]) if self._channels_first else self.shape
        size, channels = self.args.image_size, 3
        if len(shape) in (2, 3):
            size = size or (None if None in shape[:2] else shape[:2])
            channels = 1 if len(shape) == 2 else shape[2] or 3
        elif len(shape) == 1 and shape[0] and size:
            channels = shape[0] // math.prod(size)
        return {
            "image_size": size,
            "channels": self.args.channels or (channels if channels in _CHANNELS else 3),
        }

    def read_image(self, path: Any) -> Any:
        """The example in an image file."""
        if not self.takes_bytes:
            return self.laid_out(decode_image(path, **self.decoding()))
        if any(flag is not None for flag in (self.args.image_size, self.args.mean, self.args.std)):
            raise ArgumentError(
                "This graph decodes and scales images itself: leave out the flags for images."
            )
        with file_errors(path):
            return np.array(Path(path).read_bytes(), object)

    def laid_out(self, image: np.ndarray) -> np.ndarray:
        """A decoded image, with its channels where the model takes them."""
        return image.transpose(2, 0, 1) if self._channels_first else image

    def run(self, examples: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, dict[str, Any]]]:
        """For each `(tag, example)`, the tag and the example's outputs by name."""
        is_batched = self.spec is None or bool(self.spec.shape) or not self.takes_bytes
        fixed = self.spec.shape[0] if self.spec is not None and self.spec.shape else None
        size = fixed or (self.args.batch_size if is_batched else 1)
        for _, alike in itertools.groupby(examples, lambda pair: np.shape(pair[1])):
            while batch := list(itertools.islice(alike, size)):
                rows = [x for _, x in batch]
                rows += rows[-1:] * ((fixed or 0) - len(rows))
                outputs = self._outputs(self._prepared(np.stack(rows)) if is_batched else rows[0])
                for row, (tag, _) in enumerate(batch):
                    yield tag, {name: _row(name, value, row, len(rows)) for name, value in outputs.items()}

    def name_of(self, label: int) -> str:
        """A class's name, or else its number."""
        names = self.class_names or []
        return names[label] if label < len(names) else str(label)

    def _input(self) -> tuple[str, Spec | None]:
        if isinstance(self.model, Function):
            inputs = {name: spec for name, spec in self.model.inputs.items() if name not in self.feeds}
            if self.args.input in inputs:
                inputs = {self.args.input: inputs[self.args.input]}
        elif self.args.input or self.feeds:
            raise ArgumentError(f"{self.args.model} has one input: leave out --input and --feed.")
        else:
            inputs = {"x": self.model.input_spec}
        if len(inputs) != 1:
            raise ArgumentError(
                f"The inputs of {self.args.model} are: {listing(inputs)}. Name the one for the data with "
                "--input, and give any others with --feed."
            )
        ((name, spec),) = inputs.items()
        if spec is not None and not isinstance(spec, Spec):
            raise ArgumentError(f"{self.args.model} takes {spec}. Only one array can be read from files.")
        if isinstance(self.model, Function) and spec is None:
            self.dtype = self.model._program.dtype_of(name)  # type: ignore[attr-defined]
            return name, Spec((), bytes) if self.dtype == np.dtype(object) else None
        self.dtype = spec and spec.dtype
        return name, spec

    def _prepared(self, x: np.ndarray) -> Any:
        if self.takes_bytes:
            return x
        for flag, apply in (("mean", np.subtract), ("std", np.divide)):
            if (values := getattr(self.args, flag)) is not None:
                if len(values) not in (1, x.shape[1 if self._channels_first else -1]):
                    raise ArgumentError(
                        f"--{flag} has {len(values)} numbers, for inputs of shape {x.shape[1:]}."
                    )
                x = apply(x, values[:, None, None] if self._channels_first else values, dtype=np.float32)
        if self.preprocessing is not None:
            x = np.asarray(self.preprocessing(x))
        if self.spec is not None and None not in self.shape and x.shape[1:] != self.shape:
            squeezed = [[size for size in shape if size != 1] for shape in (x.shape[1:], self.shape)]
            is_same = squeezed[0] == squeezed[1] or 1 in map(len, squeezed)
            if not is_same or x[0].size != math.prod(self.shape):
                raise DataError(
                    f"{self.args.model} takes inputs of shape {self.shape}, not {x.shape[1:]}. "
                    "For images, see --image-size and --channels."
                )
            x = x.reshape(len(x), *self.shape)
        with np.errstate(invalid="ignore"):
            cast = x.astype(np.float32 if self.dtype is None else self.dtype)
        if cast.dtype.kind in "iub" and not np.array_equal(cast, x):
            raise DataError(
                f"{self.args.model} takes {cast.dtype}, which cannot hold these {x.dtype} inputs."
            )
        return cast

    def _outputs(self, x: Any) -> dict[str, Any]:
        if isinstance(self.model, Function):
            names = self.args.output or list(self.model.outputs)
            outputs = dict(zip(names, self.model.run({**self.feeds, self.input: x}, names), strict=True))
        else:
            outputs = named_outputs(self.model(x), "output")
            if unknown := [name for name in self.args.output or () if name not in outputs]:
                raise ArgumentError(
                    f"There is no output {unknown[0]!r}. The outputs are: {listing(outputs)}."
                )
            outputs = {name: outputs[name] for name in self.args.output or outputs}
        return {
            name + jax.tree_util.keystr(path): np.asarray(leaf, object if isinstance(leaf, bytes) else None)
            for name, value in outputs.items()
            for path, leaf in jax.tree.leaves_with_path(value)
        }


def class_scores(outputs: dict[str, Any], predictor: Predictor) -> np.ndarray | None:
    """One example's log probability of each class, or `None` if its outputs are not a classifier's."""
    if len(outputs) != 1 or (predictor.recipe or {}).get("task") == "regression":
        return None
    (scores,) = (np.squeeze(value) for value in outputs.values())
    if not jax.dtypes.issubdtype(scores.dtype, np.floating) or scores.ndim > 1 or not scores.size:
        return None
    scores = scores.astype(float)
    if scores.ndim == 0:
        if len(predictor.class_names or ()) != 2:
            return None
        scores = np.array([0, scores])  # one logit for two classes
    elif scores.min() >= 0 and abs(scores.sum() - 1) < 1e-3:  # The model has its own softmax.
        with np.errstate(divide="ignore"):
            return np.log(scores)
    with np.errstate(invalid="ignore"):
        return scores - np.logaddexp.reduce(scores)


def _row(name: str, value: np.ndarray, row: int, rows: int) -> Any:
    if value.shape[:1] == (rows,):
        return value[row, ...]
    if rows > 1:
        raise DataError(f"Output {name!r} has shape {value.shape} for {rows} inputs. Add --batch-size 1.")
    return value


def _lines(path: Path) -> list[str]:
    try:
        with file_errors(path):
            return [line.strip() for line in path.read_text("utf-8-sig").rstrip().split("\n")]
    except UnicodeDecodeError:
        raise FormatError(f"{path} is not UTF-8 text with one class name on each line.") from None


def _feed(text: str) -> tuple[str, Any]:
    name, _, value = text.rpartition("=")
    if name and value.lower() in ("true", "false"):
        return name, value.lower() == "true"
    with contextlib.suppress(ValueError):
        if name:
            return name, int(value) if value.lstrip("-").isdecimal() else float(value)
    raise ArgumentError(f"--feed takes NAME=NUMBER, NAME=true or NAME=false, not {text!r}.")


def _numbers(text: str) -> np.ndarray:
    try:
        return np.asarray_chkfinite(text.split(","), np.float32)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 127.5 or 123.7,116.3,103.5") from None


def _size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().replace("x", ",").partition(",")
    return positive(height), positive(width or height)
