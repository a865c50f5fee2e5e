"""`jaxflow train`: fit a reference model, test it, and save it."""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from jaxflow import models
from jaxflow.cli.kinds import add_reader_flags, positive
from jaxflow.cli.sources import labels_of, load_training
from jaxflow.cli.tabular import Recipe
from jaxflow.core.errors import ArgumentError, DataError, FileError, listing
from jaxflow.core.spec import spec_bytes
from jaxflow.data.dataset import Dataset
from jaxflow.train import metrics
from jaxflow.train.checkpoint.checkpoint import Checkpoint
from jaxflow.train.model.model import Model
from jaxflow.train.trainer import Trainer

_CACHE_BYTES = 1 << 30
# By default, enough epochs for about this many steps.
_STEPS = {"mlp": 3000, "cnn": 1000}
# Wider inputs are taken for pixels or counts, which share one scale.
_MAX_STANDARDISED = 256


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "train",
        help="train a model and test it",
        description="Train a model and test it. Without --data it learns scikit-learn's digits, offline.",
    )
    add = parser.add_argument
    add(
        "--data",
        metavar="PATH",
        help="a folder of IDX files, a CSV, Parquet or CTF file, an image folder or map",
    )
    add("--test", metavar="PATH", help="test data (default: the data's own test part, else a fifth of it)")
    add("--out", metavar="FILE", type=Path, help="save the model here, for evaluate and predict")
    add("--model", choices=("mlp", "cnn"), help="default: cnn for image files, else mlp")
    add(
        "--hidden",
        nargs="*",
        type=positive,
        default=[128, 256],
        metavar="N",
        help="the MLP's layers (128 256)",
    )
    add("--epochs", type=positive, metavar="N", help="default: 5 to 50, more for less data")
    add("--batch-size", type=positive, metavar="N", help="default: 128, or 32 for under 10,000 examples")
    add("--optimizer", choices=("sgd", "adam"), help="default: sgd with momentum for IDX data, else adam")
    add("--learning-rate", type=float, metavar="RATE", help="the peak; it falls to 0 (sgd 0.1, adam 0.002)")
    add("--seed", type=int, default=0)
    add("--task", choices=("classification", "regression"), help="default: found from the labels")
    add("--image-size", nargs="+", type=positive, metavar="N", help="height and width (default: at most 64)")
    add("--checkpoint", metavar="DIR", help="save progress here, and resume from it")
    add("--quiet", action="store_true", help="print only the result")
    add_reader_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    _check(args)
    recipe, train, test = load_training(args)
    if test is None:
        if len(train) < 5:
            raise DataError(f"{args.data} has {len(train)} example(s), too few to hold some out. Add --test.")
        train, test = _in_memory(train).split([0.8, 0.2], seed=args.seed)
    else:
        train = _in_memory(train)
    if not len(train) or not len(test):
        raise DataError(f"{args.data} has {len(train)} examples for training and {len(test)} for testing.")
    name = args.model or ("cnn" if recipe["kind"] == "images" else "mlp")
    batch_size = args.batch_size or (128 if len(train) >= 10_000 else 32)
    steps = math.ceil(len(train) / batch_size)
    epochs = args.epochs or int(np.clip(round(_STEPS[name] / steps), 5, 50))
    model, trainer = _model(name, args, recipe, train), _trainer(args, recipe, epochs * steps)
    if not args.quiet:
        label = recipe.get("label")
        target = f"{len(recipe['classes'])} classes" if recipe["classes"] else "a number"
        source = f" from {label[0] if isinstance(label, list) else label!r}" if label else ""
        print(f"{args.data or 'digits'}: {len(train):,} examples for training and {len(test):,} for testing")
        print(f"{name}: inputs of shape {tuple(recipe['shape'])} to {target}{source}", flush=True)
        if names := [name for name, *_ in recipe.get("inputs", ())]:
            print(f"{'streams' if recipe['kind'] == 'ctf' else 'columns'} used: {listing(names)}", flush=True)
    model = trainer.fit(
        model,
        train,
        epochs=epochs,
        batch_size=batch_size,
        seed=args.seed,
        checkpoint=args.checkpoint and Checkpoint(args.checkpoint),
        verbose=0 if args.quiet else "auto",
    ).model
    scores = trainer.evaluate(model, test, batch_size=500, verbose=0)
    if not math.isfinite(scores["loss"]):
        raise DataError(f"Training diverged: the test loss is {scores['loss']}. Lower --learning-rate.")
    if args.out:
        from jaxflow.graph.saving import save

        example = np.zeros((2, *recipe["shape"]), train.element_spec[0].dtype)
        save(model, args.out, example, class_names=recipe["classes"], metadata={"recipe": recipe})
        print(f"saved {args.out}")
    if not args.quiet:
        print(_baseline(recipe, train, test))
    for metric in ("loss", "accuracy") if recipe["classes"] else ("r2", "rmse"):
        print(f"test {metric}: {scores[metric]:.4f}")


def _baseline(recipe: Recipe, train: Dataset, test: Dataset) -> str:
    """The test score of a model that ignores its inputs."""
    seen, actual = labels_of(train), labels_of(test)
    if not recipe["classes"]:
        return (
            f"baseline rmse (always the mean): {np.sqrt(np.mean((actual - seen.mean(dtype=float)) ** 2)):.4f}"
        )
    commonest = np.bincount(seen).argmax()
    return f"majority baseline (always {recipe['classes'][commonest]!r}): {np.mean(actual == commonest):.4f}"


def _check(args: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after training."""
    if args.out and (args.out.is_dir() or not args.out.absolute().parent.is_dir()):
        raise FileError(f"Cannot write {args.out}: --out must name a file in a folder that exists.")
    if (
        args.out
        and args.out.exists()
        and any(Path(path).resolve() == args.out.resolve() for path in (args.data, args.test) if path)
    ):
        raise ArgumentError(f"--out {args.out} would overwrite the data.")
    if args.learning_rate is not None and not 0 < args.learning_rate < math.inf:
        raise ArgumentError(f"--learning-rate must be above 0, not {args.learning_rate}.")
    if args.image_size and len(args.image_size) > 2:
        raise ArgumentError("--image-size takes a height and a width, or one number for both.")


def _in_memory(data: Dataset) -> Dataset:
    return data.cache() if len(data) * spec_bytes(data.element_spec) < _CACHE_BYTES else data


@dataclass(frozen=True)
class _Scaled:
    """A model that takes raw inputs, in which a gap counts as the mean, and gives raw targets."""

    network: Any

    def __call__(self, params: Any, scaling: Any, x: Any, *, key: Any, training: bool) -> tuple[Any, Any]:
        scaled = (x.astype(np.float32) - scaling["mean"][None]) * scaling["scale"][None]
        outputs = self.network(
            params, jnp.where(jnp.isnan(scaled), 0, scaled) if x.dtype.kind == "f" else scaled
        )
        if "target_mean" in scaling:
            outputs = outputs[:, 0] * scaling["target_deviation"] + scaling["target_mean"]
        return outputs, scaling


def _model(name: str, args: argparse.Namespace, recipe: Recipe, train: Dataset) -> Model:
    shape, outputs = tuple(recipe["shape"]), len(recipe["classes"] or [0])
    if name == "mlp":
        network = models.mlp([math.prod(shape), *args.hidden, outputs], seed=args.seed)
    elif len(shape) > 1 or (recipe["kind"] == "ctf" and math.isqrt(shape[0]) ** 2 == shape[0]):
        network = models.cnn(shape if len(shape) > 1 else [math.isqrt(shape[0])] * 2, outputs, seed=args.seed)
    else:
        raise ArgumentError(f"--model cnn takes images, but the inputs have the shape {shape}.")
    forward = _Scaled(lambda params, x: network.replace(params=params)(x))
    return Model.stateful(forward, network.params, _scaling(recipe, train))


def _scaling(recipe: Recipe, train: Dataset) -> dict[str, Any]:
    """Statistics of the training data alone."""
    shape = recipe["shape"]
    mean, scale = np.zeros([1] * len(shape)), np.full([1] * len(shape), 1 / 255)
    scaling = {}
    if recipe["kind"] != "images":
        x, y = map(np.asarray, train.to_arrays())
        is_sparse = recipe["kind"] == "ctf" and any(sparse for *_, sparse in recipe["inputs"])
        if recipe["kind"] == "table" or (
            recipe["kind"] == "ctf" and shape[0] < _MAX_STANDARDISED and not is_sparse
        ):
            known = np.ma.masked_invalid(x.astype(np.float64))
            mean, deviation = known.mean(0).filled(0), known.std(0).filled(0)
            # A one-hot column is left as it is, or a rare category would outweigh the rest.
            is_plain = (deviation == 0) | np.isin(x, (0, 1)).all(0)
            scale = 1 / np.where(is_plain, 1, deviation)
        else:
            scale[...] = 1 / (max(float(np.nanmax(x)), -float(np.nanmin(x))) or 1)
        if recipe["classes"] is None:
            scaling = {"target_mean": y.mean(dtype=float), "target_deviation": y.std(dtype=float) or 1}
    return {
        name: np.asarray(value, np.float32)
        for name, value in {"mean": mean, "scale": scale, **scaling}.items()
    }


def _trainer(args: argparse.Namespace, recipe: Recipe, steps: int) -> Trainer:
    name = args.optimizer or ("sgd" if recipe["kind"] == "arrays" else "adam")
    peak = args.learning_rate or {"sgd": 0.1, "adam": 0.002}[name]
    rate = optax.warmup_cosine_decay_schedule(peak / 10, peak, steps // 20, steps)
    optimizer = optax.sgd(rate, momentum=0.9, nesterov=True) if name == "sgd" else optax.adam(rate)
    if recipe["classes"]:
        return Trainer(
            optimizer, optax.softmax_cross_entropy_with_integer_labels, {"accuracy": metrics.Accuracy()}
        )
    # The loss is in the targets' own units, however large, so its gradient is bounded.
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optimizer)
    return Trainer(
        optimizer, optax.squared_error, {"rmse": metrics.RootMeanSquaredError(), "r2": metrics.R2Score()}
    )
