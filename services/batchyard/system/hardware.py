"""Finds the CPUs, memory and GPU that this process may use, within its container's limits."""

import contextlib
import ctypes
import math
import os
import re
from pathlib import Path


def usable_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the number of cores to use. Libraries count the host's, and so exceed a container's limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
        except (OSError, ValueError):  # These files are of the other cgroup version, or the quota is "max".
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


def usable_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the machine's memory in bytes, or the container's limit if that is less."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int((cgroup / name).read_text()))
    return min(sizes)


def memory_kills(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return how many of the container's processes the kernel has killed for lack of memory."""
    for name in ("memory.events", "memory/memory.oom_control"):
        with contextlib.suppress(OSError):
            if count := re.search(r"^oom_kill (\d+)", (cgroup / name).read_text(), re.MULTILINE):
                return int(count[1])
    return 0


def has_x86_bfloat16(cpuinfo: Path = Path("/proc/cpuinfo")) -> bool:
    """Return whether the CPU has AVX512-BF16 or AMX-BF16, without the cost of importing torch."""
    return not _cpu_flags(cpuinfo).isdisjoint({"avx512_bf16", "amx_bf16"})


def has_int8_dot_product(cpuinfo: Path = Path("/proc/cpuinfo")) -> bool:
    """Return whether the CPU multiplies and adds int8 in one instruction: VNNI, AMX or Arm's dot product."""
    return not _cpu_flags(cpuinfo).isdisjoint({"avx512_vnni", "avx_vnni", "amx_int8", "asimddp"})


def _cpu_flags(cpuinfo: Path) -> set[str]:
    with contextlib.suppress(OSError), cpuinfo.open() as lines:
        return set(next((line for line in lines if line.startswith(("flags", "Features"))), "").split())
    return set()


def has_cuda_driver() -> bool:
    """Return whether a CUDA driver is installed, without the cost of importing torch."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
