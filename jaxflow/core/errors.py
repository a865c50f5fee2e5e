"""Every error derives from `Error` and from the built-in that fits it."""

import reprlib
from collections.abc import Callable, Collection

import jax
import numpy as np

_MOST_ITEMS, _MOST_NAMES = 8, 30


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 2, 100, 100
        self.maxtuple = self.maxlist = self.maxdict = self.maxset = _MOST_ITEMS

    def repr1(self, x: object, level: int) -> str:
        if isinstance(x, np.ndarray | jax.Array) and x.size > _MOST_ITEMS:
            return f"an array of {x.dtype}{list(x.shape)}"
        return super().repr1(x, level)


def shown(value: object) -> str:
    """A user's value for a message. It may be anything, so a large one is cut short or only described."""
    return _Brief().repr(value)


def listing(names: Collection[str], show: Callable[[str], str] = repr) -> str:
    """Names for a message, cut short where there are very many."""
    first = ", ".join(map(show, list(names)[:_MOST_NAMES])) or "none"
    return first if len(names) <= _MOST_NAMES else f"{first} and {len(names) - _MOST_NAMES} more"


def printable(text: object) -> str:
    """One line with its control characters escaped, so that a name in a file cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


class Error(Exception):
    """The base of every error that jaxflow raises."""


class ArgumentError(Error, ValueError):
    """An argument has a value that cannot be used."""


class UsageError(Error, TypeError):
    """An object has the wrong type, or cannot do what was asked of it."""


class DataError(Error, ValueError):
    """The data has a shape, dtype or value that cannot be used."""


class RecordError(DataError):
    """One record of a host pipeline could not be read or processed."""


class FatalRecordError(RecordError):
    """A record failed, and those after it cannot be reached, so it may not be skipped."""


class WorkError(FatalRecordError):
    """Work on some records failed as a whole, as when a worker dies, so they are not tried again one by one."""


class OutOfRangeError(Error, IndexError):
    """An index lies outside a dataset."""


class TraceError(Error, TypeError):
    """A function cannot be compiled."""


class FormatError(Error, ValueError):
    """A file is damaged, or is not in the format it was read as."""


class StateError(Error, ValueError):
    """A stored state or checkpoint belongs to something else."""


class FileError(Error, OSError):
    """A file cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or folder does not exist."""


class ExistingFileError(FileError, FileExistsError):
    """Something is already there, and was left alone."""


class UnreachableFileError(FileError, FatalRecordError):
    """A file that holds records cannot be read now. Skipping them would lose sound data."""


class LostFileError(UnreachableFileError, MissingFileError):
    """A file that should hold records is not there."""


class BrokenFileError(FormatError, FatalRecordError):
    """A file is damaged in a way that hides the records after the damage."""


class ChangedFileError(BrokenFileError):
    """A file was cut or replaced after it was opened."""


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed."""
