"""Runs every side within one limit of time, and writes what is known after each."""

import argparse
import json
import math
import signal
import sys
import tempfile
import time
from dataclasses import dataclass, field
from typing import Any

from bench.accelerator import report
from bench.accelerator.machine import describe, is_shareable, terms_for
from bench.accelerator.works import SIDES, WAITING, WORKS, Terms
from bench.arguments import positive, shared_parser
from bench.figures import spreads
from bench.process import Failure, Process

# The part of the limit that is kept for this process's imports, for ending the others, and for the report.
RESERVE = 0.04
# The most that finding the device may take, as a part of the limit. It loads CUDA from a cold disk.
PROBE_SHARE = 0.25
# A side is stopped at this many times its share of the time that is left.
OVERDRAFT = 3
# A side that has used its share stops after this many turns.
FEWEST_TURNS = 3


@dataclass
class Entrant:
    """One side of one work. Its clock runs only while it is being waited for."""

    side: str
    terms: Terms
    python: str
    folder: str
    ends: float  # the whole run's deadline
    share: float = 0
    spent: float = 0
    process: Process | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    # The seconds of an epoch that is fed and of the ready one next to it.
    pairs: list[tuple[float, float]] = field(default_factory=list)

    @property
    def effort(self) -> float:
        return SIDES[self.side].effort * WORKS[self.terms.work].effort

    def take_turn(self, seconds: float) -> None:
        if self.facts and self.process is None:
            return
        try:
            if self.process is None:
                self._start()
            ends = self.spent + seconds
            while self.process:
                order = ("fed", "ready") if len(self.pairs) % 2 else ("ready", "fed")
                times = {kind: self._epoch(kind) for kind in order}
                self.pairs.append((times["fed"], times["ready"]))
                if self.spent >= ends:
                    break
        except Failure as failure:
            self.facts |= {"failed": f"{failure} after {self.spent:.0f} s", "log": failure.log}
            self.stop()

    def _start(self) -> None:
        # Through this folder the JAX sides share XLA's choice of kernels, which is by timing and so by chance.
        settings = {
            "JAX_COMPILATION_CACHE_DIR": self.folder,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "1e9",
        }
        arguments = "bench.accelerator.worker", self.side, json.dumps(self.terms), self.folder
        self.process = Process(self.python, settings, *arguments, grouped=True)
        facts = self._reply()
        if "skipped" in facts:
            self.facts = facts
            return self.stop()
        self._check(facts["first loss"])
        self.facts = facts | {"start-up seconds": self.spent}

    def _epoch(self, kind: str) -> float:
        assert self.process
        self.process.send(kind)
        found = self._reply()
        self._check(found["loss"])
        if kind == "fed":
            self.facts["last loss"] = found["loss"]
        return found["seconds"]

    def _check(self, loss: float) -> None:
        if not math.isfinite(loss):
            self.pairs.clear()
            raise Failure(f"had a loss of {loss}")

    def _reply(self) -> dict[str, Any]:
        assert self.process
        asked = time.monotonic()
        try:
            return self.process.reply(min(OVERDRAFT * self.share - self.spent, self.ends - asked))
        finally:
            self.spent += time.monotonic() - asked

    def stop(self) -> None:
        if self.process:
            process, self.process = self.process, None
            process.kill()

    def summary(self) -> dict[str, Any]:
        """Its figures, if it got any, and why it has none or no more."""
        if not self.pairs:
            return self.facts if self.facts.keys() & {"skipped", "failed"} else {"skipped": "not reached"}
        count = self.terms.sizes.steps * self.terms.sizes.batch
        values = {
            "seconds": [fed for fed, _ in self.pairs],
            "ready seconds": [ready for _, ready in self.pairs],
            "per second": [count / fed for fed, _ in self.pairs],
            WAITING: [100 * (1 - ready / fed) for fed, ready in self.pairs],
        }
        return self.facts | {"figures": spreads(values), "epochs": self.pairs}


def heats(entrants: list[Entrant], shareable: bool) -> list[list[Entrant]]:
    """Those that run together, in order. The sides that targets need come first, and torch.compile last.

    A work's JAX sides, which may differ by only a few hundredths, take turns if the device allows.
    """
    groups: dict[tuple[int, str], list[Entrant]] = {}
    for each in entrants:
        is_jax = SIDES[each.side].library == "jax"
        groups.setdefault((0 if is_jax else list(SIDES).index(each.side), each.terms.work), []).append(each)
    ordered = [groups[key] for key in sorted(groups, key=lambda key: key[0])]
    return ordered if shareable else [[each] for group in ordered for each in group]


def play(heat: list[Entrant], rounds: int, seconds: float) -> None:
    try:
        for turn in range(rounds):
            if turn >= FEWEST_TURNS and any(each.process and each.spent > each.share for each in heat):
                break
            for each in heat:
                each.take_turn(seconds)
    finally:
        for each in heat:
            each.stop()


def parse_arguments() -> argparse.Namespace:
    description = "Train three models on a GPU or TPU, and write accelerator.md and accelerator.json."
    parser = shared_parser("python -m bench", description, WORKS)
    parser.add_argument("--accelerator", action="store_true", required=True, help="chooses this benchmark")
    parser.add_argument("--minutes", type=positive, default=8, help="the limit for the whole run (8)")
    arguments = parser.parse_args()
    if unknown := set(arguments.only or ()) - set(SIDES):
        parser.error(f"{min(unknown)!r} is not one of the contenders: {list(SIDES)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    pythons = dict(arguments.python)
    started, limit = time.monotonic(), 60 * arguments.minutes
    ends = started + limit * (1 - RESERVE)
    arguments.out.mkdir(parents=True, exist_ok=True)
    # The sides have process groups of their own, which only this process can end.
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    machine = describe(limit * PROBE_SHARE)
    print(report.heading(machine), flush=True)
    terms = {name: terms_for(name, machine, arguments.scale) for name in arguments.works or WORKS}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        entrants = [
            Entrant(name, each, pythons.get(side.library, sys.executable), folder, ends)
            for each in terms.values()
            for name, side in SIDES.items()
            if name in (arguments.only or SIDES)
        ]

        def results() -> dict[str, report.Results]:
            return {
                name: {each.side: each.summary() for each in entrants if each.terms.work == name}
                for name in terms
            }

        def save() -> str:
            return report.save(arguments.out, machine, terms, results(), time.monotonic() - started)

        waiting = heats(entrants, is_shareable(machine))
        try:
            while waiting and (left := ends - time.monotonic()) > 0:
                save()
                efforts, heat = sum(each.effort for heat in waiting for each in heat), waiting.pop(0)
                for each in heat:
                    each.share = left * each.effort / efforts
                names = " and ".join(each.side for each in heat)
                print(f"{time.monotonic() - started:3.0f} s  {heat[0].terms.work}: {names}", flush=True)
                play(heat, arguments.rounds, arguments.seconds)
        finally:
            tables = save()
            print(
                f"\n{tables}\nTo share this run, send accelerator.md and accelerator.json in {arguments.out}."
            )
    lost = any("failed" in each.facts and not each.pairs for each in entrants)
    if lost or waiting or not any(each.pairs for each in entrants):
        sys.exit("Not every side was measured. The tables say why, and the JSON has the logs.")
    if any(map(report.doubts, results().values())):
        sys.exit("The sides may not all have done the same work. The tables say why.")
