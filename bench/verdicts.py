"""Holds the measured figures against the targets."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from bench.work import Adds, Bound, Faster

BY_HAND = "JAX by hand"
# A miss is excused only if the quickest of these misses too.
_HAND_WRITTEN = (BY_HAND, "NumPy in chunks", "a pool by hand")
MOST_SLOWDOWN = 1.3
# Allocators and compilers vary by about this much between runs.
MEMORY_SLACK_MB = 50


class Verdict(NamedTuple):
    target: str
    measured: str
    outcome: str


def median(results: dict[str, Any], contender: str, figure: str) -> float | None:
    figures = results.get(contender, {}).get("figures")
    return figures and figures[figure]["median"]


def verdicts(
    targets: Iterable[Faster | Adds | Bound], results: dict[str, Any], tenfold: dict[str, Any]
) -> Iterator[Verdict]:
    """`results` and `tenfold` are the runner's, at the usual size and at ten times that."""
    if median(results, "jaxflow", "seconds") is None:
        return
    for target in targets:
        if isinstance(target, Faster):
            yield _faster(target, results)
        elif isinstance(target, Adds):
            yield _adds(target, results)
        else:
            yield _bound(target, results, "")
            if tenfold and target.figure == "added MB":
                yield _bound(target, tenfold, "10× the data: ")
    if tenfold:
        yield from _growth(results, tenfold)


def _faster(target: Faster, results: dict[str, Any]) -> Verdict:
    peers = " or ".join(target.peers)
    words = (
        f"{target.times:g}× {peers}" if target.times >= 1 else f"within {1 / target.times:.3g}× of {peers}"
    )
    rates = [rate for peer in target.peers if (rate := median(results, peer, "per second"))]
    if not rates:
        return Verdict(words, "", "skipped")
    ours, *others = (
        (median(results, who, "per second") or 0) / max(rates) for who in ("jaxflow", *_HAND_WRITTEN)
    )
    by_hand = max(others)
    outcome = "met" if ours >= target.times else "MISSED"
    if ours < target.times and by_hand and BY_HAND not in target.peers:
        shown = by_hand if target.times >= 1 else 1 / by_hand
        outcome = f"{'missed' if by_hand < target.times else 'MISSED'}; by hand {shown:.2f}×"
    return Verdict(words, f"{ours if target.times >= 1 else 1 / ours:.2f}×", outcome)


def _adds(target: Adds, results: dict[str, Any]) -> Verdict:
    words = f"under {target.microseconds:g} µs more than {target.peer}"
    ours, theirs = (median(results, who, "per second") for who in ("jaxflow", target.peer))
    if not (ours and theirs):
        return Verdict(words, "", "skipped")
    added = 1e6 / ours - 1e6 / theirs
    return Verdict(words, f"{added:.1f} µs", "met" if added < target.microseconds else "MISSED")


def _bound(target: Bound, results: dict[str, Any], prefix: str) -> Verdict:
    value = median(results, "jaxflow", target.figure) or 0
    limit = f"at least {rounded(target.least)}" if target.least > 0 else f"at most {rounded(target.most)}"
    met = target.least <= value <= target.most
    return Verdict(f"{prefix}{target.figure}: {limit}", rounded(value), "met" if met else "MISSED")


def _growth(results: dict[str, Any], tenfold: dict[str, Any]) -> Iterator[Verdict]:
    def slowdown(who: str) -> float:
        return (median(results, who, "per second") or 0) / (median(tenfold, who, "per second") or 1)

    outcome = "met" if slowdown("jaxflow") <= MOST_SLOWDOWN else "MISSED"
    if outcome != "met" and BY_HAND in tenfold:
        outcome = (
            f"{'missed' if slowdown(BY_HAND) > MOST_SLOWDOWN else 'MISSED'}; by hand {slowdown(BY_HAND):.2f}×"
        )
    yield Verdict(
        f"10× the data: time per element within {MOST_SLOWDOWN}×", f"{slowdown('jaxflow'):.2f}×", outcome
    )
    before, after = (median(each, "jaxflow", "added MB") or 0 for each in (results, tenfold))
    met = after <= before + MEMORY_SLACK_MB
    yield Verdict(
        "10× the data: added MB unchanged", f"{before:.0f} to {after:.0f}", "met" if met else "MISSED"
    )


def rounded(value: float) -> str:
    """Three significant digits, with k or M for large values."""
    size, suffix = (1e6, " M") if value >= 999_500 else (1e3, " k") if value >= 999.5 else (1, "")
    return f"{value / size:.3g}{suffix}"
