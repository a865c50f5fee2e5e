"""The hardware and versions of a run, and the terms that suit them."""

import contextlib
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from bench.accelerator.works import CHUNK, WORKS, Terms
from bench.process import ROOT, Failure, Process

Machine = dict[str, Any]

# An epoch is cut to about this long on a slow device, if a step runs at this share of a large product's rate.
EPOCH_SECONDS, EFFICIENCY = 1.5, 0.3
_PACKAGES = re.compile(r"jax.*|libtpu|numpy|optax|nvidia.(cudnn|cublas|cuda.runtime).*")
_SETTINGS = "XLA_FLAGS", "JAX_DEFAULT_MATMUL_PRECISION", "NVIDIA_TF32_OVERRIDE", "TORCH_COMPILE_DISABLE"
_GPU_FIELDS = "name,driver_version,memory.total,memory.used,utilization.gpu,power.limit,compute_mode"


def describe(seconds: float) -> Machine:
    """Raises `Failure` if JAX names no device within so many seconds."""
    ends = time.monotonic() + seconds
    installed = {each.name: each.version for each in importlib.metadata.distributions() if each.name}
    machine = {
        "cpu": _cpu_name(),
        "cores": os.cpu_count(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": {name: installed[name] for name in sorted(installed) if _PACKAGES.fullmatch(name)},
        "commit": _output("git", "describe", "--always", "--dirty"),
        "settings": {name: os.environ[name] for name in _SETTINGS if name in os.environ},
        "nvidia-smi": _output("nvidia-smi", f"--query-gpu={_GPU_FIELDS}", "--format=csv"),
    }
    probe = Process(sys.executable, {}, "bench.accelerator.probe", grouped=True)
    try:
        while found := probe.reply(ends - time.monotonic()):
            machine |= found
    except Failure as failure:
        if "platform" not in machine:
            raise Failure(f"The search for JAX's device {failure}.", failure.log) from None
        machine["probe"] = f"{failure}\n{failure.log}"
    finally:
        probe.kill()
    return machine


def is_shareable(machine: Machine) -> bool:
    """Whether two processes can have the device open at once."""
    return machine["platform"] != "tpu" and "Exclusive" not in machine["nvidia-smi"]


def terms_for(name: str, machine: Machine, scale: float) -> Terms:
    work = WORKS[name]
    sizes = work.small if machine["platform"] == "cpu" else work.full
    affordable = machine.get("flops", float("inf")) * EFFICIENCY * EPOCH_SECONDS / work.step_flops
    steps = max(int(min(sizes.steps, affordable) * scale) // CHUNK, 1) * CHUNK
    dtype = "float32" if name == "mlp" else machine["dtype"]
    return Terms(
        name, sizes._replace(steps=steps), machine["platform"], dtype, machine.get("attention", "xla")
    )


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()


def _output(*command: str) -> str:
    """What a command prints within a few seconds, or nothing."""
    try:
        child = subprocess.Popen(
            command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )
    except OSError:
        return ""
    try:
        printed = child.communicate(timeout=10)[0]
    except subprocess.TimeoutExpired:
        child.kill()  # and no waiting, since a broken driver may never let it go
        return ""
    return "" if child.returncode else printed.strip()
