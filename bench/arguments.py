"""The command-line arguments that the suite and the accelerator benchmark share."""

import argparse
import math
import os
from collections.abc import Collection
from pathlib import Path


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def count(text: str) -> int:
    positive(text)
    return int(text)


def _interpreter(text: str) -> tuple[str, str]:
    module, _, path = text.partition("=")
    if not module or not path:
        raise argparse.ArgumentTypeError(f"it takes MODULE=PATH, not {text!r}")
    return module, os.path.abspath(path)


def shared_parser(command: str, description: str | None, works: Collection[str]) -> argparse.ArgumentParser:
    def work(name: str) -> str:
        if name not in works:
            raise argparse.ArgumentTypeError(f"there is no work named {name}")
        return name

    parser = argparse.ArgumentParser(command, description=description)
    add = parser.add_argument
    add("works", nargs="*", type=work, metavar="WORK", help=f"any of {', '.join(works)}; all by default")
    add("--only", nargs="+", metavar="CONTENDER", help="run just these contenders")
    add("--rounds", type=count, default=9, help="turns for each contender (9)")
    add("--seconds", type=float, default=0.3, help="a turn repeats its pass for so long (0.3)")
    add("--scale", type=positive, default=1, help="multiplies the amount of data (1)")
    add(
        "--python",
        action="append",
        type=_interpreter,
        default=[],
        metavar="MODULE=PATH",
        help="the interpreter for a peer that lives in another environment, as in torch=env/bin/python",
    )
    add("--out", type=Path, default=Path("build/bench"), help="the folder (build/bench)")
    return parser
