"""The accelerator benchmark compares like with like, and outlives its sides. `.ci/run all` rehearses all of it."""

import json
import math
import os
import select
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from bench.accelerator import contest, jax_models, report, works
from bench.accelerator.machine import is_shareable, terms_for
from bench.accelerator.works import COMPILED, LOADER, SIDES, WAITING, WORKS, Terms
from bench.verdicts import BY_HAND


def small(name, platform="cpu"):
    return Terms(name, WORKS[name].small, platform, "float32")


def script(folder, text):
    """A stand-in for a side's interpreter."""
    path = folder / "python"
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.slow
def test_a_side_that_crashes_costs_only_its_own_row(tmp_path):
    peer = script(tmp_path, "echo CUDA out of memory >&2; exit 3")
    flags = ["mlp", "--rounds", "2", "--seconds", "0", "--python", f"torch={peer}", "--out", tmp_path]
    command = [sys.executable, "-m", "bench", "--accelerator", *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 1 and "Not every side was measured" in done.stderr
    found = json.loads((tmp_path / "accelerator.json").read_text())["works"]["mlp"]
    ours, by_hand, peer = (found["sides"][side] for side in ("jaxflow", BY_HAND, COMPILED))
    assert len(ours["epochs"]) == len(by_hand["epochs"]) == 2 and not found["doubts"]
    assert ours["first loss"] == pytest.approx(by_hand["first loss"], 1e-4)
    assert "status 3" in peer["failed"] and "CUDA out of memory" in peer["log"]
    assert "This is a rehearsal" in (tmp_path / "accelerator.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_side_that_hangs_is_ended_with_its_children_and_keeps_its_figures(tmp_path):
    epoch = {"seconds": 2, "loss": 1}
    replies = "".join(f"echo 'reply {json.dumps(each)}'\n" for each in ({"first loss": 2}, epoch, epoch))
    # The pipe ends when the side and its child, which both hold it, are gone.
    os.mkfifo(tmp_path / "pipe")
    pipe = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    python = script(tmp_path, f"exec 3> {tmp_path}/pipe\nsleep 600 &\n{replies}wait")
    entrant = contest.Entrant(LOADER, small("mlp"), python, str(tmp_path), ends=math.inf, share=1)
    contest.play([entrant], rounds=9, seconds=0)
    summary = entrant.summary()
    assert summary["epochs"] == [(2, 2)] and "ran out of time" in summary["failed"]
    assert select.select([pipe], [], [], 60)[0] and os.read(pipe, 1) == b""
    os.close(pipe)


def measured(fed, ready, first_loss=2.0):
    entrant = contest.Entrant("", small("mlp"), "", "", 0, facts={"first loss": first_loss, "last loss": 1.0})
    entrant.pairs.append((fed, ready))
    return entrant.summary()


@pytest.mark.parametrize(
    ("platform", "ours", "outcomes"),
    [
        ("gpu", measured(1.02, 1.015), ["met"] * 3),
        ("gpu", measured(1.04, 1.02), ["MISSED", "MISSED", "MISSED; by hand 10.30×"]),
        ("gpu", measured(1.02, 1.015, first_loss=3.0), ["not judged"] * 3),
        ("cpu", measured(1.02, 1.015), ["not judged"] * 3),
    ],
)
def test_targets_are_judged_on_an_accelerator_if_the_sides_did_the_same_work(platform, ours, outcomes):
    results = {"jaxflow": ours, BY_HAND: measured(1, 1), LOADER: measured(10.3, 5.15)}
    assert results[LOADER]["figures"][WAITING]["median"] == 50
    assert [each.outcome for each in report.judged(small("mlp", platform), results)] == outcomes


@pytest.mark.parametrize(
    ("platform", "mode", "together"), [("gpu", "Default", 2), ("gpu", "Exclusive_Process", 1), ("tpu", "", 1)]
)
def test_only_jax_sides_share_a_device_and_only_where_it_can_be_shared(platform, mode, together):
    entrants = [contest.Entrant(side, small(name), "", "", 0) for name in WORKS for side in SIDES]
    heats = contest.heats(entrants, is_shareable({"platform": platform, "nvidia-smi": mode}))
    assert [len(heat) for heat in heats] == [together] * (6 // together) + [1] * 6
    order = [each.side for heat in heats for each in heat]
    assert order == ["jaxflow", BY_HAND] * 3 + [LOADER] * 3 + [COMPILED] * 3


def test_a_slow_device_gets_shorter_epochs_of_the_same_model():
    fast, slow = (terms_for("resnet", {"platform": "gpu", "dtype": "", "flops": n}, 1) for n in (7e14, 4e12))
    assert fast.sizes == WORKS["resnet"].full and slow.sizes == fast.sizes._replace(steps=8)


def test_the_peers_augmentation_is_a_crop_a_flip_and_a_cutout():
    rng = np.random.default_rng(0)
    images, rows = rng.integers(1, 256, (9, 32, 32, 3), np.uint8), rng.integers(0, 9, 200)
    draws = rng.integers(0, 2**30, (5, 200, 1))
    found = works.augmented(images, rows, draws, np.arange(32)[None])
    for image, row, draw in zip(found, rows, draws[..., 0].T, strict=True):
        top, left, flip, y, x = draw % [9, 9, 2, 32, 32]
        expected = np.pad(images[row], [(4, 4), (4, 4), (0, 0)])[top : top + 32, left : left + 32]
        expected = expected[:, ::-1] if flip else expected
        expected[max(y - 4, 0) : y + 4, max(x - 4, 0) : x + 4] = 0
        assert np.array_equal(image, expected)


@pytest.mark.peer
@pytest.mark.parametrize("name", WORKS)
def test_the_models_are_the_same_in_pytorch(name, tmp_path):
    torch = pytest.importorskip("torch")
    from bench.accelerator import torch_models

    terms = small(name)
    x, _ = works.inputs_and_targets(*(np.array(each[:8]) for each in works.make_columns(terms, tmp_path)))
    ours, _ = jax.jit(jax_models.forward(terms))(
        works.first_weights(terms), jax_models.first_statistics(terms), x
    )
    theirs = torch_models.first_model(terms, torch.device("cpu"))(torch.from_numpy(x))
    np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4)
