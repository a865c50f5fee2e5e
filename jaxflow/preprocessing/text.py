"""Text as token indices or as a bag of words."""

import re
import string
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError
from jaxflow.preprocessing.reading import Piece, blocks
from jaxflow.preprocessing.vocabulary import Vocabulary, strings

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
    None: lambda text: [text],
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TextVectorization(Vocabulary):
    """Standardises text, splits it, forms n-grams and looks them up. For `host_map`.

    In "int" mode 0 is padding, 1 an unknown word, and words start at 2; rows are padded and cut at
    the end, to `output_sequence_length` or the batch's longest. In "multi_hot", "count" and "tf_idf"
    modes 0 is unknown, and words start at 1. `max_tokens` counts the special indices too.

    `standardize` is "lower_and_strip_punctuation", "lower", "strip_punctuation", `None` or a function
    of one string; `split` is "whitespace", "character", `None` or a function that returns a list.
    `ngrams=2` means widths 1 and 2, and a tuple lists the widths.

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
        for name, choices in (("standardize", _STANDARDIZE), ("split", _SPLIT)):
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
        shape = texts.shape[:-1] if texts.shape[1:] == (1,) else texts.shape
        rows = [self._tokenize(text)[: self.output_sequence_length] for text in texts.flat]
        width = self.output_sequence_length or max(map(len, rows), default=0)
        indices = np.full((len(rows), width), table[""], np.int32)
        for number, row in enumerate(rows):
            indices[number, : len(row)] = [table.get(token, unknown) for token in row]
        if self.split is None and self.output_mode == "int" and not self.output_sequence_length:
            return indices.reshape(texts.shape)
        return self._encode(indices.reshape(*shape, width))

    def _reserved(self) -> tuple[Any, Any, int]:
        return "", "[UNK]", 1

    def _documents(self, data: Iterator[Piece]) -> Iterable[list[Any]]:
        texts = (text for block, _ in blocks(data) for text in self._as_tokens(block))
        return (self._tokenize(text) for text in texts if text is not None)

    def _tokenize(self, text: str | None) -> list[str]:
        standardize, split, text = self.standardize, self.split, text or ""
        text = standardize(text) if callable(standardize) else text.translate(_STANDARDIZE[standardize])
        words = list(split(text)) if callable(split) else _SPLIT[split](text)
        if not isinstance(self.ngrams, tuple):
            return words
        return [" ".join(words[i : i + n]) for n in self.ngrams for i in range(len(words) - n + 1)]
