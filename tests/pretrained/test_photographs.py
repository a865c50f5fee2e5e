"""The examples on Debian's wallpapers, at a tiny size."""

import importlib
import re
import sys

import jax
import numpy as np
import pytest
from sklearn.metrics import jaccard_score

import jaxflow as jf
from examples import resnet, wallpapers
from jaxflow.data.readers.feed import Feed
from tests.pretrained.hub import require_weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(len(wallpapers.find()) < 3, reason="Debian's mate-backgrounds is not installed"),
]


@pytest.fixture
def run_quickly(monkeypatch, capsys):
    def run(name):
        """What the script returns, and the figure and the baseline that it prints."""
        monkeypatch.setattr(sys, "argv", [f"{name}.py", "--quick"])
        monkeypatch.setitem(sys.modules, "resnet", resnet)
        monkeypatch.setitem(sys.modules, "wallpapers", wallpapers)
        result = importlib.import_module(f"examples.{name}").main()
        return result, *map(float, re.findall(r": ([\d.]+)", capsys.readouterr().out.splitlines()[-1]))

    return run


def test_the_resnet_learns_to_tell_two_photographs_apart(run_quickly):
    require_weights(resnet.REPOSITORY)
    run, accuracy, _ = run_quickly("fine_tune_photographs")
    assert accuracy >= 0.8
    np.testing.assert_array_equal(
        run.model.params["conv1.weight"], resnet.pretrained().params["conv1.weight"]
    )


def test_segmentation_beats_its_baseline_and_leaves_void_pixels_out(run_quickly):
    (run, test), iou, baseline = run_quickly("segmentation")
    images, masks, weights = map(np.asarray, test.to_arrays())
    counted, predicted = weights > 0, np.argmax(run.model.predict(images), -1)
    assert not counted.all() and set(masks[counted]) == {0, 1, 2}
    assert iou == pytest.approx(jaccard_score(masks[counted], predicted[counted], average="macro"), abs=1e-3)
    assert iou > baseline


def test_the_recipe_sends_bytes_to_the_device(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "resnet", resnet)
    monkeypatch.setitem(sys.modules, "wallpapers", wallpapers)
    script = importlib.import_module("examples.fine_tune_photographs")
    folder = script.write_wallpapers(tmp_path, 2, 4, (64, 48)) / "train"
    batches = script.training_batches(folder, jf.io.class_names(folder), 32, 4)
    sent = jax.tree.leaves(Feed(batches, seed=0, epoch=0, steps=1).next(1).batches)
    assert {leaf.dtype.name for leaf in sent if leaf.shape[-3:] == (32, 32, 3)} == {"uint8"}
