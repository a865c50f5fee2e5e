"""The benchmark runs, checks its contenders' results, and judges targets rightly. Nothing here is timed."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bench import consumer
from bench.catalogue import WORKS
from bench.verdicts import verdicts


@pytest.mark.slow
def test_one_command_writes_a_table_json_and_a_chart(tmp_path):
    flags = [
        "cifar-jit",
        "mapped",
        "--scale",
        "0.01",
        "--rounds",
        "1",
        "--seconds",
        "0.01",
        "--tenfold",
        "none",
    ]
    subprocess.run(
        [sys.executable, "-m", "bench", *flags, "--only", "jaxflow", "JAX by hand", "--out", tmp_path],
        cwd=Path(__file__).parents[1],
        check=True,
    )
    results = json.loads((tmp_path / "results.json").read_text())["works"]["cifar-jit"]["usual"]
    assert {name: each["count"] for name, each in results.items()} == {"jaxflow": 512, "JAX by hand": 512}
    assert "| 10× cyreal |  | skipped |" in (tmp_path / "results.md").read_text(encoding="utf-8")
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("ours", "by_hand", "outcome"),
    [(30, 10, "met"), (20, 25, "missed; by hand 25.00×"), (20, 35, "MISSED; by hand 35.00×")],
)
@pytest.mark.parametrize("quickest", ["JAX by hand", "NumPy in chunks"])
def test_a_miss_stands_only_if_the_best_hand_written_code_misses_too(ours, by_hand, outcome, quickest):
    rates = {"jaxflow": ours, "JAX by hand": 2, "NumPy in chunks": 2, "tf.data": 1} | {quickest: by_hand}
    results = {
        name: {"figures": {"per second": {"median": rate}, "seconds": {"median": 1 / rate}}}
        for name, rate in rates.items()
    }
    assert list(verdicts(WORKS["filter"].targets, results, {})) == [("30× tf.data", f"{ours:.2f}×", outcome)]


def test_a_contender_that_drops_a_batch_fails_its_check():
    values, labels = np.ones((8, 2), np.float32), np.arange(8, dtype=np.int32)
    batches = [(values[:4], labels[:4]), (values[4:], labels[4:])]
    consumer.check_totals([consumer.consume(batches, (2,))], labels, np.ones(2), 0)
    with pytest.raises(AssertionError):
        consumer.check_totals([consumer.consume(batches[:1], (2,))], labels, np.ones(2), 0)
