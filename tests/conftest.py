"""Strict settings for every test, and the real files that some tests read."""

import os
import signal
import time
from pathlib import Path

import jax
import pytest

from tests.bucket import bucket, s3_server  # noqa: F401

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run the tests of `-m accelerator` on the CPU")
    parser.addoption("--until", type=float, help="skip the tests that would start after this Unix time")


def pytest_runtest_setup(item):
    if (until := item.config.option.until) and time.time() > until:
        pytest.skip("not run: the time given by --until is up")


def pytest_configure(config):
    """Only `-m accelerator` opens an accelerator. Processes that tests start get the same settings."""
    # A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.option.markexpr == "accelerator" and not config.option.rehearse:
        # Otherwise this process would take three quarters of a GPU's memory, and leave too little for those.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")
    if config.option.markexpr == "accelerator":
        os.environ["XLA_FLAGS"] = (
            f"--xla_gpu_deterministic_ops=true {os.environ.get('XLA_FLAGS', '')}".strip()
        )


def pytest_ignore_collect(collection_path, config):
    # The other tests import packages that a borrowed machine may lack.
    is_other = collection_path.parent == Path(__file__).parent and collection_path.name != "accelerator"
    return True if is_other and config.option.markexpr == "accelerator" else None


def pytest_make_parametrize_id(val):
    # Parallel workers must agree on every test's name, and packed bytes often hold the time of day.
    return "bytes" if isinstance(val, bytes) else None


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Indexes do not go to the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


def _folder(path, what):
    if not path.is_dir():
        pytest.skip(f"{what} not found at {path}")
    return path


@pytest.fixture(scope="session")
def samples():
    return _folder(Path(__file__).resolve().parents[2] / "shared" / "samples", "the sample files are")


@pytest.fixture(scope="session")
def fashion_mnist():
    return _folder(Path("/usr/share/datasets/fashion-mnist"), "Debian's dataset-fashion-mnist is")


@pytest.fixture
def compilations():
    seen = []

    def listen(event, duration, **_):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
