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

import jaxflow as jf
from tests.train.cases import assert_close, blobs, linear_model

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def started(*arguments, script="worker", stderr=None):
    command = [sys.executable, "-m", f"tests.train.{script}", *map(str, arguments)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    root = Path(__file__).parents[2]
    with subprocess.Popen(
        command, cwd=root, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True
    ) as process:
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


@contextlib.contextmanager
def started_together(count, *arguments, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(started(*arguments, port, count, n, **options)) for n in range(count)]


def run_together(count, folder, source, stop_at=0):
    with started_together(count, "shared", folder, source, stop_at) as processes:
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


def launch(count, part, folder):
    """For each process of peers.py, what it found, its other output and its exit status."""
    with started_together(count, part, folder, script="peers", stderr=subprocess.STDOUT) as processes:
        # JAX alone would wait for 300 seconds after a failure.
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    return [
        (dict(printed("found", output)), output, process.returncode)
        for output, process in zip(outputs, processes, strict=True)
    ]


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    return folder, launch(3, "agreeing", folder)


def found_by_all(processes, name):
    for found, output, _ in processes:
        assert name in found, output
    first, *others = (found[name] for found, _, _ in processes)
    assert others == [first] * len(others)
    return first


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("weights", "['w'] has other values in each"),
        ("evaluated weights", "with the same seed in every process"),
        ("shapes", "build the same model"),
        ("seed", "Processes 0 and 2 disagree: seed is 0 in one and 1 in the other"),
        ("epochs", "the same epochs"),
        ("shard", "with no shard()"),
        ("arrays", "the data differs"),
        ("shuffle", "the data differs"),
        ("host records", "the data differs"),
        ("validation", "validation_data differs"),
        ("predicted inputs", "different inputs"),
    ],
)
def test_processes_that_disagree_are_all_refused(three, case, words):
    assert words in found_by_all(three[1], case)


def test_weights_that_span_processes_predict_save_and_load(three):
    folder, processes = three
    alone = found_by_all(processes, "alone")
    for name in ("replicated", "split", "loaded", "resumed"):
        assert_close(found_by_all(processes, name), alone)
    assert found_by_all(processes, "shards") == [[4, 1]] * 3
    assert_close(jf.load(folder / "model.jf")(blobs(24)[0]).tolist(), alone)


def test_plain_weights_and_a_frozen_base_span_processes_and_open_on_one(three):
    folder, processes = three
    assert found_by_all(processes, "reloaded") == found_by_all(processes, "loaded")
    tuned = jf.Checkpoint(folder / "tuned").load(linear_model().load_weights(folder / "weights"))
    assert_close(tuned(blobs(24)[0]).tolist(), found_by_all(processes, "tuned"))
    assert "another base" in found_by_all(processes, "another base")
    assert "model.jf" in found_by_all(processes, "unwritable")


def test_a_bad_record_ends_three_processes(three):
    check_failure(three[1])


def test_a_bad_record_ends_two_processes_in_a_loop_of_their_own(tmp_path):
    check_failure(launch(2, "iterating", tmp_path))


def check_failure(processes):
    assert [status for _, _, status in processes].count(0) == 0
    (named,) = [output for _, output, _ in processes if "a torn record" in output]
    assert "record 21" in named


def test_jaxs_preemption_service_outlives_a_run_and_no_dispatch_is_drained(tmp_path):
    processes = launch(2, "preempted", tmp_path)
    assert found_by_all(processes, "waits in a short run") == found_by_all(processes, "waits in a long run")
    assert 0 < found_by_all(processes, "stopped at") == last_saved(tmp_path / "endless")
    assert found_by_all(processes, "service was told")
    assert [status for _, _, status in processes] == [0, 0]
