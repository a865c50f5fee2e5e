"""Gives each contender a process, and lets them take turns, so that a machine's drift touches all alike."""

import contextlib
import importlib.util
import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from bench.catalogue import WORKS
from bench.figures import spreads
from bench.process import Process
from bench.work import Faster, Work

# A contender whose turns are far longer than was asked for stops after this many.
FEWEST_TURNS = 3
# Two processes of one program can differ by a fifth, so the parties to a close target each get this many.
CLOSE_PROCESSES = 3


class Entrant:
    """A contender on inputs of one size, and what has been measured of it."""

    def __init__(self, name: str, contender: str, folder: str, pythons: dict[str, str]) -> None:
        self.work, self.contender = WORKS[name], WORKS[name].contenders[contender]
        python = next((pythons[each] for each in self.contender.needs if each in pythons), sys.executable)
        arguments = "bench.worker", "serve", name, folder, contender
        self.command = python, dict(self.contender.environment), *arguments
        self.process: Process | None = None
        self.facts: dict[str, Any] = {}
        self.values: dict[str, list[float]] = defaultdict(list)

    def take_turn(self, seconds: float) -> None:
        if "skipped" in self.facts:
            return
        if self.process is None:
            self.process = Process(*self.command)
            self.facts = self.process.reply()
            if "skipped" in self.facts:
                return self.process.close()
            self.values["first pass seconds"].append(self.facts.pop("first"))
        if self.work.cold:
            self.values["seconds"].append(self.values["first pass seconds"][-1])
        else:
            self.process.send(seconds)
            self.values["seconds"].append(self.process.reply())
        # A TPU serves one process at a time.
        if self.work.cold or "TPU" in self.facts["device"]:
            self.finish()

    def finish(self) -> None:
        if self.process and "skipped" not in self.facts:
            process, self.process = self.process, None
            process.send("")
            for figure, value in process.reply().items():
                self.values[figure].append(value)
            process.close()

    def summary(self) -> dict[str, Any]:
        """Why it was skipped, or each figure's median, least and most."""
        self.finish()
        if "skipped" in self.facts:
            return self.facts
        steady, seconds = statistics.median(self.values["seconds"]), self.values["seconds"]
        seconds = [each / self.contender.share for each in seconds]
        values = self.values | {
            "seconds": seconds,
            "per second": [self.facts["count"] / each for each in seconds],
            "start-up seconds": [max(first - steady, 0) for first in self.values["first pass seconds"]],
        }
        return self.facts | {"figures": spreads(values)}


@dataclass(frozen=True)
class Runner:
    """`pythons` maps a module to the interpreter for the contenders that need it."""

    rounds: int
    seconds: float
    pythons: dict[str, str]

    def compare(self, name: str, by_scale: dict[float, list[str]]) -> list[dict[str, Any]]:
        """For each scale, the summary of each of its contenders."""
        missing = [module for module in WORKS[name].needs if not importlib.util.find_spec(module)]
        missing += [program for program in WORKS[name].programs if not shutil.which(program)]
        missing += [file for file in WORKS[name].files if not os.path.exists(file)]
        if missing:
            skipped = {"skipped": f"{missing[0]} is not installed"}
            return [dict.fromkeys(contenders, skipped) for contenders in by_scale.values()]
        with contextlib.ExitStack() as folders:
            groups = []
            for scale, contenders in by_scale.items():
                folder = folders.enter_context(tempfile.TemporaryDirectory())
                if contenders:
                    with contextlib.closing(
                        Process(sys.executable, {}, "bench.worker", "prepare", name, folder, scale)
                    ) as writer:
                        writer.reply()
                groups.append({each: Entrant(name, each, folder, self.pythons) for each in contenders})
            close = [groups[0][each] for each in _close_contenders(WORKS[name]) if each in groups[0]]
            self._play([entrant for group in groups for entrant in group.values()], close)
            for _ in range(CLOSE_PROCESSES - 1):
                self._play(close, close)
            return [{each: entrant.summary() for each, entrant in group.items()} for group in groups]

    def _play(self, entrants: list[Entrant], close: list[Entrant]) -> None:
        for turn in range(self.rounds):
            for entrant in entrants:
                quick = sum(entrant.values["seconds"]) < 2 * self.rounds * self.seconds
                if turn < FEWEST_TURNS or quick or entrant in close:
                    entrant.take_turn(self.seconds)
        for entrant in entrants:
            entrant.finish()


def _close_contenders(work: Work) -> list[str]:
    """jaxflow, and those that it may be at most a tenth slower than."""
    close = [each for each in work.targets if isinstance(each, Faster) and 0.9 < each.times < 1]
    return ["jaxflow", *(peer for target in close for peer in target.peers)] if close else []
