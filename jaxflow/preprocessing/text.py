"""Text as token indices or as a bag of words."""

import math
import re
import string
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError
from jaxflow.preprocessing.reading import Piece
from jaxflow.preprocessing.vocabulary import Vocabulary, strings

_GAP = np.array(None)

# Keras changes ASCII alone: "É" keeps its case, curly quotes stay, and a no-break space does not split.
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_STRIP = str.maketrans("", "", string.punctuation)
_STANDARDIZE: dict[Any, dict[int, Any]] = {
    "lower_and_strip_punctuation": _LOWER | _STRIP,
    "lower": _LOWER,
    "strip_punctuation": _STRIP,
    None: {},
}
_SPLIT: dict[Any, Callable[[str], list[str]]] = {
    "whitespace": re.compile(r"\S+", re.ASCII).findall,
    "character": list,
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TextVectorization(Vocabulary):
    """Standardises text, splits it, forms n-grams and looks them up. For `host_map`.

    In "int" mode 0 is padding, 1 an unknown word, and words start at 2; rows are padded and cut at
    the end, to `output_sequence_length` or the batch's longest. In "multi_hot", "count" and "tf_idf"
    modes 0 is unknown, and words start at 1. `max_tokens` counts the special indices too.

    `standardize` is "lower_and_strip_punctuation", "lower", "strip_punctuation", `None` or a function
    of one string. `split` is "whitespace", "character", a function that returns a list, or `None` if
    the last axis holds tokens already. `ngrams=2` means widths 1 and 2, and a tuple lists the widths.

    Examples:
        >>> words = jf.preprocessing.TextVectorization().adapt(["The cat sat.", "the dog, the DOG!"])
        >>> words(["the dog saw", "cat"]).tolist()
        [[2, 3, 1], [5, 0, 0]]
    """

    standardize: str | Callable[[str], str] | None = "lower_and_strip_punctuation"
    split: str | Callable[[str], list[str]] | None = "whitespace"
    ngrams: int | tuple[int, ...] | None = None
    output_sequence_length: int | None = None

    def __post_init__(self) -> None:
        self._choice("output_mode", "int", "multi_hot", "count", "tf_idf")
        for name, choices in (("standardize", _STANDARDIZE), ("split", [*_SPLIT, None])):
            if not callable(getattr(self, name)):
                self._choice(name, *choices)
        if self.ngrams is not None:
            given: Any = self.ngrams
            widths = given if np.ndim(given) else range(1, integer(given, "ngrams", 1) + 1)
            self._set("ngrams", tuple(integer(width, "A width in ngrams", 1) for width in widths))
        if (length := self.output_sequence_length) is not None:
            self._set("output_sequence_length", integer(length, "output_sequence_length", 1))
            if self.output_mode != "int":
                raise ArgumentError('output_sequence_length needs output_mode="int".')
        super().__post_init__()

    def __call__(self, x: Any) -> np.ndarray:
        """A row for a string, or rows for an array of them: int32 in "int" mode, else float32."""
        table, unknown = self._table, self._first_unknown
        texts = strings(x, "TextVectorization")
        shape = self._document_shape(texts)
        rows = [tokens[: self.output_sequence_length] for tokens in self._tokenize(texts)]
        width = self.output_sequence_length or max(map(len, rows), default=0)
        indices = np.full((len(rows), width), table[""], np.int32)
        for number, row in enumerate(rows):
            indices[number, : len(row)] = [table.get(token, unknown) for token in row]
        is_token = self.split is None and texts.ndim == 0 and width == 1
        return self._encode(indices.reshape(() if is_token else (*shape, width)))

    def _reserved(self) -> tuple[Any, Any, int]:
        return "", "[UNK]", 1

    def _documents(self, data: Iterator[Piece]) -> Iterable[list[Any]]:
        for piece in data:
            texts = strings(piece.array, "TextVectorization")
            yield from self._tokenize(texts if self.split is None else texts[np.not_equal(texts, _GAP)])

    def _document_shape(self, texts: np.ndarray) -> tuple[int, ...]:
        return texts.shape[:-1] if self.split is None or texts.shape[1:] == (1,) else texts.shape

    def _tokenize(self, texts: np.ndarray) -> Iterator[list[str]]:
        """The tokens of each document."""
        standardize, split = self.standardize, self.split
        clean = standardize if callable(standardize) else methodcaller("translate", _STANDARDIZE[standardize])
        count = math.prod(self._document_shape(texts))
        for document in texts.reshape(count, texts.size // max(count, 1)):
            words = [clean(text or "") for text in document]
            if split is not None:
                words = list((split if callable(split) else _SPLIT[split])(words[0]))
            if isinstance(self.ngrams, tuple):
                words = [" ".join(words[i : i + n]) for n in self.ngrams for i in range(len(words) - n + 1)]
            yield words
