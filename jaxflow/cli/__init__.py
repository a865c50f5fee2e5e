"""The `jaxflow` command. Each subcommand is a module with `register(subparsers)`."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jaxflow
from jaxflow.cli import convert, evaluate, inspect, predict, train
from jaxflow.core.errors import Error


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxflow", description=jaxflow.__doc__)
    parser.add_argument("--version", action="version", version=f"jaxflow {jaxflow.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (train, evaluate, predict, inspect, convert):
        command.register(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 1 after an error, 130 after Ctrl-C."""
    args = make_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has what it wanted. Python must not flush into the pipe again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError, MemoryError) as error:
        print(f"jaxflow: error: {str(error) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jaxflow: interrupted", file=sys.stderr)
        return 130
    return 0


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"jaxflow: warning: {message}", file=sys.stderr)
