"""The settings that JAX keeps for each thread, carried over to the threads that read for it."""

import contextlib
from collections.abc import Iterator

import jax

from jaxflow.core.meshes import no_mesh

# Each is a context manager of `jax`, and with "jax_" before it an option of `jax.config`.
_NAMES = (
    "debug_infs",
    "debug_key_reuse",
    "debug_nans",
    "default_device",
    "default_matmul_precision",
    "default_prng_impl",
    "disable_jit",
    "enable_x64",
    "legacy_prng_key",
    "log_compiles",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
    "threefry_partitionable",
    "transfer_guard_device_to_device",
    "transfer_guard_device_to_host",
    "transfer_guard_host_to_device",
)


def _current() -> list[object]:
    return [getattr(jax.config, f"jax_{name}") for name in _NAMES]


class ThreadSettings:
    """Those of the thread that makes this, but for its mesh: work on a mesh may wait for other processes."""

    def __init__(self) -> None:
        self._values = _current()

    def __getstate__(self) -> dict[str, object]:
        """Another process has other devices."""
        pairs = zip(_NAMES, self._values, strict=True)
        return {"_values": [None if name == "default_device" else value for name, value in pairs]}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with no_mesh(), contextlib.ExitStack() as stack:
            for name, wanted, value in zip(_NAMES, self._values, _current(), strict=True):
                if wanted != value:
                    stack.enter_context(getattr(jax, name)(wanted))
            yield
