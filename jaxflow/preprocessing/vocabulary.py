"""What the lookups and `TextVectorization` share: counting tokens, and the layout of their indices."""

import abc
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.columns import object_array
from jaxflow.core.errors import ArgumentError, DataError, TraceError, shown
from jaxflow.core.opaque import Opaque
from jaxflow.preprocessing.encoding import encode
from jaxflow.preprocessing.layer import Layer, Seen
from jaxflow.preprocessing.reading import Piece, as_array


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Vocabulary(Layer):
    """Indices run over the mask (in "int" mode, if there is one), the unknown slots, and the tokens."""

    max_tokens: int | None = None
    output_mode: str = "int"
    pad_to_max_tokens: bool = False
    vocabulary: Any = None
    idf_weights: Any = None

    @abc.abstractmethod
    def _reserved(self) -> tuple[Any, Any, int]:
        """The mask token, the token that stands for unknown ones, and the number of slots for those."""

    @abc.abstractmethod
    def _documents(self, data: Iterator[Piece]) -> Iterable[list[Any]]:
        """The tokens of each document in `data`, without gaps."""

    def _as_tokens(self, values: Any) -> list[Any]:
        """An array's values, flat, with `None` for each gap."""
        return strings(values, type(self).__name__).reshape(-1).tolist()

    def __post_init__(self) -> None:
        specials = self._specials
        if self.max_tokens is not None:
            self._set("max_tokens", integer(self.max_tokens, "max_tokens", len(specials) + 1))
        elif self.pad_to_max_tokens:
            raise ArgumentError("pad_to_max_tokens=True needs max_tokens.")
        if (self.idf_weights is not None) != (self.vocabulary is not None and self.output_mode == "tf_idf"):
            raise ArgumentError('idf_weights goes with a given vocabulary in "tf_idf" mode, which needs it.')
        if self.vocabulary is None:
            return
        if np.ndim(as_array(self.vocabulary)) != 1:
            raise ArgumentError(f"vocabulary must be a list of tokens, not {shown(self.vocabulary)}.")
        self._set("vocabulary", tuple(self._as_tokens(self.vocabulary)))
        repeated = [token for token, n in Counter([*self._excluded, *self._tokens]).items() if n > 1]
        if repeated:
            raise ArgumentError(f"vocabulary holds {repeated[0]!r}, which is repeated, reserved or a gap.")
        if self.vocabulary_size() > (self.max_tokens or np.inf):
            raise ArgumentError(f"max_tokens is {self.max_tokens}, but there are {self.vocabulary_size()}.")
        if self.idf_weights is not None:
            if np.shape(self.idf_weights) != (len(self.vocabulary),):
                raise ArgumentError(f"idf_weights needs {len(self.vocabulary)} numbers, one for each token.")
            self._set("idf_weights", tuple(map(float, self.idf_weights)))

    def get_vocabulary(self, include_special_tokens: bool = True) -> list[Any]:
        """The token of each index. Adapted tokens come commonest first, and ties in descending order."""
        return [*self._specials, *self._tokens] if include_special_tokens else list(self._tokens)

    def vocabulary_size(self) -> int:
        """The number of indices, the special ones included: the size of an embedding table."""
        return len(self._specials) + len(self._tokens)

    def _given(self) -> str | None:
        return None if self.vocabulary is None else "vocabulary"

    @property
    def _specials(self) -> tuple[Any, ...]:
        mask, unknown, slots = self._reserved()
        return (mask,) * (mask is not None and self.output_mode == "int") + (unknown,) * slots

    @property
    def _excluded(self) -> set[Any]:
        return {None, self._reserved()[0], *self._specials}

    @property
    def _first_unknown(self) -> int:
        return len(self._specials) - self._reserved()[2]

    @cached_property
    def _tokens(self) -> tuple[Any, ...]:
        self._require_fitted()
        specials = len(self._specials)
        if self.vocabulary is None:
            return tuple(self._seen["tokens"][: self.max_tokens and self.max_tokens - specials].tolist())
        return self.vocabulary[specials:] if self.vocabulary[:specials] == self._specials else self.vocabulary

    @cached_property
    def _table(self) -> dict[Any, int]:
        """The index of each known token. Outside "int" mode the mask has -1, and is not counted."""
        mask, unknown, slots = self._reserved()
        table = {token: index for index, token in enumerate(self._tokens, len(self._specials))}
        if slots:
            table[None] = self._first_unknown
        if slots == 1:
            table[unknown] = self._first_unknown
        if mask is not None:
            table[mask] = self._first_unknown - 1
        return table

    @cached_property
    def _idf(self) -> np.ndarray:
        if self.idf_weights is not None:
            weights = np.array(self.idf_weights)
        else:
            holding = self._seen["document_counts"][: len(self._tokens)]
            weights = np.log1p(self._seen["documents"] / (1 + holding))
        unknown = np.full(self.vocabulary_size() - len(weights), weights.sum() / max(len(weights), 1))
        return np.concatenate([unknown, weights, np.zeros(self._width - self.vocabulary_size())], dtype="f4")

    @property
    def _width(self) -> int:
        return self.max_tokens if self.pad_to_max_tokens and self.max_tokens else self.vocabulary_size()

    def _encode(self, indices: Any) -> Any:
        encoded = encode(indices, self.output_mode, self._width)
        if self.output_mode == "tf_idf":
            return encoded * self._idf.reshape((1,) * (encoded.ndim - 1) + (-1,))
        return encoded

    def _summarise(self, data: Iterator[Piece], seen: Seen) -> Seen:
        counts: Counter[Any] = Counter()
        holding: Counter[Any] = Counter()
        documents = int(seen.get("documents", 0))
        for counter, name in ((counts, "counts"), (holding, "document_counts")) if seen else ():
            counter.update(dict(zip(seen["tokens"].tolist(), seen[name].tolist(), strict=True)))
        for document in self._documents(data):
            counts.update(document)
            documents += 1
            if self.output_mode == "tf_idf":
                holding.update(set(document))
        tokens = sorted(
            counts.keys() - self._excluded, key=lambda token: (counts[token], token), reverse=True
        )
        if not tokens:
            return {}
        return {
            "tokens": object_array(tokens) if isinstance(tokens[0], str) else np.array(tokens, np.int64),
            "counts": np.array([counts[token] for token in tokens], np.int64),
            "document_counts": np.array([holding[token] for token in tokens], np.int64),
            "documents": np.array(documents, np.int64),
        }


def refuse_traced(value: Any, name: str) -> None:
    """Raise if `value` comes from a compiled function, where there are no strings."""
    if isinstance(value, Opaque | jax.core.Tracer):
        raise TraceError(
            f"{name} works on strings, so it cannot run in map() or under jit.\n"
            "    write:  dataset.host_map(layer)  or  dataset.host_map(lambda text, y: (layer(text), y))"
        )


def strings(values: Any, name: str) -> np.ndarray:
    """`values` as an object array of `str`, with `None` for each gap. Bytes are read as UTF-8."""
    refuse_traced(values, name)

    def text(item: Any) -> str | None:
        if isinstance(item, str):
            return str(item)
        if isinstance(item, bytes):
            try:
                return item.decode()
            except UnicodeDecodeError:
                raise DataError(f"{name}: {item[:40]!r} is not UTF-8. Decode it with host_map.") from None
        if item is None or (isinstance(item, float) and item != item):
            return None
        raise DataError(f"{name} takes a string or an array of strings, but met a {type(item).__name__}.")

    array = np.asarray(values, object)
    return object_array(map(text, array.flat)).reshape(array.shape)
