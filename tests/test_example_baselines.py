"""The examples on real data beat the baselines that they print."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def figure_and_baseline(name, *arguments):
    script = Path(__file__).parents[1] / "examples" / f"{name}.py"
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return map(float, re.findall(r": ([\d.]+)", done.stdout.splitlines()[-1]))


def test_table_of_classes_with_gaps_and_text(samples):
    features = ["Island", "Sex", "Culmen Length (mm)", "Culmen Depth (mm)", "Body Mass (g)"]
    path = samples / "csv" / "penguins_raw.csv"
    accuracy, baseline = figure_and_baseline(
        "csv_table", path, "--target", "Species", "--features", *features
    )
    assert accuracy > 0.9 > baseline


def test_table_of_numbers(samples):
    path = samples / "csv" / "winequality-red.csv"
    error, baseline = figure_and_baseline("csv_table", path, "--target", "quality")
    assert error < 0.9 * baseline


def test_text(samples):
    accuracy, baseline = figure_and_baseline("text_lstm", *sorted((samples / "text").glob("*_labelled.txt")))
    assert accuracy > baseline + 0.15


def test_time_series(samples):
    error, baseline = figure_and_baseline("time_series", samples / "csv" / "airline-passengers.csv")
    assert error < 0.6 * baseline


def test_image_folder():
    accuracy, baseline = figure_and_baseline("image_folder")
    assert accuracy > baseline


def test_ppo_learns_to_keep_the_pole_up():
    falls, at_first = figure_and_baseline("ppo", "--quick")
    assert falls < at_first / 3
