"""Worker processes and executors change no element, and leave nothing behind."""

import collections
import contextlib
import dataclasses
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import jax
import numpy as np
import psutil
import pytest

import jaxflow as jf
from tests.data.pipelines import listed, on_host, sequences

slow = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def workers_of(pid):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child] * ("popen_loky" in " ".join(child.cmdline()))
    return found


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


@pytest.fixture(
    params=[pytest.param(name, marks=slow) for name in ("processes", "standard", "dask")] + ["pool"]
)
def executor(request):
    if request.param == "processes":
        yield "processes"
    elif request.param == "pool":
        with ThreadPoolExecutor(2) as threads:
            yield threads
    elif request.param == "standard":
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
            yield processes
    else:
        distributed = pytest.importorskip("distributed")
        local = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        with distributed.LocalCluster(**local) as cluster, distributed.Client(cluster) as client:
            with pytest.raises(jf.UsageError, match="get_executor"):
                on_host(1).host_map(int, executor=client)
            yield client.get_executor()


@pytest.mark.filterwarnings("ignore:::distributed", "ignore::ResourceWarning")
def test_an_executor_changes_no_element(executor):
    Row, offset = collections.namedtuple("Row", "ids noise name"), np.int32(3)

    class AwkwardError(Exception):
        def __init__(self, row, reason):
            super().__init__(f"{reason} at {row}")

    def noisy(rng, ids):
        if len(ids) == 5:
            raise AwkwardError(ids[0], "too long")
        return Row(ids + offset, np.asarray(jax.numpy.asarray(rng.random())), f"é{len(ids)}")

    def build(**how):
        return (
            sequences(200)
            .shuffle()
            .host_map(noisy, 2, random=True, **how)
            .ignore_errors()
            .host_filter(lambda row: row.noise > 0.2, 2, **how)
            .host_map(
                lambda rows: (jf.Ragged.from_list(rows.ids), rows.noise, rows.name), 2, batch_size=8, **how
            )
        )

    with jax.enable_x64(True):
        expected = listed(build(), epoch=1)
        assert listed(build(executor=executor), epoch=1) == expected and len(expected) > 100
    with pytest.raises(jf.RecordError, match=r"record 5.*AwkwardError: too long at 5") as caught:
        listed(sequences(9).host_map(noisy, 1, random=True, executor=executor))
    assert isinstance(executor, ThreadPoolExecutor) or "in noisy" in caught.value.__cause__.__notes__[0]


def test_a_function_that_cannot_travel_is_refused_at_once():
    lock = threading.Lock()
    with pytest.raises(jf.UsageError, match=r"(?s)host_map\(<lambda>\) cannot be sent.*lock"):
        on_host(3).host_map(lambda x: lock.locked(), executor="processes")


def test_an_executor_that_was_shut_down_is_an_error_that_is_not_skipped():
    with ThreadPoolExecutor(1) as threads:
        dataset = on_host(3).host_map(int, executor=threads).ignore_errors()
    with pytest.raises(jf.RecordError, match=r"executor failed.*record 0"):
        listed(dataset)


def test_a_stage_that_is_sent_to_a_worker_runs_there():
    with ThreadPoolExecutor(1) as threads:
        dataset = (
            on_host(9).host_map(lambda x: x + 1, executor=threads).host_filter(bool, executor="processes")
        )
    assert listed(dataset._then(cloudpickle.loads(cloudpickle.dumps(dataset._stage)))) == list(range(1, 10))


@slow
def test_a_dead_worker_is_an_error_that_names_its_records():
    def crash(x):
        if x == 137:
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    with pytest.raises(
        jf.RecordError, match=r"died with SIGKILL.*had records \d+ to \d+\. It was at record 137\."
    ):
        listed(on_host(500).host_map(crash, 2, executor="processes").ignore_errors())
    wait_until(lambda: not workers_of(os.getpid()))


@slow
def test_a_function_is_loaded_once_and_its_workers_end_with_the_loop():
    class Noting:
        loads = 0

        def __setstate__(self, state):
            type(self).loads = int(os.environ.get("LOADS", 0)) + 1
            os.environ["LOADS"] = str(self.loads)

        def __getstate__(self):
            return 1

        def __call__(self, x):
            return os.getpid(), self.loads, os.environ.get("JAX_PLATFORMS", ""), np.full(2**16, x)

    seen = set()
    for x, (pid, loads, platforms, image) in enumerate(
        on_host(10**6).host_map(Noting(), 2, executor="processes").as_numpy_iterator()
    ):
        assert (loads, platforms) == (1, "cpu") and (image == x).all()
        seen.add(pid)
        if x == 200:
            break
    assert len(seen) == 2 and os.getpid() not in seen
    wait_until(lambda: not any(map(psutil.pid_exists, seen)))


@slow
def test_an_interrupted_reader_stops_its_workers_and_can_go_on(tmp_path):
    parent, flag = os.getpid(), tmp_path / "interrupted"

    def interrupt(x):
        if x == 50 and not flag.exists():
            flag.touch()
            time.sleep(0.5)
            os.kill(parent, signal.SIGINT)
            time.sleep(600)
        return x

    iterator, seen = on_host(99).host_map(interrupt, 1, executor="processes").as_numpy_iterator(), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(iterator)
    wait_until(lambda: not workers_of(parent))
    assert seen + list(iterator) == list(range(99))


@slow
def test_a_pytree_class_that_workers_cannot_import_is_named():
    point = jax.tree_util.register_dataclass(dataclasses.make_dataclass("Point", ["x"]))
    with pytest.raises(jf.UsageError, match="does not know Point as a pytree"):
        listed(on_host(3).host_map(point, 1, executor="processes"))


SCRIPT = """
    import functools, os, re, sys
    import jaxflow as jf

    def say(word):
        # One write. Unbuffered, print() makes two, and another process can come between them.
        os.write(1, f"{word}\\n".encode())

    say("started")
    handle = None

    @functools.cache
    def factor():
        return 3

    def work(x):
        global handle
        handle = handle or open(os.devnull, "w")
        if x >= 5:
            say("stuck")
            re.match("(a+)+b", "a" * 99)  # for ever, holding the GIL
        return x * factor()

    elements = jf.Dataset.range(99).host_map(lambda x: work(x), 2, executor="processes").as_numpy_iterator()
    say(sum(next(elements) for _ in range(5)))
    next(elements)
"""


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="looks in /dev/shm")
@pytest.mark.parametrize("ending", ["ctrl-c", "kill"])
def test_a_script_needs_no_main_guard_and_leaves_nothing(tmp_path, ending):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    ) as script:
        try:
            lines = []
            while not {"30\n", "stuck\n"} <= set(lines):
                lines.append(script.stdout.readline())
                assert lines[0] == "started\n" and set(lines[1:]) <= {"30\n", "stuck\n"}
            children = psutil.Process(script.pid).children(recursive=True)
            assert len(workers_of(script.pid)) == 2
            os.killpg(script.pid, signal.SIGINT) if ending == "ctrl-c" else script.kill()
            script.wait(60)
            wait_until(lambda: have_ended(children))
            assert not list(Path("/dev/shm").glob(f"*loky-{script.pid}-*"))
        finally:
            script.kill()
