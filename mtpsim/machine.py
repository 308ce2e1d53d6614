"""The hardware and software that a figure was measured with."""

import ctypes
import os
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from mtpsim import __version__


def _processor() -> str:
    with suppress(OSError, KeyError, subprocess.SubprocessError):
        if platform.system() == "Darwin":
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        facts = {key.strip(): value.strip() for key, _, value in lines}
        return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    return platform.processor() or platform.machine()


def _vector_instructions() -> str | None:
    try:
        from mtpsim.kernels.runtime.cpu import INSTRUCTION_SET
    except (ImportError, OSError):
        return None
    return INSTRUCTION_SET


def describe_machine(device: torch.device) -> dict[str, Any]:
    versions = {"mtpsim": __version__, "python": platform.python_version()}
    for package in ("torch", "transformers", "numba", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "processor": _processor(),
        "vector_instructions": _vector_instructions(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "accelerator": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, and faulting the next one in costs more than filling it."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        trim_threshold = -1
        mmap_max = -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
