"""Real English text, from three Debian packages, cut into documents of a few paragraphs."""

import gzip
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

# Each source's package, folder and files.
SOURCES = {
    "dictionary": ("dict-gcide", "/usr/share/dictd", "gcide.dict.dz"),
    "linux": ("linux-doc-6.1", "/usr/share/doc/linux-doc-6.1/Documentation", "**/*.rst.gz"),
    "python": ("python3.11-doc", "/usr/share/doc/python3.11/html/_sources", "**/*.rst.txt"),
}
# A document ends with the paragraph that takes it past the next of these lengths, in characters.
_LENGTHS = (100, 1500, 400, 60, 2500, 250, 800)


def documents(source: str) -> Iterator[str]:
    package, folder, pattern = SOURCES[source]
    paths = sorted(Path(folder).glob(pattern))
    if not paths:
        raise SystemExit(f"This benchmark reads text from {folder}. Install Debian's {package}.")
    lengths, document = itertools.cycle(_LENGTHS), ""
    length = next(lengths)
    for path in paths:
        raw = path.read_bytes() if path.suffix == ".txt" else gzip.decompress(path.read_bytes())
        for paragraph in re.split(r"(?<=\n\n)", raw.decode(errors="replace")):
            document += paragraph
            if len(document) >= length:
                yield document
                document, length = "", next(lengths)


def mixed_documents(count: float) -> list[str]:
    """`count` documents from all the sources in turn, going round as often as that takes."""
    turns = zip(*(itertools.cycle(documents(source)) for source in SOURCES), strict=True)
    return list(itertools.islice(itertools.chain.from_iterable(turns), int(count)))
