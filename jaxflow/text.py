"""Targets and attention masks for a language model, from the rows of `Dataset.pack`.

Both functions are traceable, and take a row or a batch.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxflow.core.aliases import Element
from jaxflow.core.errors import DataError

__all__ = ["causal_mask", "next_token"]

_FIELDS = ("tokens", "segment_ids", "positions")


def next_token(row: Element) -> tuple[dict[str, jax.Array], jax.Array, jax.Array]:
    """Turn a row of `pack` into `(inputs, targets, weight)` for predicting the next token, as `fit` takes them.

    Each is one token shorter than the row. `inputs` is a dict of `tokens`, `segment_ids` and `positions`. The
    weight is 0 where the target is padding or the first token of another sequence.

    To leave prompts out of the loss, pack dicts of `ids` and a `loss_mask`. Each target's weight is then
    multiplied by its mask.

    Examples:
        >>> rows = jf.Dataset.from_tensor_slices(jf.Ragged.from_list([[5, 6, 7], [8, 9]])).pack(6)
        >>> inputs, targets, weight = rows.map(jf.text.next_token)[0]
        >>> inputs["tokens"].tolist(), targets.tolist(), weight.tolist()
        ([5, 6, 7, 8, 9], [6, 7, 8, 9, 0], [1.0, 1.0, 0.0, 1.0, 0.0])
    """
    if not isinstance(row, Mapping) or not row.keys() >= set(_FIELDS):
        raise DataError(
            f"next_token() takes a dict of tokens, segment_ids and positions, not {_sketch(row)}.\n"
            "    write:  sequences.pack(length + 1).map(jf.text.next_token)"
        )
    segments, positions = jnp.asarray(row["segment_ids"]), jnp.asarray(row["positions"])
    tokens, mask = _ids_and_mask(row["tokens"], segments.shape)
    if segments.shape[-1] < 2:
        raise DataError("next_token() needs rows of at least 2 steps: one input, and one target.")
    follows = (segments[..., 1:] == segments[..., :-1]) & (segments[..., 1:] > 0)
    weight = follows.astype(jnp.float32) if mask is None else jnp.where(follows, mask[..., 1:], 0)
    inputs = {name: each[..., :-1] for name, each in zip(_FIELDS, (tokens, segments, positions), strict=True)}
    return inputs, tokens[..., 1:], weight


def causal_mask(segment_ids: ArrayLike) -> jax.Array:
    """Make the attention mask of a packed row, so that a token sees only its own sequence, up to itself.

    `mask[..., query, key]` is true where attention is allowed. Padding attends to padding, since a query with
    nothing to attend to would give NaN.

    Examples:
        >>> jf.text.causal_mask(np.array([1, 1, 2])).astype(int).tolist()
        [[1, 0, 0], [1, 1, 0], [0, 0, 1]]
    """
    segments = jnp.asarray(segment_ids)
    if not segments.ndim:
        raise DataError("causal_mask() takes the segment_ids of a row or a batch, not a scalar.")
    return jnp.tril(segments[..., :, None] == segments[..., None, :])


def _ids_and_mask(tokens: Element, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array | None]:
    fields = dict(tokens) if isinstance(tokens, Mapping) else {"ids": tokens}
    fits = all(getattr(each, "shape", None) == shape for each in fields.values())
    if not fits or fields.keys() - {"loss_mask"} != {"ids"}:
        raise DataError(
            "next_token() needs packed tokens that are one number for each step, or a dict of such `ids` and a "
            f"`loss_mask`, not {_sketch(tokens)}. Choose and name the fields with map(), before pack()."
        )
    mask = fields.get("loss_mask")
    return jnp.asarray(fields["ids"]), None if mask is None else jnp.asarray(mask, jnp.float32)


def _sketch(tree: Element) -> str:
    return str(jax.tree.map(lambda leaf: list(jnp.shape(leaf)), tree))
