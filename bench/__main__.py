"""Run jaxflow beside its peers, and write results.md, results.json and results.png."""

import argparse
import json
import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from bench.catalogue import WORKS
from bench.process import Failure
from bench.report import save_chart, work_report
from bench.runner import Runner
from bench.verdicts import BY_HAND


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"any of {', '.join(WORKS)}; all by default")
    parser.add_argument("--only", nargs="+", metavar="CONTENDER", help="run just these contenders")
    parser.add_argument("--rounds", type=int, default=9, help="turns for each contender (9)")
    parser.add_argument(
        "--seconds", type=float, default=0.3, help="of timed passes in a turn, at least (0.3)"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of the data (1)")
    parser.add_argument(
        "--tenfold",
        choices=("none", "jax", "all"),
        default="jax",
        help="who also runs at ten times the size (jax: jaxflow and hand-written JAX)",
    )
    parser.add_argument(
        "--python",
        action="append",
        default=[],
        metavar="MODULE=PATH",
        help="the interpreter for the peer that needs this module, as in datarax=other/bin/python",
    )
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the folder (build/bench)")
    arguments = parser.parse_args()
    if unknown := set(arguments.works) - set(WORKS):
        parser.error(f"there is no work named {min(unknown)}")
    if not all("=" in each for each in arguments.python):
        parser.error("--python takes MODULE=PATH")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    pythons = {
        module: os.path.abspath(path) for module, path in (each.split("=", 1) for each in arguments.python)
    }
    runner, works, sections = Runner(arguments.rounds, arguments.seconds, pythons), {}, []
    for name in arguments.works or WORKS:
        contenders = [each for each in WORKS[name].contenders if each in (arguments.only or [each])]
        larger = {
            "none": [],
            "jax": [each for each in contenders if each in ("jaxflow", BY_HAND)],
            "all": contenders,
        }
        grown = larger[arguments.tenfold] if WORKS[name].grows else []
        results, tenfold = runner.compare(name, {arguments.scale: contenders, 10 * arguments.scale: grown})
        works[name] = {"usual": results, "tenfold": tenfold}
        sections.append(work_report(name, results, tenfold))
        print(sections[-1], flush=True)

    devices = {
        result["device"] for each in works.values() for result in each["usual"].values() if "device" in result
    }
    machine = (
        f"JAX {version('jax')} on {', '.join(sorted(devices))}; {os.cpu_count()} {platform.machine()} cores; "
        f"Python {platform.python_version()}."
    )
    run: dict[str, Any] = {
        "machine": machine,
        "rounds": arguments.rounds,
        "scale": arguments.scale,
        "works": works,
    }
    heading = f"# Benchmark results\n\n{machine} The median (least–most) of up to {arguments.rounds} turns.\n"
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "results.md").write_text("\n".join([heading, *sections]), encoding="utf-8")
    (arguments.out / "results.json").write_text(json.dumps(run, indent=1))
    save_chart(run, arguments.out / "results.png")


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"{failure}\n{failure.log}")
