"""GPUs that are not there, for XLA to compile for."""

import importlib.metadata

import jax
from jax.experimental import topologies

from jaxflow.core.arguments import integer
from jaxflow.core.errors import UsageError

# The H100 SXM, under the names of XLA's `GpuDeviceInfoProto`.
_H100 = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 81_008 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
_TARGET = {
    "platform_name": '"CUDA"',
    "device_description_str": '"NVIDIA H100 80GB HBM3"',
    "runtime_version": "{ major: 13 }",
    "dnn_version_info": "{ major: 9 minor: 10 }",
}


def absent_gpus(count: int = 1) -> list[jax.Device]:
    """Return `count` stand-ins for H100 GPUs, to compile for on a machine that has none. Nothing can run on them.

    Make a mesh of them for `Trainer.lower`, or for shardings of your own. It needs Linux and JAX's CUDA
    plugin (`pip install "jax[cuda13]==0.11.2"`), but no driver. JAX's own devices stay as they are.
    """
    topology = f"1x1x{integer(count, 'The count of absent_gpus', 1)}"
    # Unless it is told that only the CPU will run programs, the plugin refuses to load without a driver.
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    jax.config.update("jax_platforms", "cpu")
    try:
        return _describe(topology) or _load_plugin_and_describe(topology)
    finally:
        jax.config.update("jax_platforms", platforms)


def _describe(topology: str) -> list[jax.Device]:
    """The devices, or none if the plugin is not loaded."""
    target = _proto_text(_TARGET | {"gpu_device_info": f"{{ {_proto_text(_H100)} }}"})
    try:
        return topologies.get_topology_desc(platform="cuda", topology=topology, target_config=target).devices
    except NotImplementedError:
        return []


def _load_plugin_and_describe(topology: str) -> list[jax.Device]:
    """JAX tries to load its plugins only once, which may have been before, and in vain."""
    for plugin in importlib.metadata.entry_points(group="jax_plugins"):
        if "cuda" in plugin.name:
            plugin.load().initialize()
            if devices := _describe(topology):
                return devices
    raise UsageError(
        "absent_gpus needs JAX's CUDA plugin, which holds the compiler. It runs on Linux, with no GPU.\n"
        '    install it with:  pip install "jax[cuda13]==0.11.2"'
    )


def _proto_text(fields: dict) -> str:
    return " ".join(f"{name}: {value}" for name, value in fields.items())
