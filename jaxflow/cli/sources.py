"""The data that `--data PATH` names, as a model's inputs and labels.

A *recipe* is a JSON dict that says how raw data becomes inputs: which columns, categories, image size
and classes. Training makes it and saves it with the model, so that later data is read alike.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from jaxflow import datasets
from jaxflow.cli import tabular
from jaxflow.cli.kinds import kind_of, parts_of
from jaxflow.cli.labels import encode_labels, is_gap, named_label
from jaxflow.cli.tabular import Recipe
from jaxflow.core.columns import Column
from jaxflow.core.errors import ArgumentError, DataError, FormatError
from jaxflow.data.dataset import Dataset
from jaxflow.io import class_names, decode_image, read_idx, read_image_folder, read_image_map, read_npy
from jaxflow.io.idx import find_idx_files, read_idx_part
from jaxflow.io.image_map import map_entries
from jaxflow.io.opening import warn
from jaxflow.io.table import find_column

RECIPE_VERSION = 1
_FAMILIES = {
    **dict.fromkeys(("digits", "idx-folder", "idx", "npy"), "arrays"),
    **dict.fromkeys(("image-folder", "image-map", "image"), "images"),
    **dict.fromkeys(("csv", "parquet"), "table"),
    "ctf": "ctf",
}
_DEFAULT_SIDE = 64


def load_training(args: argparse.Namespace) -> tuple[Recipe, Dataset, Dataset | None]:
    """A recipe for `args.data`, its `(x, y)` for training, and those for testing if it has any."""
    path, test_path = (None, None) if _is_digits(args.data) else parts_of(args.data)
    kind = "digits" if path is None else kind_of(path)
    recipe: Recipe = {"kind": _FAMILIES.get(kind), "task": "classification"}
    if path is None or kind == "idx-folder":
        train, test = datasets.digits() if path is None else (_idx_part(path, "train"), None)
        if path is not None and any(part == "test" for part, _ in find_idx_files(path)):
            test = _idx_part(path, "test")
        top = max(int(np.max(labels_of(part), initial=0)) for part in (train, test) if part is not None)
        if top >= 100_000:
            raise DataError(f"{path} has the label {top}, which is too large to be a class.")
        recipe["classes"] = [str(number) for number in range(top + 1)]
    elif kind in ("image-folder", "image-map"):
        numbered = range(max(map_entries(path)[1]) + 1) if kind == "image-map" else ()
        recipe["classes"] = [str(number) for number in numbered] or class_names(path)
        first = next(iter(_images(path, kind, recipe).take(1).as_numpy_iterator()))[0].shape[:2]
        size = args.image_size or (first if max(first) <= _DEFAULT_SIDE else [_DEFAULT_SIDE])
        recipe["image_size"] = [size[0], size[-1]]
        train, test = _images(path, kind, recipe), None
    elif kind in ("csv", "parquet", "ctf"):
        recipe, columns = (tabular.ctf_recipe if kind == "ctf" else tabular.table_recipe)(path, args)
        train, test = Dataset.from_tensor_slices(_encoded(columns, recipe, path, labelled=True)), None
    else:
        raise ArgumentError(
            f"{path} holds {kind} data. Training takes a folder of IDX files, a CSV, Parquet or CTF file, "
            "an image folder or an image map."
        )
    recipe |= {"version": RECIPE_VERSION, "shape": list(train.element_spec[0].shape)}
    test_path = args.test or test_path
    return recipe, train, test if test_path is None else load_examples(test_path, recipe)


def load_examples(path: Any, recipe: Recipe | None = None) -> Dataset:
    """The `(x, y)` at a path; of data in two parts, the test part. None stands for the digits."""
    return _load(path, recipe, labelled=True)


def load_inputs(path: Any, recipe: Recipe | None = None, id_column: str | None = None) -> Dataset:
    """The `x` at a path, which needs no labels. Without a recipe, a table's `id_column` is no input."""
    return _load(path, recipe, labelled=False, id_column=id_column)


def load_ids(data: Path, recipe: Recipe | None, name: str) -> list[object]:
    """A column of the table at a path. That of a CSV file is text, exactly as it is written there."""
    path = None if _is_digits(data) else parts_of(data)[1] or parts_of(data)[0]
    if path is None or _FAMILIES.get(kind_of(path)) != "table":
        raise ArgumentError(f"--id names a column of a CSV or Parquet file, and {data} is not one.")
    layout = recipe["options"] if recipe is not None and recipe["kind"] == "table" else {}
    (column,) = tabular.read_table(path, [name], layout | {"dtypes": str, "na_values": None}).values()
    if column.spec.shape:
        raise DataError(f"{path}: column {name!r} is {column.spec}, so it cannot be an id.")
    ids = column.read(np.arange(len(column)))
    return list(ids.astype(str) if ids.dtype.kind in "mM" else ids)


def labels_of(examples: Dataset) -> np.ndarray:
    return np.asarray(examples.map(_label).to_arrays())


def _load(data: Any, recipe: Recipe | None, labelled: bool, id_column: str | None = None) -> Dataset:
    path = None if _is_digits(data) else parts_of(data)[1] or parts_of(data)[0]
    kind = "digits" if path is None else kind_of(path)
    family = _FAMILIES.get(kind)
    if recipe is not None and recipe["version"] > RECIPE_VERSION:
        raise FormatError(
            "This model was trained by a later jaxflow, which reads data otherwise. Upgrade jaxflow."
        )
    if recipe is not None and family != recipe["kind"]:
        if recipe["kind"] == "arrays" and family == "images" and len(recipe["shape"]) == 2:
            recipe = recipe | {"image_size": recipe["shape"], "channels": 1}
        elif family != "arrays":
            raise DataError(f"This model was trained on {recipe['kind']}, but {path} holds {kind} data.")
    if family is None or (labelled and kind in ("idx", "npy", "image")):
        raise DataError(
            f"{path} holds {kind} data, which gives no {'labels' if family else 'inputs for a model'}."
        )

    if path is None or kind == "idx-folder":
        part = "test" if path is None or ("test", "images") in find_idx_files(path) else "train"
        pairs = datasets.digits()[1] if path is None else _idx_part(path, part)
        found = pairs if labelled else pairs.map(_input)
    elif kind in ("idx", "npy"):
        found = read_npy(path) if kind == "npy" else Dataset.from_tensor_slices(read_idx(path))
    elif kind == "image":
        found = Dataset.from_tensors(decode_image(path, **_decoding(recipe or {})))
    elif family == "images":
        found = (
            _images(path, kind, recipe or {})
            if labelled
            else _images(path, kind, _no_classes(recipe)).map(_input)
        )
    elif recipe is None:
        found = Dataset.from_tensor_slices(_read_as_is(path, family, labelled, id_column))
    else:
        found = Dataset.from_tensor_slices(_read_tabular(path, family, recipe, labelled))
    return found if recipe is None else _shaped(found, tuple(recipe["shape"]), labelled, path or "The digits")


def _is_digits(data: Any) -> bool:
    return data is None or (str(data) == "digits" and not Path(data).exists())


def _input(x: Any, y: Any) -> Any:
    return x


def _label(x: Any, y: Any) -> Any:
    return y


def _no_classes(recipe: Recipe | None) -> Recipe:
    return (recipe or {}) | {"classes": None}


def _idx_part(folder: Path, part: str) -> Dataset:
    return Dataset.from_tensor_slices(read_idx_part(folder, find_idx_files(folder), part))


def _decoding(recipe: Recipe) -> dict[str, Any]:
    return {"image_size": recipe.get("image_size"), "channels": recipe.get("channels", 3)}


def _images(path: Path, kind: str, recipe: Recipe) -> Dataset:
    classes = recipe.get("classes")
    if kind == "image-map":
        return read_image_map(path, num_classes=classes and len(classes), **_decoding(recipe))
    if classes and (unknown := [name for name in class_names(path) if name not in classes]):
        raise DataError(
            f"{path} has the subfolders {unknown}, which are not among the classes {classes[:20]}."
        )
    return read_image_folder(path, class_names=classes, **_decoding(recipe))


def _shaped(data: Dataset, shape: tuple[int, ...], labelled: bool, place: Any) -> Dataset:
    spec = data.element_spec[0] if labelled else data.element_spec
    if getattr(spec, "shape", None) == shape:
        return data
    if getattr(spec, "shape", None) not in ((*shape, 1), (np.prod(shape),)) and shape != (
        np.prod(getattr(spec, "shape", 0)),
    ):
        raise DataError(f"{place} has inputs of {spec}, but the model takes the shape {shape}.")
    return data.map((lambda x, y: (x.reshape(shape), y)) if labelled else lambda x: x.reshape(shape))


def _read_tabular(path: Path, family: str, recipe: Recipe, labelled: bool) -> Any:
    if family == "ctf":
        streams = recipe["inputs"] + [recipe["label"]] * labelled
        return _encoded(tabular.read_streams(path, streams, recipe["options"]), recipe, path, labelled)
    names = [name for name, _ in recipe["inputs"]] + [recipe["label"]] * labelled
    dtypes = {name: str for name in recipe["texts"] if name in names}
    return _encoded(
        tabular.read_table(path, names, recipe["options"] | {"dtypes": dtypes}), recipe, path, labelled
    )


def _read_as_is(path: Path, family: str, labelled: bool, id_column: str | None) -> Any:
    """For a model without a recipe: every field but the label and the id is an input, and labels are numbers."""
    if family == "ctf":
        columns = tabular.read_streams(path, None, {})
        label = tabular.label_stream(columns, None, path) if labelled or len(columns) > 1 else None
    else:
        columns = tabular.read_table(path, None, {} if id_column is None else {"dtypes": {id_column: str}})
        if id_column is not None:
            del columns[find_column(id_column, columns, path)]
        label = named_label(columns) or (list(columns)[-1] if labelled else None)
    names = [name for name in columns if name != label]
    if not names:
        raise DataError(f"{path} has nothing beside its label {label!r}.")
    if family == "ctf":
        x = tabular.stream_inputs(columns, names, path)
    else:
        x = tabular.table_inputs(columns, [(name, None) for name in names], path)
    if label is None or not labelled:
        return x
    place = f"{path}: {label!r}"
    values = (
        tabular.stream_labels(columns[label], place)
        if family == "ctf"
        else tabular.table_labels(columns, label, path)
    )
    y = encode_labels(values, None, place)
    return x, y.astype(np.int32) if (y == np.round(y)).all() and np.abs(y).max() < 2**24 else y


def _encoded(columns: dict[str, Column], recipe: Recipe, path: Path, labelled: bool) -> Any:
    is_ctf = recipe["kind"] == "ctf"
    if is_ctf:
        x = tabular.stream_inputs(columns, [name for name, *_ in recipe["inputs"]], path)
    else:
        x = tabular.table_inputs(columns, recipe["inputs"], path)
    if not labelled:
        return x
    label = recipe["label"][0] if is_ctf else recipe["label"]
    place = f"{path}: {label!r}"
    values = (
        tabular.stream_labels(columns[label], place) if is_ctf else tabular.table_labels(columns, label, path)
    )
    if (gaps := is_gap(values)).any():
        warn(f"{place} is empty in {gaps.sum()} row(s), which are left out.")
        x, values = x[~gaps], values[~gaps]
    return x, encode_labels(values, recipe["classes"], place)
