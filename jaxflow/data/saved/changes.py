"""How a run differs from the one that wrote a checkpoint.

Only what is sure is a change, since a refusal costs a preempted job its restart. A digest of a program moves
with JAX, with the backend and with jaxflow itself, so where those differ it can raise no more than a doubt.
"""

from collections.abc import Callable
from typing import Any

from jaxflow.data.protocol.stage import Stage, walk
from jaxflow.data.saved import identity_v1, samples, schedules
from jaxflow.data.saved.identity import Identity, difference


class Comparison:
    """Compares a saved identity with this run's, part by part, and gathers the doubts that are left."""

    def __init__(
        self,
        dataset: Any,
        weights_passed: Callable[[], str | None] = lambda: "the weights of a mix() have changed",
    ) -> None:
        """`weights_passed` tells whether the run has reached rows of a mixture whose weights have changed."""
        self._weights_passed = weights_passed
        self.data: Stage = dataset._stage
        self.doubts: dict[str, str] = {}
        self.pipeline_differs = False

    def of(self, part: str, saved: Identity, current: Identity) -> str | None:
        """A sentence on what has changed in "seed", "data", "optimizer" or "step", if anything has."""
        change = None
        if "program" in saved and "program" in current:
            if part == "data":
                change = self._pipeline(saved["program"], current["program"])
                self.pipeline_differs = change is not None
            else:
                change = self._program(part, saved["program"], current["program"])
        # A setting that only one release records is no change.
        for name in saved:
            if name != "program" and saved[name] != current.get(name, saved[name]):
                return f"{name} was {saved[name]}, and is now {current[name]}"
        return change

    def _program(self, part: str, saved: Identity, current: Identity) -> str | None:
        (old,), (new,), moved = saved["parts"], current["parts"], _moved(saved, current)
        if change := _traced_change(old, new, moved):
            return change
        if old["exact"] != new["exact"] or "jax" in moved:
            self.doubts[part] = (
                f"The {part} was traced with {', '.join(moved.values())}{_constants(old, new)}."
            )
        return None

    def _pipeline(self, saved: Identity, current: Identity) -> str | None:
        if change := difference(saved, current):
            return change
        if isinstance(saved["environment"], str):
            change, unsure = identity_v1.compare(saved, self.data)
            if unsure:
                self.doubts["data"] = f"An earlier jaxflow kept no elements by which to check {unsure}."
            return change
        moved = _moved(saved, current)
        reweighed = schedules.changed(self.data, saved.get("schedules", []))
        if reweighed and (change := self._weights_passed()):
            return change
        doubted = set(reweighed)  # What follows a mixture was sampled at rows that may since have changed.
        for stage, old, new in zip(walk(self.data), saved["parts"], current["parts"], strict=True):
            traced = "exact" in old and "exact" in new
            if traced and (change := _traced_change(old, new, moved)):
                return change
            if doubted.intersection(walk(stage)):
                continue
            if _agree(old, new, moved):
                if traced and old["exact"] != new["exact"] and all(_replaced(old, new)):
                    self.doubts["data"] = f"{new['name']} may have changed{_constants(old, new)}."
                continue
            if "code" in new and (moved or old.get("code") == new["code"]):
                doubt = "yields other records than it did, so it reads other data or is not deterministic"
            elif traced and moved and old["exact"] == new["exact"]:
                doubt = f"is the same program, but gave other values with {', '.join(moved.values())}"
            elif samples.varies(stage, new["count"], new["sample"]):
                doubt = "is not deterministic: it gave other elements when it was read again"
            else:
                return f"{new['name']} {'gives other results' if stage.inputs else 'holds other values'}"
            self.doubts["data"] = f"{new['name']} {doubt}."
            doubted.add(stage)
        return None


def same_order(saved: Identity, current: Identity) -> bool:
    """Whether two pipelines take the same rows in the same order, and differ only in what is made of each."""
    if isinstance(saved["environment"], str) or saved.get("schedules") != current.get("schedules"):
        return False
    old, new = (
        [(line, part) for line, part in zip(each["stages"], each["parts"], strict=True) if part["order"]]
        for each in (saved, current)
    )
    moved = _moved(saved, current)
    return len(old) == len(new) and all(
        (was, a["order"]) == (line, b["order"])
        and _agree(a, b, moved)
        and (moved or a.get("exact") == b.get("exact"))
        for (was, a), (line, b) in zip(old, new, strict=True)
    )


def _moved(saved: Identity, current: Identity) -> dict[str, str]:
    """What differs between two environments, each in words."""
    before, now = saved["environment"], current["environment"]
    if isinstance(before, str):  # "jax 0.10.2, python 3.11", in version 1
        before = dict(pair.split() for pair in before.split(", ")) | {"jaxflow": "0.1.0"}
    return {
        name: f"{name} {before[name]} (now {now[name]})"
        for name in before
        if before[name] != now.get(name, before[name])
    }


def _agree(old: Identity, new: Identity, moved: dict[str, str]) -> bool:
    tolerance = samples.ROUNDING_ELSEWHERE if moved.keys() & {"backend", "jax"} else samples.ROUNDING
    return (
        "sample" not in old or "sample" not in new or samples.agree(old["sample"], new["sample"], tolerance)
    )


def _traced_change(old: Identity, new: Identity, moved: dict[str, str]) -> str | None:
    # A backend adds operations, such as the CPU's barriers, but puts no constant in another's place.
    sure = not moved or (moved.keys() == {"backend"} and all(_replaced(old, new)))
    if sure and old["exact"] != new["exact"]:
        return f"{new['name']} computes something else{_constants(old, new) or ' (a constant or its code changed)'}"
    return None


def _replaced(old: Identity, new: Identity) -> tuple[list[float], list[float]]:
    """The constants that only the old program has, and those that only the new one has."""

    def lacking(these: list[float], those: list[float]) -> list[float]:
        return [x for x in these if not any(abs(x - y) <= samples.ROUNDING * abs(x) for y in those)]

    before, now = old.get("constants", []), new["constants"]
    return lacking(before, now), lacking(now, before)


def _constants(old: Identity, new: Identity) -> str:
    gone, added = _replaced(old, new)
    return f" (it had the constants {gone[:5]} where it now has {added[:5]})" if gone and added else ""
