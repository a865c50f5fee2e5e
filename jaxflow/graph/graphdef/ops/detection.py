"""Top-k and non-max suppression."""

from typing import Any

import jax
import numpy as np

from jaxflow.graph.graphdef.nodes import Node
from jaxflow.graph.graphdef.ops.table import anywhere, on_host
from jaxflow.graph.graphdef.values import checked_shape


def _top_k(xp: Any, node: Node, x: Any, k: int | None = None) -> Any:
    k = node["k"] if k is None else k
    if xp is not np:
        return jax.lax.top_k(x, k)
    if not 0 <= k <= x.shape[-1]:
        raise ValueError(f"it has no {k} elements")
    # Sorting the reversed row, and reversing the result, puts the lower index of a tie first.
    order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., :k]
    return np.take_along_axis(x, order, -1), order.astype(np.int32)


def _suppress(
    boxes: np.ndarray, scores: np.ndarray, limit: Any, overlap: Any, floor: Any = -np.inf, sigma: Any = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The boxes kept, best first, and their scores. With `sigma`, overlap lowers a score instead."""
    if boxes.shape != (*scores.shape, 4) or scores.ndim != 1:
        raise ValueError("it needs boxes of shape [n, 4] and n scores")
    candidates = np.flatnonzero(scores > floor)
    scores, corners = scores[candidates], boxes[candidates].T
    top, left = np.minimum(corners[:2], corners[2:])
    bottom, right = np.maximum(corners[:2], corners[2:])
    rows = np.stack([top, left, bottom, right, (bottom - top) * (right - left)])
    kept: list[int] = []
    kept_scores = []
    while len(kept) < limit and candidates.size:
        best = scores.argmax()
        kept.append(int(candidates[best]))
        kept_scores.append(scores[best])
        box = rows[:, best, None]
        height, width = np.maximum(np.minimum(rows[2:4], box[2:4]) - np.maximum(rows[:2], box[:2]), 0)
        shared = height * width
        ratio = np.where(shared > 0, shared / (rows[4] + box[4] - shared), 0)
        if sigma > 0:
            scores = scores * np.exp(-0.5 / sigma * ratio * ratio).astype(scores.dtype)
        alive = scores > floor if sigma > 0 else ratio <= overlap
        alive[best] = False
        candidates, scores, rows = candidates[alive], scores[alive], rows[:, alive]
    return np.array(kept, np.int32), np.array(kept_scores, scores.dtype)


def _padded(x: np.ndarray, length: Any) -> np.ndarray:
    padded = np.zeros(checked_shape((int(length), *x.shape[1:])), x.dtype)
    padded[: len(x)] = x
    return padded


def _suppress_and_count(node: Node, boxes: Any, scores: Any, limit: Any, *thresholds: Any) -> Any:
    found = _suppress(boxes, scores, limit, *thresholds)
    length = limit if node.get("pad_to_max_output_size", False) else len(found[0])
    results = found if node.op == "NonMaxSuppressionV5" else found[:1]
    return *(_padded(result, length) for result in results), np.int32(len(found[0]))


def _combined(node: Node, boxes: Any, scores: Any, per_class: Any, total: Any, *thresholds: Any) -> Any:
    classes = scores.shape[2]
    length = min(total, per_class * classes) if node.get("pad_per_class", False) else total
    boxes = np.broadcast_to(boxes, (*scores.shape, 4))
    results = []
    for own_boxes, own_scores in zip(boxes, scores, strict=True):
        kept = [
            _suppress(own_boxes[:, c], own_scores[:, c], per_class, *thresholds)[0] for c in range(classes)
        ]
        rows, labels = np.concatenate(kept), np.repeat(np.arange(classes), [len(k) for k in kept])
        best = np.argsort(-own_scores[rows, labels], kind="stable")[:length]
        chosen = rows[best], labels[best]
        corners = np.clip(own_boxes[chosen], 0, 1) if node.get("clip_boxes", True) else own_boxes[chosen]
        columns = corners, own_scores[chosen], chosen[1].astype(np.float32)
        results.append((*(_padded(column, length) for column in columns), np.int32(len(best))))
    return [np.stack(column) for column in zip(*results, strict=True)]


_INDICES = on_host(lambda node, *args: _suppress(*args)[0])

OPS = {
    "TopK": anywhere(_top_k, outputs=("values", "indices")),
    "TopKV2": anywhere(_top_k, static=(1,), outputs=("values", "indices")),
    "NonMaxSuppression": on_host(
        lambda node, boxes, scores, limit: _suppress(boxes, scores, limit, node.get("iou_threshold", 0.5))[0]
    ),
    "NonMaxSuppressionV2": _INDICES,
    "NonMaxSuppressionV3": _INDICES,
    "NonMaxSuppressionV4": on_host(_suppress_and_count, outputs=("selected_indices", "valid_outputs")),
    "NonMaxSuppressionV5": on_host(
        _suppress_and_count, outputs=("selected_indices", "selected_scores", "valid_outputs")
    ),
    "CombinedNonMaxSuppression": on_host(
        _combined, outputs=("nmsed_boxes", "nmsed_scores", "nmsed_classes", "valid_detections")
    ),
}
