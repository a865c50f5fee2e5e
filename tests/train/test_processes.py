"""Real processes: killed and restarted, or joined through jax.distributed on loopback."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.train.cases import assert_close

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def started(*arguments):
    command = [sys.executable, "-m", "tests.train.worker", *map(str, arguments)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def printed(word, output):
    return [json.loads(line.removeprefix(word)) for line in output.splitlines() if line.startswith(word)]


def last_saved(folder):
    return max((int(path.name.split("-")[1]) for path in folder.glob("step-*")), default=0)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with started("long", tmp_path_factory.mktemp("unbroken")) as process:
        (result,) = printed("result", process.communicate(timeout=300)[0])
    return result


def test_twenty_kills_change_no_bit(unbroken, tmp_path):
    rng = random.Random(0)
    for target in sorted(rng.sample(range(1, 900), 20)):
        saved = last_saved(tmp_path)
        with started("long", tmp_path) as process:
            steps = (int(line.split()[1]) for line in process.stdout)
            step = next(steps)
            assert step == saved + 1
            while step < target:
                step = next(steps)
            time.sleep(rng.uniform(0, 0.02))
        assert process.returncode == -signal.SIGKILL
        assert last_saved(tmp_path) >= step - 21  # one interval, and one more if its write was under way
    with started("long", tmp_path) as process:
        assert printed("result", process.communicate(timeout=300)[0]) == [unbroken]
    assert len(list(tmp_path.iterdir())) == 3


def test_sigterm_saves_every_step_taken(unbroken, tmp_path):
    with started("long", tmp_path) as process:
        process.stdout.readline()
        process.terminate()
        steps = [1, *printed("step", process.stdout.read())]
        assert process.wait() == -signal.SIGTERM
    assert last_saved(tmp_path) == steps[-1]
    with started("long", tmp_path) as process:
        assert printed("result", process.communicate(timeout=300)[0]) == [unbroken]


def run_together(count, folder, source, stop_at=0):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(started("shared", folder, source, stop_at, port, count, n))
            for n in range(count)
        ]
        return [process.communicate(timeout=300)[0] for process in processes]


def test_two_processes_resume_on_one_and_on_four_after_a_filter(tmp_path):
    (expected,) = printed("result", run_together(1, tmp_path / "alone", "filter")[0])
    assert printed("result", "".join(run_together(2, tmp_path / "two", "filter", stop_at=3))) == []
    assert last_saved(tmp_path / "two") == 3
    for count in (1, 4):
        folder = shutil.copytree(tmp_path / "two", tmp_path / f"resumed-{count}")
        results = printed("result", "".join(run_together(count, folder, "filter")))
        assert results == [results[0]] * count
        assert_close(results[0], expected)


def test_each_process_reads_only_its_share(tmp_path):
    (alone,) = run_together(1, tmp_path / "alone", "host")
    outputs = run_together(2, tmp_path / "two", "host")
    reads = [printed("read", output) for output in outputs]
    sampled = 16  # Every process first reads a few rows, by which a checkpoint knows its data.
    assert [len(rows) for rows in reads] == [sampled + 64] * 2
    assert sorted(reads[0][sampled:] + reads[1][sampled:]) == sorted(printed("read", alone)[sampled:])
    assert_close(printed("result", outputs[1]), printed("result", alone))
