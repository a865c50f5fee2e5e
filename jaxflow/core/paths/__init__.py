"""Every path, URL and pattern that jaxflow reads or writes. Only URLs need fsspec."""

from jaxflow.core.paths.fetching import Pieces, pieces_of
from jaxflow.core.paths.finding import Paths, StorageOptions, expand, find_files, locate
from jaxflow.core.paths.location import File, Location
from jaxflow.core.paths.parallel import in_parallel

__all__ = [
    "File",
    "Location",
    "Paths",
    "Pieces",
    "StorageOptions",
    "expand",
    "find_files",
    "in_parallel",
    "locate",
    "pieces_of",
]
