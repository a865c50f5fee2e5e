"""A run's figures as accelerator.md and accelerator.json."""

import json
from pathlib import Path
from typing import Any

from bench.accelerator.machine import Machine
from bench.accelerator.works import WAITING, WORKS, Terms
from bench.figures import table
from bench.verdicts import Verdict, median, rounded, verdicts

Results = dict[str, dict[str, Any]]  # each side's summary

# Rounding moves the first epoch's loss by less than this part of it.
LOSS_TOLERANCE = 0.1
METHOD = (
    "Times are for one epoch: the median (least to most). Waiting is 1 − ready ÷ fed, where ready is the time of "
    "the same side's next epoch on batches that already lie on the device. So it counts all that input costs, "
    "on the device too, and noise can make it negative. The first loss is that of the same weights on the "
    "same batches.\n"
)


def heading(machine: Machine) -> str:
    text = (
        f"# Accelerator benchmark\n\nDevice: {machine['device']}. Host: {machine['cores']} cores of "
        f"{machine['cpu']}. Python {machine['python']}, JAX {machine['packages'].get('jax')}, "
        f"commit {machine['commit'] or 'unknown'}.\n"
    )
    if machine["platform"] == "cpu":
        text += (
            "\n**JAX found no accelerator. This is a rehearsal with tiny models, and no target is judged.**\n"
        )
        if machine["nvidia-smi"]:
            text += (
                '\nThere is an NVIDIA GPU. To use it, unset JAX_PLATFORMS and `pip install "jax[cuda13]"`.\n'
            )
    return text


def doubts(results: Results) -> list[str]:
    """Signs that the sides did not all do the work."""
    measured = {side: result for side, result in results.items() if "figures" in result}
    found = [
        f"The loss of {side} did not fall."
        for side, result in measured.items()
        if result["last loss"] >= result["first loss"]
    ]
    first = [result["first loss"] for result in measured.values()]
    if first and max(first) > min(first) * (1 + LOSS_TOLERANCE):
        found.append("The first losses differ by more than rounding explains.")
    return found


def judged(terms: Terms, results: Results) -> list[Verdict]:
    found = list(verdicts(WORKS[terms.work].targets, results, {}))
    if terms.platform == "cpu" or doubts(results):
        return [each._replace(outcome="not judged") for each in found]
    return found


def _row(side: str, results: Results) -> list[str]:
    result = results[side]
    remark = result.get("failed") or result.get("skipped") or result.get("remark", "")
    if "figures" not in result:
        return [side, *[""] * 7, remark]

    def spread(figure: str, factor: float) -> str:
        return "{:.1f} ({:.1f} to {:.1f})".format(
            *(factor * result["figures"][figure][key] for key in ("median", "least", "most"))
        )

    figures, ours = result["figures"], median(results, "jaxflow", "seconds")
    workers = f"{result['workers']} workers" if "workers" in result else ""
    return [
        side,
        spread("seconds", 1000),
        rounded(figures["per second"]["median"]),
        f"{figures['seconds']['median'] / ours:.3f}×" if ours else "",
        spread(WAITING, 1),
        str(len(result["epochs"])),
        f"{result['start-up seconds']:.0f}",
        f"{result['first loss']:.3f}",
        "; ".join(filter(None, [result["version"], workers, remark])),
    ]


def _section(terms: Terms, results: Results) -> str:
    work, sizes = WORKS[terms.work], terms.sizes
    header = "", "ms", f"{work.unit}/s", "time ÷ jaxflow's", WAITING, "epochs", "start-up s", "first loss", ""
    parts = [
        f"## {work.title} (`{terms.work}`)\n\n{sizes.steps} steps of {sizes.batch}, in {terms.dtype}.\n",
        table(header, [_row(side, results) for side in results]),
        *(f"**{doubt}**\n" for doubt in doubts(results)),
    ]
    if targets := judged(terms, results):
        parts.append(table(("target", "measured", ""), targets))
    return "\n".join(parts)


def save(
    folder: Path, machine: Machine, terms: dict[str, Terms], results: dict[str, Results], seconds: float
) -> str:
    """Write both files, and return the tables."""
    tables = "\n".join(_section(terms[name], results[name]) for name in terms)
    works = {
        name: {
            "terms": each._asdict() | {"sizes": each.sizes._asdict()},
            "sides": results[name],
            "doubts": doubts(results[name]),
            "targets": [verdict._asdict() for verdict in judged(each, results[name])],
        }
        for name, each in terms.items()
    }
    run = {"machine": machine, "seconds": seconds, "works": works}
    (folder / "accelerator.json").write_text(json.dumps(run, indent=1))
    (folder / "accelerator.md").write_text("\n".join([heading(machine), METHOD, tables]), encoding="utf-8")
    return tables
