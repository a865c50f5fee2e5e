"""These tests need a GPU or TPU, or `--rehearse`. tests/conftest.py sets JAX up for them."""

import jax
import pytest

from tests.accelerator.cases import take_accelerator_paths


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    found = jax.devices()[0]
    if found.platform == "cpu":
        if not request.config.getoption("rehearse"):
            pytest.skip(
                "JAX has only a CPU. Run `pytest -m accelerator` with a GPU or TPU, or add --rehearse"
            )
        take_accelerator_paths(monkeypatch)
    return found


@pytest.fixture
def cpu():
    """A CPU device, which in a rehearsal too is not `device`."""
    if "cpu" not in (jax.config.jax_platforms or "cpu"):
        pytest.skip("JAX_PLATFORMS leaves out the CPU")
    return jax.devices("cpu")[-1]


@pytest.fixture
def full_precision():
    """By default a GPU multiplies float32 in TF32, and a TPU in bfloat16."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(params=["short steps", "long steps"])
def step_length(request, monkeypatch):
    """Short steps run in counted loops. Under a smaller budget, the same step is long, and has no loop."""
    if request.param == "long steps":
        monkeypatch.setattr("jaxflow.train.run.program.ACCELERATOR_FLOPS", 2e4)
