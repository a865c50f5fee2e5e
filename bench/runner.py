"""Gives each contender a process, and lets them take turns, so that a machine's drift touches all alike."""

import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.catalogue import WORKS
from bench.work import Faster, Work

ROOT = Path(__file__).parents[1]
# A contender whose turns are far longer than was asked for stops after this many.
FEWEST_TURNS = 3
# Two processes of one program can differ by a fifth, so the parties to a close target each get this many.
CLOSE_PROCESSES = 3


class Process:
    """A running `bench.worker`."""

    def __init__(self, python: str, settings: dict[str, str], *arguments: Any) -> None:
        # A pinned OpenBLAS kernel would slow the NumPy contenders.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
        environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.child: Any = subprocess.Popen(
            [python, "-m", "bench.worker", *map(str, arguments)],
            cwd=ROOT,
            env=environment | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
        )

    def reply(self) -> Any:
        if line := self.child.stdout.readline():
            return json.loads(line)
        self.log.seek(0)
        sys.exit(f"{' '.join(self.child.args)} failed:\n{self.log.read()[-4000:]}")

    def close(self) -> None:
        with self.child, self.log:
            pass


class Entrant:
    """A contender on inputs of one size, and what has been measured of it."""

    def __init__(self, name: str, contender: str, folder: str, pythons: dict[str, str]) -> None:
        self.work, self.contender = WORKS[name], WORKS[name].contenders[contender]
        python = next((pythons[each] for each in self.contender.needs if each in pythons), sys.executable)
        self.command = python, dict(self.contender.environment), "serve", name, folder, contender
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
            print(seconds, file=self.process.child.stdin, flush=True)
            self.values["seconds"].append(self.process.reply())
        # A TPU serves one process at a time.
        if self.work.cold or "TPU" in self.facts["device"]:
            self.finish()

    def finish(self) -> None:
        if self.process and "skipped" not in self.facts:
            process, self.process = self.process, None
            process.child.stdin.close()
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
        spreads = {
            figure: {"median": statistics.median(each), "least": min(each), "most": max(each)}
            for figure, each in values.items()
        }
        return self.facts | {"figures": spreads}


@dataclass(frozen=True)
class Runner:
    """`pythons` maps a module to the interpreter for the contenders that need it."""

    rounds: int
    seconds: float
    pythons: dict[str, str]

    def compare(self, name: str, by_scale: dict[float, list[str]]) -> list[dict[str, Any]]:
        """For each scale, the summary of each of its contenders."""
        if missing := [module for module in WORKS[name].needs if not importlib.util.find_spec(module)]:
            skipped = {"skipped": f"{missing[0]} is not installed"}
            return [dict.fromkeys(contenders, skipped) for contenders in by_scale.values()]
        with contextlib.ExitStack() as folders:
            groups = []
            for scale, contenders in by_scale.items():
                folder = folders.enter_context(tempfile.TemporaryDirectory())
                if contenders:
                    with contextlib.closing(
                        Process(sys.executable, {}, "prepare", name, folder, scale)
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
