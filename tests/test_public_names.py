"""What programs are written against. A line of public_names.txt may be added or extended, never removed."""

import re
from pathlib import Path

import jaxflow as jf
from jaxflow.cli import make_parser
from tests import public


def command_lines():
    commands = next(action.choices for action in make_parser()._actions if action.choices)
    for name, parser in commands.items():
        for action in parser._actions:
            choices = f" {{{','.join(map(str, action.choices))}}}" if action.choices else ""
            yield f"jaxflow {name} {' '.join(action.option_strings) or action.dest.upper()}{choices}"


def public_lines():
    return [*(public.signature(name, value) for name, value in public.public()), *command_lines()]


def test_names_signatures_and_flags_are_as_pinned():
    assert public_lines() == Path(__file__).with_name("public_names.txt").read_text().splitlines()


def test_the_api_reference_asks_for_every_public_name():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    returned = [f"{each.__module__}.{each.__name__}" for each in public.RETURNED]
    assert sorted(re.findall(r"^::: (.*)", page, re.MULTILINE)) == sorted(
        [*(f"jaxflow.{name}" for name in jf.__all__), *returned]
    )
