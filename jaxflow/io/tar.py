"""The members of a tar archive, found in bytes that may stop anywhere. `tarfile` needs a whole file, and is slow."""

from collections.abc import Iterator
from typing import NamedTuple

_BLOCK = 512
ZEROS = bytes(_BLOCK)
_FILES, _FOLDERS = b"07\0", b"5D"
# Headers that are no member: pax's for one member and for all, GNU's long name and long link, and a label.
_PAX, _LONG_NAME, _OTHER_NOTES = b"x", b"L", b"gKV"


class Member(NamedTuple):
    name: str
    is_file: bool  # and not a link, a device or a sparse file
    first_header: int
    start: int
    stop: int  # may lie past the bytes at hand


class HeaderError(Exception):
    """What should be a header, at the offset in `args`, is none."""


def members(data: bytes | memoryview) -> Iterator[Member]:
    """All but folders. Zeros between archives are passed over. The last member may be unfinished."""
    at = first = 0
    notes: dict[bytes, bytes] = {}
    while at + _BLOCK <= len(data):
        header, start = bytes(data[at : at + _BLOCK]), at + _BLOCK
        if header == ZEROS:
            at = first = start
            continue
        kind = header[156:157]
        try:
            if sum(header) - sum(header[148:156]) + 8 * ord(" ") != _number(header[148:156]):
                raise ValueError
            is_note = kind in _PAX + _LONG_NAME + _OTHER_NOTES
            size = int(notes[b"size"]) if b"size" in notes and not is_note else _number(header[124:136])
            if size < 0:
                raise ValueError
            stop = start + size * (kind not in b"123456")
            if is_note and stop <= len(data):
                notes |= _notes(kind, bytes(data[start:stop]))
        except ValueError:
            raise HeaderError(at) from None
        at = stop + -stop % _BLOCK
        if is_note:
            continue
        prefix = _text(header[345:500]) if header[257:263] == b"ustar\0" else b""
        name = notes.get(b"path") or (prefix and prefix + b"/") + _text(header[:100])
        if kind not in _FOLDERS and not name.endswith(b"/"):
            is_file = kind in _FILES and not any(key.startswith(b"GNU.sparse") for key in notes)
            yield Member(name.decode(errors="surrogateescape"), is_file, first, start, stop)
        first, notes = at, {}


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int:
    """Octal digits, or GNU's base 256."""
    return int.from_bytes(field[1:]) if field[0] == 0x80 else int(_text(field).strip() or b"0", 8)


def _notes(kind: bytes, content: bytes) -> dict[bytes, bytes]:
    """What a header says of the next member. pax has records of the form "length key=value" and a line end."""
    notes, at = {b"path": _text(content)} if kind == _LONG_NAME else {}, 0
    while kind == _PAX and at < len(content):
        space = content.index(b" ", at)
        if (at := at + int(content[at:space])) <= space:
            raise ValueError
        key, _, value = content[space + 1 : at - 1].partition(b"=")
        notes[key] = value
    return notes
