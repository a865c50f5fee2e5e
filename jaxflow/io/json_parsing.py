"""Lines of JSON as Python's values. msgspec, if it is installed, is several times as fast as `json`."""

import contextlib
import functools
import json
import operator
import reprlib
from collections.abc import Callable
from typing import Any

from jaxflow.core.aliases import Json
from jaxflow.core.errors import FormatError
from jaxflow.io.records import Records

Members = dict[str, list[Json]]  # for each key, its value in each line, or None


def object_in(line: bytes) -> dict[str, Json]:
    """The message of its `FormatError` goes on from the line's name."""
    if (parse := _line_parser()) is not None:
        try:
            return parse(line)
        except Exception:  # Python writes NaN and lone surrogates, and only its own parser takes them.
            pass
    try:
        value = json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise FormatError(f" is not UTF-8 text ({error}). Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        cause = (
            f"{error.msg}, at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        )
        raise FormatError(
            f" is not JSON ({cause}): {reprlib.repr(line.decode().strip())}\n"
            "    each line must hold one whole object; mend it, or skip it with ignore_errors()"
        ) from None
    if not isinstance(value, dict):
        raise FormatError(
            f" holds {reprlib.repr(value)}, which is not an object.\n"
            "    each line must hold one; for other values, write:  read_text_lines(paths).host_map(json.loads)"
        )
    return value


def sound_objects(lines: list[bytes]) -> list[dict[str, Json]]:
    """The objects of those lines that hold one."""
    objects = []
    for line in lines:
        with contextlib.suppress(FormatError):
            objects.append(object_in(line))
    return objects


def members_of(objects: list[dict[str, Json]], keys: tuple[str, ...]) -> Members:
    return {key: [each.get(key) for each in objects] for key in keys}


def members_at_once(lines: Records, keys: tuple[str, ...], allows_others: bool) -> Members | None:
    """`members_of` these lines in half the time, or None if any of them needs a closer look."""
    if (parse := _lines_parser(keys, allows_others)) is None:
        return None
    data = memoryview(lines.data)
    views = [data[a:b] for a, b in zip(lines.starts.tolist(), lines.stops.tolist(), strict=True)]
    try:
        # msgspec lets a value go on past its line's end, but no value can hold two nulls without a comma.
        values = parse(b"\nnull null\n".join(views))
        objects = values[::3]
        members = {key: list(map(operator.attrgetter(f"key{n}"), objects)) for n, key in enumerate(keys)}
    except Exception:
        return None
    return members if len(values) == 3 * len(lines) - 2 else None


@functools.cache
def _line_parser() -> Callable[[bytes], dict[str, Json]] | None:
    with contextlib.suppress(ImportError):
        import msgspec

        return msgspec.json.Decoder(dict).decode
    return None


@functools.cache
def _lines_parser(keys: tuple[str, ...], allows_others: bool) -> Callable[[bytes], list[object]] | None:
    with contextlib.suppress(ImportError, ValueError):  # It refuses names with quotes and the like.
        import msgspec

        names = {f"key{n}": key for n, key in enumerate(keys)}
        fields: list[Any] = [(name, Any, None) for name in names]
        line = msgspec.defstruct(
            "Line", fields, rename=names, forbid_unknown_fields=not allows_others, gc=False
        )
        return msgspec.json.Decoder(line | None).decode_lines
    return None
