"""Sums up repeated measurements, and lays figures out."""

import statistics
from collections.abc import Iterable, Sequence


def spreads(values: dict[str, list[float]]) -> dict[str, dict[str, float]]:
    return {
        figure: {"median": statistics.median(each), "least": min(each), "most": max(each)}
        for figure, each in values.items()
    }


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]) + "\n"
