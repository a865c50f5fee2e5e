"""Reading files from end to end."""

import itertools
import operator
from collections.abc import Iterator, Sequence

from jaxflow.core.paths.location import File
from jaxflow.core.paths.parallel import in_parallel

Pieces = Iterator[bytes]

_PIECE_BYTES, _BYTES_AHEAD = 1 << 21, 1 << 24
_FIRST_PIECES = (1 << 16, 1 << 18)


def pieces_of(files: Sequence[File], start: int = 0, gradually: bool = False) -> Iterator[Pieces]:
    """The bytes of each file, the first from `start` on. Those of URLs are fetched ahead, across files too.

    `gradually` begins with small pieces and nothing ahead, so that a look at the first bytes fetches little.
    """
    first_sizes = _FIRST_PIECES if gradually else ()

    def ranges() -> Iterator[tuple[int, int, int]]:
        sizes, at = itertools.chain(first_sizes, itertools.repeat(_PIECE_BYTES)), start
        for number, file in enumerate(files):
            for size in sizes:
                yield number, at, (at := at + size)
                if at >= file.size:
                    break
            at = 0

    def fetch(wanted: tuple[int, int, int]) -> tuple[int, bytes]:
        return wanted[0], files[wanted[0]].read(*wanted[1:])

    sizes = [min(file.size, _PIECE_BYTES) for file in files if file.location.local is None]
    threads = min(_BYTES_AHEAD * len(sizes) // (sum(sizes) or 1), 32) or 1
    wanted = ranges()
    fetched = itertools.chain(
        map(fetch, itertools.islice(wanted, len(first_sizes))), in_parallel(fetch, wanted, threads)
    )
    for _, pieces in itertools.groupby(fetched, operator.itemgetter(0)):
        yield (piece for _, piece in pieces)
