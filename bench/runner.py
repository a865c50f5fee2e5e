"""Runs the contenders of a piece of work in turn, each time in a fresh process."""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.catalogue import WORKS

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Runner:
    """`pythons` maps a module to the interpreter for the contenders that need it."""

    rounds: int
    seconds: float
    pythons: dict[str, str]

    def compare(self, name: str, contenders: list[str], scale: float) -> dict[str, Any]:
        """For each contender, why it was skipped, or each figure's median, least and most."""
        if missing := [module for module in WORKS[name].needs if not importlib.util.find_spec(module)]:
            return {each: {"skipped": f"{missing[0]} is not installed"} for each in contenders}
        rounds: dict[str, list[Any]] = {each: [] for each in contenders}
        with tempfile.TemporaryDirectory() as folder:
            _worker(sys.executable, {}, name, "", folder, scale)
            for turn in range(self.rounds):
                shift = turn * len(contenders) // self.rounds
                for each in contenders[shift:] + contenders[:shift]:
                    rounds[each].append(self._measure(name, each, folder))
        return {each: _summary(results) for each, results in rounds.items()}

    def _measure(self, name: str, contender_name: str, folder: str) -> Any:
        contender = WORKS[name].contenders[contender_name]
        python = next(
            (self.pythons[each] for each in contender.needs if each in self.pythons), sys.executable
        )
        printed = _worker(python, dict(contender.environment), name, contender_name, folder, self.seconds)
        return json.loads(printed.splitlines()[-1])


def _worker(python: str, settings: dict[str, str], *arguments: Any) -> str:
    # A pinned OpenBLAS kernel would slow the NumPy contenders.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"} | settings
    command = [python, "-m", "bench.worker", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{arguments[0]}, {arguments[1] or 'preparing the inputs'}: failed.\n{done.stderr[-4000:]}")
    return done.stdout


def _summary(results: list[Any]) -> Any:
    if "skipped" in results[0]:
        return results[0]
    columns = {name: [result["figures"][name] for result in results] for name in results[0]["figures"]}
    spreads = {
        name: {"median": statistics.median(values), "least": min(values), "most": max(values)}
        for name, values in columns.items()
    }
    return results[0] | {"figures": spreads}
