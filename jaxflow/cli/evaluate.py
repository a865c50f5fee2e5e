"""`jaxflow evaluate`: how well a saved model or a frozen graph does on labelled data."""

import argparse
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxflow.cli.kinds import kind_of, parts_of
from jaxflow.cli.predictor import Predictor, add_model_flags, class_scores
from jaxflow.cli.sources import load_examples
from jaxflow.core.errors import DataError, listing
from jaxflow.io import class_names, read_image_map
from jaxflow.io.folders import labelled_files
from jaxflow.io.images import IMAGE_SUFFIXES


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "evaluate",
        help="test a saved model or a frozen graph",
        description="Print a classifier's loss and accuracy, or a regression's r2 and rmse.",
    )
    add_model_flags(parser)
    parser.add_argument(
        "--data",
        metavar="PATH",
        required=True,
        help="a folder of IDX files, a CSV, Parquet or CTF file, an image folder or map, or `digits`",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    predictor = Predictor(args)
    ranked, values = [], []
    for label, outputs in predictor.run(_examples(predictor, args.data)):
        scores = class_scores(outputs, predictor)
        if scores is not None:
            ranked.append(_rank(scores, label))
        elif (
            len(outputs) == 1 and (value := next(iter(outputs.values()))).size == 1 and value.dtype != object
        ):
            values.append((value.item(), label))
        else:
            found = ", ".join(f"{name} {list(value.shape)}" for name, value in outputs.items())
            raise DataError(
                f"Only class scores or one number can be tested, not {found}. Choose one --output."
            )
    if not ranked and not values:
        raise DataError(f"{args.data} holds no examples.")
    print(f"examples: {len(ranked or values):,}")
    for name, score in (_classification(ranked) if ranked else _regression(values)).items():
        print(f"{name}: {score:.4f}")


def _examples(predictor: Predictor, data: str) -> Iterable[tuple[Any, Any]]:
    """Each label, with its example."""
    train, test = parts_of(data)
    path = test or train
    kind = kind_of(path) if path.exists() else None
    if kind == "image-folder":
        folders, classes = class_names(path), predictor.class_names
        if classes and (unknown := [name for name in folders if name not in classes]):
            raise DataError(
                f"{path} has the subfolders {listing(unknown)}; the classes are {listing(classes)}."
            )
        numbers = [classes.index(name) for name in folders] if classes else range(len(folders))
        files, labels = labelled_files(path, IMAGE_SUFFIXES, None)
        rows = np.arange(len(files))
        pairs = zip(labels.read(rows), files.read(rows), strict=True)
        return ((numbers[label], predictor.read_image(file)) for label, file in pairs)
    if kind == "image-map":
        images = read_image_map(path, **predictor.decoding())
        return ((y, predictor.laid_out(x)) for x, y in images.as_numpy_iterator())
    return ((y, x) for x, y in load_examples(data, predictor.recipe).as_numpy_iterator())


def _rank(scores: np.ndarray, label: Any) -> tuple[float, float, int]:
    """The loss, how many classes come before the label, and the number of classes."""
    if label != int(label) or not 0 <= label < len(scores):
        raise DataError(
            f"The data has the label {label}, but the model's classes are 0 to {len(scores) - 1}."
        )
    own = scores[int(label)]
    ahead = np.inf if np.isnan(own) else (scores > own).sum() + (scores[: int(label)] == own).sum()
    return -own, ahead, len(scores)


def _classification(ranked: list[Any]) -> dict[str, float]:
    losses, ahead, classes = np.array(ranked, float).T
    scores = {"loss": losses.mean(), "accuracy": (ahead < 1).mean()}
    return scores | ({"top-5 accuracy": (ahead < 5).mean()} if classes[0] > 10 else {})


def _regression(pairs: list[Any]) -> dict[str, float]:
    outputs, targets = np.array(pairs, float).T
    if isinstance(pairs[0][0], int):  # The model gives the class itself, from an ArgMax.
        return {"accuracy": (outputs == targets).mean()}
    error = np.square(outputs - targets).mean()
    return {"r2": 1 - error / targets.var() if targets.var() else np.nan, "rmse": np.sqrt(error)}
