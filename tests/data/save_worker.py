"""The scripts that test_save_processes.py runs. Each prints what it saw, as JSON."""

import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

import jaxflow as jf

ROWS = 3200


def pipeline(folder, watch=lambda n: None, rows=ROWS):
    """It notes each row that it computes, in a file for each process."""

    def tokenize(n):
        with open(os.path.join(folder, "calls", str(os.getpid())), "a") as log:
            print(n, file=log)
        watch(int(n))
        return np.full(n % 9, n, np.int32)

    os.makedirs(os.path.join(folder, "calls"), exist_ok=True)
    numbers = jf.Dataset.from_source(np.arange(rows, dtype=np.int32))
    return numbers.host_map(tokenize, 1, jf.Spec((None,), "int32")).host_filter(lambda row: len(row) != 4, 1)


def calls(folder):
    """The rows that each process has computed since the last call."""
    found = {}
    for log in Path(folder, "calls").glob("*"):
        found[int(log.name)] = list(map(int, log.read_text().split()))
        log.unlink()
    return found


def killed(folder):
    """Forks, which spares each attempt the import of JAX."""
    import pyarrow  # noqa: F401

    rng, attempts = random.Random(0), []
    for attempt in range(21):
        finished = sorted(
            int(each.name.split("-")[1]) for each in Path(folder, "saved").glob("_jaxflow_*-*.json")
        )
        # The last kills fall while the manifest is written and the folder tidied.
        budget, pause = rng.randrange(1, 200) if attempt < 17 else -1, rng.uniform(0, 0.005)
        if not (child := os.fork()):
            os.environ.update(BUDGET=str(budget), PAUSE=str(pause), KILL="yes" * (attempt < 20))
            pipeline(folder, _kill_soon).save(f"{folder}/saved", if_exists="keep")
            if attempt < 20:
                _kill()
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        attempts.append({"finished": finished, "rows": calls(folder).get(child, []), "status": status})
    return attempts


def _kill_soon(n):
    left = int(os.environ["BUDGET"]) - 1
    os.environ["BUDGET"] = str(left)
    if os.environ["KILL"] and (left == 0 or n == ROWS - 1):
        threading.Timer(float(os.environ["PAUSE"]), _kill).start()
    time.sleep(1e-4)


def _kill():
    os.kill(os.getpid(), signal.SIGKILL)


def _wait_for_another(folder):
    """Holds the first rows back until two processes are at work."""

    def watch(n):
        deadline = time.monotonic() + 120
        while n % 10 == 9 and len(os.listdir(f"{folder}/calls")) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)

    return watch


def on_executor(folder, executor):
    scale = np.int32([1, 2, 3])
    dataset = pipeline(folder, _wait_for_another(folder), 640).host_map(
        lambda row: row.sum(), 1, jf.Spec((), "int32")
    )
    dataset.map(lambda total: total * scale).save(f"{folder}/saved", executor=executor, version=1)
    return {"parent": os.getpid(), "calls": calls(folder)}


def processes(folder):
    def crash(n):
        if n == 333:
            os._exit(3)

    try:
        pipeline(folder, crash, 640).save(f"{folder}/crashed", executor="processes", version=1)
    except jf.Error as error:
        calls(folder)
        return on_executor(folder, "processes") | {"error": str(error)}


def dask(folder):
    from distributed import Client, LocalCluster

    no_dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": no_dashboard}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        return on_executor(folder, client.get_executor())


def distributed(folder, port, count, index):
    from tests.train.worker import join

    join(port, count, index)
    index, seen = int(index), {}

    def attempt(name, dataset, place, **options):
        log = Path(folder, "calls", str(os.getpid()))
        log.unlink(missing_ok=True)
        try:
            result = [row.tolist() for row in dataset.save(place, **options).as_numpy_iterator()]
        except jf.Error as error:
            result = f"{type(error).__name__}: {error}"
        seen[name] = {
            "result": result,
            "rows": list(map(int, log.read_text().split())) if log.exists() else [],
        }

    def fail(n):
        if n == 500:
            raise ValueError("a bad record")

    shared = f"{folder}/saved"
    attempt("failed", pipeline(folder, fail, 640), shared, version=1)
    attempt("resumed", pipeline(folder, rows=640), shared, version=1)
    attempt("whole", pipeline(folder, rows=640), shared, if_exists="replace")
    attempt("kept", pipeline(folder, rows=640), shared, if_exists="keep")
    attempt("exists", pipeline(folder, rows=640), shared)
    attempt("unlike", jf.Dataset.from_source(np.arange(9) + index), f"{folder}/unlike")
    attempt("stream", jf.Dataset.from_generator(lambda: range(200)), f"{folder}/stream")
    attempt("own", jf.Dataset.range(6).shard(2, index), f"{folder}/own-{index}")
    attempt("apart", jf.Dataset.range(6), "memory://apart")  # One name, but each process has its own.
    return seen


if __name__ == "__main__":
    print("result", json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
