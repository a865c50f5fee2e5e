"""examples/pretrain.py, on real text."""

import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from examples.pretrain import SOURCES

ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(any(Path("/usr/share").glob(pattern)) for pattern in SOURCES.values()),
        reason="Debian's dict-gcide and linux-doc are not installed",
    ),
]


@contextlib.contextmanager
def started(folder, *arguments):
    command = [sys.executable, ROOT / "examples" / "pretrain.py", "--quick", "--folder", folder, *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(folder):
    """The loss at each logged step, and the last perplexities."""
    with started(folder) as process:
        output = process.communicate(timeout=600)[0]
    assert process.returncode == 0
    losses = {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss ([\d.]+)", output)}
    return losses, list(map(float, re.findall(r"perplexity .*: ([\d.]+)", output)))


def test_killed_on_two_processes_it_carries_on_with_one(tmp_path):
    expected_losses, expected = finished(tmp_path / "unbroken")
    assert len(expected) == 2 and max(expected) < 60  # a guess among the 257 tokens scores 257

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        join = "--join", f"127.0.0.1:{probe.getsockname()[1]}", "2"
    with started(tmp_path / "killed", *join, "0") as first, started(tmp_path / "killed", *join, "1"):
        assert any(line.startswith("step 24:") for line in first.stdout)

    losses, perplexities = finished(tmp_path / "killed")
    assert 6 <= min(losses) < 60
    assert losses == pytest.approx({step: expected_losses[step] for step in losses}, abs=2e-4)
    assert perplexities == pytest.approx(expected, rel=1e-4)
