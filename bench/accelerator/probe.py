"""A process that finds what JAX's device is and can do, so that the benchmark's own never opens it.

Each reply adds to the last, and those before a failure still hold.
"""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bench.accelerator.works import WORKS
from bench.process import open_replies


def probe(reply: Callable[[dict[str, Any]], None]) -> None:
    device = jax.devices()[0]
    capability = str(getattr(device, "compute_capability", ""))
    # NVIDIA's GPUs before Ampere only emulate bfloat16.
    is_old = capability.replace(".", "").isdigit() and float(capability) < 8
    dtype = "float32" if is_old else "bfloat16"
    found = {"platform": device.platform, "device": device.device_kind, "devices": jax.device_count()}
    reply(found | {"capability": capability, "dtype": dtype})
    if device.platform != "cpu":
        reply({"flops": product_flops(dtype)})
    if device.platform == "gpu" and not is_old:
        try_attention("cudnn")
        reply({"attention": "cudnn"})
    reply({})


def product_flops(dtype: str, side: int = 4096, count: int = 20) -> float:
    square, matrix = jax.jit(lambda x: x @ x), jnp.ones((side, side), dtype)
    square(matrix).block_until_ready()
    started = time.perf_counter()
    jax.block_until_ready([square(matrix) for _ in range(count)])
    return count * 2 * side**3 / (time.perf_counter() - started)


def try_attention(implementation: Any) -> None:
    """Raise unless it works at the transformer's size, gradient included."""
    sizes = WORKS["transformer"].full

    def total(x: jax.Array) -> jax.Array:
        return jax.nn.dot_product_attention(x, x, x, is_causal=True, implementation=implementation).sum()

    heads = jnp.ones((sizes.batch, sizes.length, sizes.heads, sizes.width // sizes.heads), "bfloat16")
    jax.jit(jax.grad(total))(heads).block_until_ready()


if __name__ == "__main__":
    probe(open_replies())
