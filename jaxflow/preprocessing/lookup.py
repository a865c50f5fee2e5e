"""Strings and integers as indices into a vocabulary."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn, Self

import jax
import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.columns import object_array
from jaxflow.core.device import narrow
from jaxflow.core.errors import ArgumentError, DataError, TraceError, shown
from jaxflow.core.extras import import_extra
from jaxflow.preprocessing.reading import Piece, blocks
from jaxflow.preprocessing.vocabulary import Vocabulary, refuse_traced, strings


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Lookup(Vocabulary):
    num_oov_indices: int = 1
    mask_token: Any = None
    oov_token: Any = None
    invert: bool = False

    def __post_init__(self) -> None:
        self._choice("output_mode", "int", "one_hot", "multi_hot", "count", "tf_idf")
        self._set("num_oov_indices", integer(self.num_oov_indices, "num_oov_indices", 0))
        for name in ("mask_token", "oov_token"):
            self._set(name, self._as_tokens([getattr(self, name)])[0])
        if self.oov_token is None or (self.num_oov_indices and self.oov_token == self.mask_token):
            raise ArgumentError(
                f"oov_token must be a token other than mask_token, not {shown(self.oov_token)}."
            )
        if self.invert and self.output_mode != "int":
            raise ArgumentError('invert=True needs output_mode="int".')
        super().__post_init__()

    def inverse(self) -> Self:
        """The same vocabulary, looked up the other way: for turning predicted indices into tokens."""
        self._require_fitted()
        return replace(self, invert=not self.invert)._having(self._seen)

    def _reserved(self) -> tuple[Any, Any, int]:
        return self.mask_token, self.oov_token, self.num_oov_indices

    def _documents(self, data: Iterator[Piece]) -> Iterable[list[Any]]:
        if self.output_mode != "tf_idf":
            return (self._as_tokens(block) for block, _ in blocks(data))
        arrays = (np.atleast_1d(piece.array) for piece in data)
        return (self._as_tokens(array[row]) for array in arrays for row in np.ndindex(array.shape[:-1]))

    def _tokens_at(self, indices: Any, tokens: np.ndarray) -> Any:
        """`tokens[indices]`, where the last token stands for every index out of range."""
        indices, xp = self._numbers(indices)
        if indices.dtype.kind not in "iu":
            raise DataError(f"An inverted {type(self).__name__} takes integer indices, not {indices.dtype}.")
        indices, last = indices.astype(int), len(tokens) - 1
        return xp.asarray(tokens)[xp.where((indices >= 0) & (indices < last), indices, last)]

    def _unknown(self, token: Any) -> NoReturn:
        raise DataError(
            f"{type(self).__name__} does not know {token!r}, and has num_oov_indices=0. Add it to the "
            "vocabulary, or give unknown values an index with num_oov_indices=1."
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StringLookup(_Lookup):
    """Strings as indices, for `host_map`. By default 0 is any unknown string, and tokens start at 1.

    Give a `vocabulary`, or `adapt`. `max_tokens` counts the special indices too. `mask_token` gets
    index 0, ahead of the `num_oov_indices` for unknown strings; with none of those, an unknown string
    is an error. `output_mode` is "int", "one_hot", "multi_hot", "count" or "tf_idf".

    Examples:
        >>> colours = jf.preprocessing.StringLookup().adapt(["red", "blue", "red"])
        >>> colours(["blue", "green"]).tolist(), colours.inverse()(1)
        ([2, 0], 'red')
    """

    mask_token: str | None = None
    oov_token: str = "[UNK]"

    def __call__(self, x: Any) -> Any:
        """The int32 index of each string, or a float32 encoding; if inverted, the string of each index."""
        if self.invert:
            refuse_traced(x, "StringLookup")
            return self._tokens_at(np.asarray(x), self._strings)
        table, words = self._table, strings(x, "StringLookup")
        indices = [table[word] if word in table else self._slot(word) for word in words.flat]
        return self._encode(np.array(indices, np.int32).reshape(words.shape))

    @cached_property
    def _strings(self) -> np.ndarray:
        return object_array([*self.get_vocabulary(), self.oov_token])

    def _slot(self, word: str) -> int:
        if self.num_oov_indices < 2:
            return self._first_unknown if self.num_oov_indices else self._unknown(word)
        # TensorFlow's hash, so that the slots are those of a Keras model.
        fingerprint = import_extra("farmhash", "hashing").fingerprint64(word)
        return int(self._first_unknown + fingerprint % self.num_oov_indices)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class IntegerLookup(_Lookup):
    """Integers as indices, with the arguments of `StringLookup`. Traceable, unless `num_oov_indices=0`.

    Whole floats count as integers, and a gap (NaN) is unknown.

    Examples:
        >>> jf.preprocessing.IntegerLookup().adapt([10, 9, 2, 2, 100, -5]).get_vocabulary()
        [-1, 2, 100, 10, 9, -5]
    """

    mask_token: int | None = None
    oov_token: int = -1

    def __call__(self, x: Any) -> Any:
        """The int32 index of each integer, or a float32 encoding; if inverted, the integer of each index."""
        if self.invert:
            tokens = self._integers
            return self._tokens_at(x, narrow(tokens, "IntegerLookup") if isinstance(x, jax.Array) else tokens)
        keys, indices = self._sorted
        if isinstance(x, jax.core.Tracer) and not self.num_oov_indices:
            raise TraceError(
                "IntegerLookup(num_oov_indices=0) raises on an unknown value, which compiled code cannot.\n"
                "    write:  dataset.host_map(layer)  or keep the default, num_oov_indices=1"
            )
        given, xp = self._numbers(x)
        x, whole = _whole_numbers(given, xp)
        fits = (keys >= np.iinfo(x.dtype).min) & (keys <= np.iinfo(x.dtype).max)
        # The extra entry is what a search past the last key finds.
        keys, indices = np.append(keys[fits], 0).astype(x.dtype), np.append(indices[fits], 0)
        place = xp.searchsorted(keys[:-1], x)
        known = whole & (place < len(keys) - 1) & (xp.asarray(keys)[place] == x)
        if not self.num_oov_indices and not known.all():
            self._unknown(np.asarray(given)[~np.asarray(known)][0].item())
        slot = self._first_unknown + (x % max(self.num_oov_indices, 1)).astype(np.int32)
        return self._encode(xp.where(known, xp.asarray(indices, np.int32)[place], slot))

    @cached_property
    def _integers(self) -> np.ndarray:
        return np.array([*self.get_vocabulary(), self.oov_token], np.int64)

    @cached_property
    def _sorted(self) -> np.ndarray:
        pairs = sorted(pair for pair in self._table.items() if pair[0] is not None)
        return np.array(pairs, np.int64).reshape(-1, 2).T

    def _as_tokens(self, values: Any) -> list[Any]:
        given = self._numbers(values)[0].reshape(-1)
        numbers, whole = _whole_numbers(np.asarray(given), np)
        if (wrong := given[(~whole & (given == given)) | (numbers > 2**63 - 1)]).size:
            raise DataError(f"IntegerLookup takes 64-bit integers, not {wrong[0]}. Try Discretization.")
        tokens = numbers.astype(object)
        tokens[~whole] = None
        return tokens.tolist()


def _whole_numbers(x: Any, xp: Any) -> tuple[Any, Any]:
    """`x` as integers of at least 32 bits, and where that is its value. Elsewhere they are 0."""
    if x.dtype.kind in "iub":
        return x.astype(np.int32) if x.dtype.itemsize < 4 else x, xp.ones(x.shape, bool)
    x = x.astype(float)
    whole = (x == xp.floor(x)) & (abs(x) < 2.0 ** (8 * x.dtype.itemsize - 1))
    return xp.where(whole, x, 0).astype(int), whole
