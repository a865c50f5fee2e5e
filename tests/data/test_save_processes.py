"""`save` in real processes: killed, on workers, on a Dask cluster, and under jax.distributed on loopback."""

import contextlib
import json
import os
import pickle
import socket
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset
from jaxflow.core.pools.pickling import dumps
from tests.data.pipelines import counted, listed, on_host
from tests.data.save_worker import ROWS

arrow_dataset = pytest.importorskip("pyarrow.dataset")


def results(*commands):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    options = {"cwd": Path(__file__).parents[2], "env": environment, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        started = []
        for command in commands:
            script = [sys.executable, "-m", "tests.data.save_worker", *map(str, command)]
            started.append(stack.enter_context(subprocess.Popen(script, **options)))
            stack.callback(started[-1].kill)
        return [json.loads(each.communicate(timeout=280)[0].rpartition("result ")[2]) for each in started]


def expected(rows):
    return [[n] * (n % 9) for n in range(rows) if n % 9 != 4]


def by_pyarrow(folder):
    return arrow_dataset.dataset(folder, format="arrow").to_table()["value"].to_pylist()


@pytest.mark.slow
def test_killed_twenty_times(tmp_path):
    (attempts,) = results(["killed", tmp_path])
    assert [each["status"] for each in attempts] == [-9] * 20 + [0]
    assert listed(Dataset.load(tmp_path / "saved")) == by_pyarrow(tmp_path / "saved") == expected(ROWS)
    assert len(list((tmp_path / "saved").iterdir())) == 64 + 1
    assert len({len(each["finished"]) for each in attempts}) > 10
    for each in attempts:
        # A few rows are computed again, to see that the pipeline is the same.
        assert sum(row // (ROWS // 64) in each["finished"] for row in each["rows"]) <= 5
    assert sum(len(each["rows"]) for each in attempts) <= ROWS + 20 * (2 * ROWS // 64 + 5)


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["processes", "dask"])
def test_workers_share_the_work(tmp_path, executor):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("There is one core, and so one worker.")
    pytest.importorskip("distributed" if executor == "dask" else "loky")
    (seen,) = results([executor, tmp_path])
    assert by_pyarrow(tmp_path / "saved") == [[sum(row) * k for k in (1, 2, 3)] for row in expected(640)]
    assert len(seen["calls"]) >= 2 and str(seen["parent"]) not in seen["calls"]
    assert sorted(row for rows in seen["calls"].values() for row in rows) == list(range(640))
    assert executor == "dask" or "rows 330 to 339 of its source: a worker process died" in seen["error"]


@pytest.mark.slow
def test_the_processes_of_a_distributed_run_share_the_work(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    both = results(*(["distributed", tmp_path, port, 2, index] for index in range(2)))
    for index, seen in enumerate(both):
        result = {name: each["result"] for name, each in seen.items()}
        assert "a bad record" in result["failed"]
        assert result["resumed"] == result["whole"] == result["kept"] == expected(640)
        assert set(range(320 * index, 320 * index + 320)) <= set(seen["whole"]["rows"])
        assert len(seen["whole"]["rows"]) < 340 and len(seen["kept"]["rows"]) <= 5
        assert result["exists"].startswith("ExistingFileError")
        assert result["unlike"].startswith("StateError") and "holds other values" in result["unlike"]
        assert (result["stream"], result["own"]) == (list(range(200)), [index, index + 2, index + 4])
        assert "cannot see what the first process wrote" in result["apart"]
    # The second process had finished these. Up to four rows are computed to compare the processes.
    assert len({row for seen in both for row in seen["resumed"]["rows"] if 320 <= row < 490}) <= 4
    assert by_pyarrow(tmp_path / "saved") == expected(640)


def test_what_workers_cannot_do_is_said(tmp_path):
    with ThreadPoolExecutor(2) as threads, pytest.warns(UserWarning, match="one writer"):
        assert listed(counted(3).save(tmp_path / "stream", executor=threads)) == [0, 1, 2]
    lock, rng, factor = threading.Lock(), np.random.default_rng(0), 2
    with pytest.warns(UserWarning, match="draws from"):
        drawing = on_host(9).map(lambda x: x + rng.integers(9))
    changed = on_host(9).map(lambda x: x * factor)
    factor = 3
    with ProcessPoolExecutor(1) as unused:  # Each is refused before it starts a process.
        for dataset, match in [
            (on_host(9).host_map(lambda x: x + lock.locked()), "cannot send"),
            (drawing, "draws from"),
            (changed, "has changed"),
        ]:
            with pytest.raises(TypeError, match=match) as raised:
                dataset.save(tmp_path, executor=unused)
            assert isinstance(raised.value, jf.Error)


def test_a_large_memory_map_goes_to_a_worker_by_its_name(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(2**22, dtype=np.int64).reshape(4, -1))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")[1:, ::-1]
    sent = dumps(rows)
    assert len(sent) < 1000
    assert (pickle.loads(sent) == rows).all()
    os.utime(tmp_path / "rows.npy", (0, 0))
    with pytest.raises(jf.FormatError, match=r"rows\.npy"):
        pickle.loads(sent)
