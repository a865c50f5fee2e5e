"""The examples that load real weights, against outputs that make_references.py stored from PyTorch."""

import importlib
import sys

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import logsumexp

import jaxflow as jf
from examples import gpt2, resnet
from tests.pretrained import make_references
from tests.pretrained.hub import require_weights

pytestmark = pytest.mark.slow

REFERENCES = load_file(make_references.PATH)


def test_resnet_matches_timm_in_both_modes():
    require_weights(resnet.REPOSITORY)
    model, images = resnet.pretrained(), make_references.images()
    logits, trained = jax.jit(lambda model, x: model.apply(x, key=jax.random.key(0), training=True))(
        model, images
    )
    found = {"logits": model.predict(images), "training_logits": logits, **trained.state}
    for name, expected in REFERENCES.items():
        if name.startswith("resnet."):
            np.testing.assert_allclose(found[name.removeprefix("resnet.")], expected, rtol=0, atol=1e-4)


def test_gpt2_on_one_packed_row_matches_transformers_on_each_text():
    require_weights(gpt2.REPOSITORY)
    texts = [REFERENCES[f"gpt2.{n}.tokens"] for n in range(2)]
    row = jf.Dataset.from_tensor_slices(jf.Ragged.from_list(texts)).pack(24).batch(1)[0]
    with jax.numpy_rank_promotion("allow"):
        logits = gpt2.pretrained(gpt2.download()).predict(row)[0, :, make_references.KEPT]
    expected = np.concatenate([REFERENCES[f"gpt2.{n}.logits"] for n in range(2)])
    # Logits pass 100, where PyTorch's own float32 is over 1e-4 from its float64.
    np.testing.assert_allclose(logits[: len(expected)], expected, rtol=1e-5, atol=1e-4)


def test_the_gpt2_script_continues_as_transformers_does(monkeypatch, capsys):
    require_weights(gpt2.REPOSITORY)
    monkeypatch.setattr(sys, "argv", ["gpt2.py", "--quick"])
    with jax.numpy_rank_promotion("allow"):
        gpt2.main()
    assert capsys.readouterr().out == "The best way to learn a language is to learn it\n"


def test_the_resnet_script_trains_a_new_head(tmp_path, monkeypatch):
    require_weights(resnet.REPOSITORY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["resnet.py", "--quick"])
    resnet.main()
    saved, first = load_file("digits-resnet18.safetensors"), load_file(require_weights(resnet.REPOSITORY))
    assert saved["fc.weight"].shape == (10, 512) and saved["fc.bias"].any()
    assert (saved["conv1.weight"] == first["conv1.weight"]).all()
    assert (saved["bn1.running_mean"] != first["bn1.running_mean"]).any()


def test_lora_learns_and_saves_little_more_than_its_adapter(tmp_path, monkeypatch):
    require_weights(gpt2.REPOSITORY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["lora.py", "--quick"])
    monkeypatch.setitem(sys.modules, "gpt2", gpt2)
    lora = importlib.import_module("examples.lora")
    with jax.numpy_rank_promotion("allow"):
        run, validation = lora.main()
        inputs, targets, weight = validation.to_arrays()
        logits = lora.merged(run.model).predict(inputs)
    first, last = run.history["val_perplexity"]
    assert last < first / 2
    # Training validated in padded batches of 2. This is one batch of all, through the merged weights.
    losses = (logsumexp(logits, -1) - np.take_along_axis(logits, targets[..., None], -1)[..., 0]) * weight
    assert len(weight) % 2 and last == pytest.approx(np.exp(losses.sum() / weight.sum()), rel=1e-3)
    tokenizer = gpt2.tokenizer_in(gpt2.download())
    counted = tokenizer.decode([each for each in targets[weight > 0].tolist() if each != gpt2.END_OF_TEXT])
    assert sorted(counted.split()) == sorted(answer.strip() for _, answer in list(lora.dates(1000))[:6])
    adapter = 6 * lora.RANK * (768 + 2304) * 4
    assert (
        3 * adapter < max(each.stat().st_size for each in (tmp_path / "lora-quick").iterdir()) < 3.1 * adapter
    )
