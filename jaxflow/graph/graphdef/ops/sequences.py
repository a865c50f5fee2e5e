"""Recurrent cells and CTC decoding."""

import heapq
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.graph.graphdef.nodes import Node
from jaxflow.graph.graphdef.ops.table import anywhere, on_device, on_host


def _reverse_sequence(xp: Any, node: Node, x: Any, lengths: Any) -> Any:
    axes = (node.get("batch_dim", 0), node["seq_dim"])
    x = xp.moveaxis(x, axes, (0, 1))
    steps, lengths = xp.arange(x.shape[1]), lengths[:, None]
    order = xp.where(steps < lengths, lengths - 1 - steps, steps)
    return xp.moveaxis(
        xp.take_along_axis(x, order.reshape(order.shape + (1,) * (x.ndim - 2)), 1), (0, 1), axes
    )


def _lstm_cell(node: Node, x: Any, cell: Any, h: Any, w: Any, wci: Any, wcf: Any, wco: Any, b: Any) -> Any:
    is_v2 = node.op == "BlockLSTMV2"
    i, second, third, o = jnp.split(jnp.concatenate([x, h], 1) @ w + b, 4, 1)
    candidate, f = (third, second) if is_v2 else (second, third)
    if not node.get("use_peephole", False):
        wci = wcf = wco = 0
    i = jax.nn.sigmoid(i + cell * wci)
    f = jax.nn.sigmoid(f + cell * wcf + node.get("forget_bias", 0.0 if is_v2 else 1.0))
    candidate = jnp.tanh(candidate)
    cell = candidate * i + cell * f
    if (limit := node.get("cell_clip", 0.0 if is_v2 else 3.0)) > 0:
        cell = jnp.clip(cell, -limit, limit)
    o, squashed = jax.nn.sigmoid(o + cell * wco), jnp.tanh(cell)
    return i, cell, f, o, candidate, squashed, squashed * o


def _lstm(node: Node, length: Any, xs: Any, cell: Any, h: Any, *weights: Any) -> Any:
    def step(state: Any, x: Any) -> Any:
        gates = _lstm_cell(node, x, *state, *weights)
        return (gates[1], gates[6]), gates

    within = (jnp.arange(xs.shape[0]) < length)[:, None, None]
    return [jnp.where(within, gate, 0) for gate in jax.lax.scan(step, (cell, h), xs)[1]]


def _gru_cell(
    node: Node, x: Any, h: Any, w_gates: Any, w_candidate: Any, b_gates: Any, b_candidate: Any
) -> Any:
    reset, update = jnp.split(jax.nn.sigmoid(jnp.concatenate([x, h], 1) @ w_gates + b_gates), 2, 1)
    candidate = jnp.tanh(jnp.concatenate([x, h * reset], 1) @ w_candidate + b_candidate)
    return reset, update, candidate, update * h + (1 - update) * candidate


def _sparse(rows: Sequence[Sequence[int]]) -> tuple[np.ndarray, ...]:
    """Rows of labels as the indices, values and shape of a sparse tensor."""
    indices = [(row, column) for row, labels in enumerate(rows) for column in range(len(labels))]
    shape = [len(rows), max(map(len, rows), default=0)]
    parts = np.reshape(indices, (-1, 2)), list(itertools.chain(*rows)), shape
    return tuple(np.array(part, np.int64) for part in parts)


def _sequences(logits: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    if lengths.shape != logits.shape[1:2] or not all(0 <= length <= len(logits) for length in lengths):
        raise ValueError(f"it needs one length from 0 to {len(logits)} for each sequence")
    return [logits[:length, row] for row, length in enumerate(lengths)]


def _merged(labels: Sequence[int], merge: bool) -> list[int]:
    return [label for label, _ in itertools.groupby(labels)] if merge else list(labels)


def _greedy(node: Node, logits: np.ndarray, lengths: np.ndarray) -> Any:
    blank, merge = node.get("blank_index", -1) % logits.shape[2], node.get("merge_repeated", False)
    sequences = _sequences(logits, lengths)
    rows = [[c for c in _merged(steps.argmax(1).tolist(), merge) if c != blank] for steps in sequences]
    return *_sparse(rows), np.array([-steps.max(1).sum() for steps in sequences], logits.dtype)[:, None]


def _log_sum(a: float, b: float) -> float:
    high, low = max(a, b), min(a, b)
    return high if low == -math.inf else high + math.log1p(math.exp(low - high))


# The log probabilities of a prefix: in all, ending in a blank, and ending in its last label.
Beams = dict[tuple[int, ...], tuple[float, float, float]]


def _advance(beams: Beams, scores: np.ndarray, width: int) -> Beams:
    """The best prefixes after one more frame, pruned in TensorFlow's order so that the same ones survive."""
    frame = scores.tolist()
    new: Beams = {}
    children: dict[tuple[int, ...], list[int]] = {}
    for prefix, (total, _, label) in beams.items():
        if prefix:
            if parent := beams.get(prefix[:-1]):
                label = _log_sum(label, parent[prefix[-2:-1] == prefix[-1:]])
                children.setdefault(prefix[:-1], []).append(prefix[-1])
            label += frame[prefix[-1]]
        new[prefix] = (_log_sum(total + frame[-1], label), total + frame[-1], label)
    heap = [(entry[0], prefix) for prefix, entry in new.items()]
    heapq.heapify(heap)
    closed = set()
    for prefix, (total, blank, _) in sorted(beams.items(), key=lambda item: -item[1][0]):
        worst = heap[0][0] if len(heap) >= width else -math.inf
        if total <= worst or prefix in closed:
            continue
        for last in sorted(
            {*np.flatnonzero(scores[:-1] + total > worst).tolist(), *children.get(prefix, ())}
        ):
            longer = (*prefix, last)
            if longer in new:
                continue
            score = frame[last] + (blank if prefix[-1:] == (last,) else total)
            if score <= (heap[0][0] if len(heap) >= width else -math.inf):
                closed.add(longer)  # If it was a beam and has dropped out, it grows no further.
                continue
            new[longer] = (score, -math.inf, score)
            heapq.heappush(heap, (score, longer))
            if len(heap) > width:
                del new[heapq.heappop(heap)[1]]
    return new


def _beam_search(node: Node, logits: np.ndarray, lengths: np.ndarray) -> Any:
    count, merge = node["top_paths"], node.get("merge_repeated", True)
    ranked = []
    for steps in _sequences(logits, lengths):
        beams: Beams = {(): (0.0, 0.0, -math.inf)}
        steps = steps.astype(float)
        for scores in steps - np.logaddexp.reduce(steps, 1, keepdims=True):
            beams = _advance(beams, scores, node["beam_width"])
        if len(beams) < count:
            raise ValueError(f"a sequence has fewer than {count} paths")
        ranked.append(sorted(beams.items(), key=lambda item: -item[1][0])[:count])
    paths = [_sparse([_merged(best[rank][0], merge) for best in ranked]) for rank in range(count)]
    totals = np.array([[entry[0] for _, entry in best] for best in ranked], logits.dtype).reshape(-1, count)
    return *itertools.chain(*zip(*paths, strict=True)), totals


_GATES = ("i", "cs", "f", "o", "ci", "co", "h")
_DECODED = ("decoded_indices", "decoded_values", "decoded_shape", "log_probability")

OPS = {
    "ReverseSequence": anywhere(_reverse_sequence),
    "LSTMBlockCell": on_device(_lstm_cell, outputs=_GATES),
    "BlockLSTM": on_device(_lstm, outputs=_GATES),
    "BlockLSTMV2": on_device(_lstm, outputs=_GATES),
    "GRUBlockCell": on_device(_gru_cell, outputs=("r", "u", "c", "h")),
    "CTCGreedyDecoder": on_host(_greedy, outputs=_DECODED),
    "CTCBeamSearchDecoder": on_host(_beam_search, outputs=_DECODED),
}
