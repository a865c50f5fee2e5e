"""`folds`: the training and test rows of a k-fold cross-validation."""

import numpy as np

from jaxflow.core.allotting import deal_rows
from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError
from jaxflow.core.keys import Seed
from jaxflow.data.options import Settings
from jaxflow.data.protocol.keys import Draw
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.stages.row_values import RowValues
from jaxflow.data.stages.select import only, without
from jaxflow.data.stages.split import classes_of, divisible, own_key, parts_by_group, rows_of_each


def folds(
    stage: Stage,
    settings: Settings,
    k: int,
    seed: Seed,
    stratify: RowValues | None,
    groups: RowValues | None,
) -> list[tuple[Stage, Stage]]:
    k, key = integer(k, "folds()'s k", 2), own_key(Draw.of(seed), "folds")
    stage = divisible(stage, settings, "folds", groups)
    if stage.extent.length < k:
        raise ArgumentError(
            f"folds({k}) needs an element for each fold, but the dataset has {stage.extent.length}."
        )
    classes = classes_of(stage, settings, stratify, "folds")
    if groups is None:
        parts = deal_rows(key, classes, k)
    else:
        parts = parts_by_group(stage, settings, key, classes, groups, np.full(k, 1 / k), "folds")
    return [(without(stage, rows), only(stage, rows)) for rows in rows_of_each(parts, k)]
