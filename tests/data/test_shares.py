"""Several real processes, joined on loopback: each reads and holds its own rows, or says why it cannot."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.data import share_worker
from tests.data.share_worker import BATCH, PLANNED, RECORDS, SHARED, WHOLE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[(2, 2), (3, 1)], ids=["2 with 2 devices", "3"])
def reports(request):
    count, devices = request.param
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.data.share_worker", str(port), str(count)]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    options = {"cwd": Path(__file__).parents[2], "env": environment, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        processes = []
        for index in range(count):
            processes.append(stack.enter_context(subprocess.Popen([*command, str(index)], **options)))
            stack.callback(processes[-1].kill)
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    return [json.loads(output.partition("report")[2].splitlines()[0]) for output in outputs]


@pytest.mark.parametrize("name", SHARED)
def test_each_process_reads_and_holds_its_own_rows(reports, name):
    each = [report["shared"][name] for report in reports]
    for facts in each:
        assert facts["right"] and not facts["warned"] and not facts["marked"]
        # The last batch, of 4 rows, is whole in each process unless the devices divide it.
        assert facts["held"] in (BATCH // len(each), 4) and len(facts["read"]) <= 60 // len(each) + 4
    assert len({row for facts in each for row in facts["read"]}) == (60 if name == "batch" else RECORDS)
    if name == "batch":
        assert sum(len(facts["read"]) for facts in each) == 60


@pytest.mark.parametrize("name", PLANNED)
def test_packing_and_mixing_are_shared_too(reports, name):
    each = [report["planned"][name] for report in reports]
    for facts in each:
        assert facts["right"] and not facts["warned"] and not facts["marked"]
        assert facts["held"] == BATCH // len(each)
    # A sequence that is cut between two processes' rows is read by both.
    assert 0 < sum(len(facts["read"]) for facts in each) <= 1.4 * each[0]["read alone"]


@pytest.mark.parametrize("name", WHOLE)
def test_a_stage_that_needs_every_record_is_named_once(reports, name):
    for facts in (report["whole"][name] for report in reports):
        assert facts["right"] and len(facts["read"]) >= 60 and facts["marked"] == [name]
        (warning,) = facts["warned"]
        assert f"\n    {name}(" in warning


def test_fit_shares_padded_batches_and_learns_what_one_process_does(reports):
    alone = share_worker.fitted(share_worker.with_targets(share_worker.records()), None)
    for facts in (report["fit"] for report in reports):
        # Two epochs, after the few records by which processes see that they have the same data.
        assert len(facts["read"]) <= 4 + 2 * (60 // len(reports) + 4) and not facts["warned"]
        np.testing.assert_allclose(facts["weight"], alone["weight"], rtol=1e-5)


def test_an_array_split_over_processes_is_read_on_the_devices_and_never_by_a_thread(reports):
    for report in reports:
        assert report["spread"]
        assert ["is split over several" in error for error in report["refused"]] == [True, True]
