"""Checkpoints of real processes: of a model that is split among them, and of runs that are killed."""

import os
import random
import signal
import time

import pytest

from tests.train.cases import assert_close
from tests.train.test_processes import printed, started, started_together

pytestmark = pytest.mark.slow


def outputs(count, *arguments):
    with started_together(count, "split", *arguments) as processes:
        found = [process.communicate(timeout=300)[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * count
    return found


@pytest.fixture(scope="module")
def on_one(tmp_path_factory):
    return printed("result", outputs(1, tmp_path_factory.mktemp("one"), "safetensors", 12)[0])


def test_orbax_saves_on_two_processes_and_resumes_on_three_and_on_one(on_one, tmp_path):
    pytest.importorskip("orbax.checkpoint")
    outputs(2, tmp_path, "orbax", 4)
    _, saved = sorted(tmp_path.iterdir())
    for process in range(2):  # Each wrote half of two kernels and of their momenta.
        written = sum(path.stat().st_size for path in saved.glob(f"ocdbt.process_{process}/d/*"))
        assert 1 <= written / (2 * 4 * 96 * 90) < 1.25
    outputs(3, tmp_path, "orbax", 8)
    assert_close(printed("result", outputs(1, tmp_path, "orbax", 12)[0]), on_one)
    assert len(list(tmp_path.iterdir())) == 3


def test_safetensors_gathers_an_array_in_pieces_of_a_shards_size(on_one, tmp_path):
    assert max(printed("copied", outputs(2, tmp_path, "safetensors", 4)[0])) == 96 * 90 // 2
    assert_close(printed("result", outputs(1, tmp_path, "safetensors", 12)[0]), on_one)


def test_kills_in_the_middle_of_orbax_writes_change_no_bit(tmp_path):
    """Set JAXFLOW_KILLS for more of them."""
    pytest.importorskip("orbax.checkpoint")

    def finished():
        records = folder.glob("step-*.orbax/jaxflow.safetensors")
        return max((int(path.parent.name.split("-")[1]) for path in records), default=0)

    def unfinished():
        return {path for path in folder.glob("step-*") if not (path / "jaxflow.safetensors").exists()}

    rng, folder, cut_writes = random.Random(0), tmp_path / "killed", 0
    for number, target in enumerate(
        sorted(rng.sample(range(1, 900), int(os.environ.get("JAXFLOW_KILLS", 2))))
    ):
        saved, before = finished(), unfinished()
        with started("long", folder, "orbax") as process:
            steps = (int(line.split()[1]) for line in process.stdout)
            step = next(steps)
            assert step == saved + 1
            while step < target:
                step = next(steps)
            while number % 2 == 0 and not unfinished() - before and process.poll() is None:
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.005 if number % 2 == 0 else 0.05))
        assert process.returncode == -signal.SIGKILL
        cut_writes += bool(unfinished() - before)
    print(cut_writes, "kills cut a write short")
    with started("long", folder, "orbax") as killed, started("long", tmp_path / "whole") as whole:
        results = [printed("result", process.communicate(timeout=300)[0]) for process in (killed, whole)]
    assert results[0] == results[1] and len(results[0]) == 1
    assert cut_writes and len(list(folder.iterdir())) == 3
