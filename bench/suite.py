"""Run jaxflow beside its peers, and write results.md, results.json and results.png.

`python -m bench --accelerator` is another, short benchmark, for a GPU or TPU.
"""

import argparse
import json
import os
import platform
from importlib.metadata import version
from typing import Any

from bench.arguments import shared_parser
from bench.catalogue import WORKS
from bench.report import save_chart, work_report
from bench.runner import Runner
from bench.verdicts import BY_HAND


def parse_arguments() -> argparse.Namespace:
    parser = shared_parser("python -m bench", __doc__, WORKS)
    parser.add_argument(
        "--tenfold",
        choices=("none", "jax", "all"),
        default="jax",
        help="who also runs at ten times the size (jax: jaxflow and hand-written JAX)",
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    runner, works, sections = Runner(arguments.rounds, arguments.seconds, dict(arguments.python)), {}, []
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
        # After each work, so that a run that is stopped keeps what it has measured.
        run = save_results(arguments, works, sections)
    save_chart(run, arguments.out / "results.png")


def save_results(arguments: argparse.Namespace, works: dict[str, Any], sections: list[str]) -> dict[str, Any]:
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
    return run
