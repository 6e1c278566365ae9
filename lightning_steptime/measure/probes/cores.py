"""Finds the processor's model, and the cores that a rank really has under affinity masks and cgroup quotas.

Advice on workers and threads depends on them: a container often has far fewer cores than its machine.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from lightning_steptime.base.guard import ignoring_errors

CGROUP = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
CPUINFO = Path("/proc/cpuinfo")


def processor_name() -> str | None:
    """Return the model's name where Linux gives one. ``platform.processor`` would start a process."""
    return _cpu_info("model name")


def emulates_half_precision(precision: str) -> bool:
    """Tell whether this is an x86 processor without instructions for matrix products in that 16-bit precision."""
    flags = _cpu_info("flags")
    number_format = "bf16" if precision.startswith("bf16") else "fp16"
    return flags is not None and not any(name in flags for name in (number_format, "avx_ne_convert"))


def _cpu_info(wanted: str) -> str | None:
    with ignoring_errors(OSError), CPUINFO.open(errors="replace") as lines:
        for line in lines:
            key, _, value = line.partition(":")
            if key.strip() == wanted:
                return value.strip()
    return None


def cores_per_rank(local_ranks: int, world_size: int) -> int:
    """Return this rank's share of the cores, at least 1. ``local_ranks`` is the number of ranks on this machine."""
    if not hasattr(os, "sched_getaffinity"):
        return max(1, (os.cpu_count() or 1) // local_ranks)
    allowed = len(os.sched_getaffinity(0))
    cores = allowed if _has_own_mask(allowed, local_ranks, world_size) else allowed / local_ranks
    return max(1, int(min(cores, _quota() / local_ranks)))


def _has_own_mask(allowed: int, local_ranks: int, world_size: int) -> bool:
    """Tell whether this rank has its allowed cores to itself, as when srun or a launcher binds each rank."""
    shared_out = 0  # the cores that the launcher had for all the ranks on this machine
    if os.environ.get("SLURM_NTASKS") == str(world_size):
        shared_out = int(os.environ.get("SLURM_CPUS_ON_NODE") or os.cpu_count() or 0)
    elif {"TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_RANK"} & os.environ.keys():
        with ignoring_errors(OSError):
            shared_out = len(os.sched_getaffinity(os.getppid()))
    return allowed * local_ranks <= shared_out


def _quota() -> float:
    """Return the tightest limit in cores of the process's cgroup and its ancestors. The ranks of a host share it."""
    limits = [math.inf]
    for files in _quota_files():
        with ignoring_errors(OSError, ValueError):  # ValueError for "max"
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                limits.append(quota / period)
    return min(limits)


def _quota_files() -> Iterator[list[Path]]:
    """Yield the files that hold the quota and its period, for each cgroup from the process's own up to the root."""
    lines = ["0::/", "1:cpu:/"]  # the roots of cgroup v2 and v1, written as in /proc/self/cgroup
    with ignoring_errors(OSError):
        lines += OWN_CGROUPS.read_text(errors="surrogateescape").splitlines()
    for line in lines:
        controllers, _, name = line.partition(":")[2].partition(":")
        own = Path(name.lstrip("/"))
        for path in (own, *own.parents):
            if not controllers:  # cgroup v2
                yield [CGROUP / path / "cpu.max"]
            elif "cpu" in controllers.split(","):
                yield [CGROUP / "cpu" / path / "cpu.cfs_quota_us", CGROUP / "cpu" / path / "cpu.cfs_period_us"]
