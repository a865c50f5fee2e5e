"""What programs are written against. A line of public_names.txt may be added or extended, never removed."""

from pathlib import Path

import pytest

from docs import make_api
from jaxflow.cli import make_parser


def command_lines():
    commands = next(action.choices for action in make_parser()._actions if action.choices)
    for name, parser in commands.items():
        for action in parser._actions:
            choices = f" {{{','.join(map(str, action.choices))}}}" if action.choices else ""
            yield f"jaxflow {name} {' '.join(action.option_strings) or action.dest.upper()}{choices}"


def public_lines():
    return [*(make_api.signature(name, value) for _, name, value in make_api.public()), *command_lines()]


def test_names_signatures_and_flags_are_as_pinned():
    assert public_lines() == Path(__file__).with_name("public_names.txt").read_text().splitlines()


def test_the_api_reference_is_current():
    if Path(make_api.__file__).with_name("api.md").read_text(encoding="utf-8") != make_api.page():
        pytest.fail("Run python docs/make_api.py")
