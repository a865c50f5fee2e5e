"""Real weights, from Hugging Face."""

import os
from pathlib import Path

import pytest

# Before the tests move XDG_CACHE_HOME, after which each of them would download its own copy.
os.environ.setdefault(
    "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface"))
)


def require_weights(repository):
    """Download them into the usual cache, or skip the test."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download(repository, "model.safetensors")
    except OSError as error:
        pytest.skip(f"the weights of {repository} cannot be had: {error}")
