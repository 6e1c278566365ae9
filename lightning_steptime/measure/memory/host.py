"""Reads the memory of processes and of the machine, and the limits on it.

psutil does the reading. Linux's own files add what psutil lacks: cgroup limits, and the pages of mapped files. The
kernel can drop those pages at any time, so a memory-mapped data set must not count as memory in use.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from lightning_steptime.base.guard import ignoring_errors

PROC = Path("/proc")
CGROUP = Path("/sys/fs/cgroup")

_NAMED_NUMBER = re.compile(rb"^(\w+):?[ \t]+(\d+)", re.MULTILINE)


class Status(NamedTuple):
    """This process's memory, in bytes. What the system does not tell is 0."""

    resident: int = 0
    mapped_files: int = 0
    """The part of ``resident`` that is pages of files."""
    swapped: int = 0
    peak: int = 0
    address_space: int = 0
    data_segment: int = 0


class Allocated(NamedTuple):
    """The bytes that a process has allocated and written to, and the size of its address space."""

    written: int
    address_space: int


class Limit(NamedTuple):
    """A limit on memory, and the bytes that are still free under it."""

    size: int
    free: int


class Pages(NamedTuple):
    """A process's bytes. ``private`` has no shared pages. ``proportional`` adds its share of each (Linux's PSS)."""

    private: int
    proportional: int


def status() -> Status:
    """Return this process's memory. The reading is quick enough for the training thread."""
    with ignoring_errors(psutil.Error, OSError):
        info = psutil.Process().memory_info()
        linux = _numbers_in(PROC / "self/status")
        return Status(
            resident=getattr(info, "private", info.rss),  # Windows has ``private``, which leaves out mapped files
            mapped_files=linux.get("RssFile", 0),
            swapped=linux.get("VmSwap", 0),
            peak=linux.get("VmHWM", getattr(info, "peak_pagefile", 0)),
            address_space=info.vms,
            data_segment=getattr(info, "data", 0),
        )
    return Status()


def held(sizes: Status) -> int:
    """Return the bytes that the kernel cannot drop."""
    return sizes.resident - sizes.mapped_files + sizes.swapped


def allocated_by(pid: int) -> Allocated | None:
    """Return a quick reading of a live process. It includes the pages that a forked process shares with its parent."""
    with ignoring_errors(psutil.Error, OSError):
        info = psutil.Process(pid).memory_info()
        if info.rss:  # a process that has exited has none
            return Allocated(getattr(info, "private", info.rss - getattr(info, "shared", 0)), info.vms)
    return None


def pages_of(pid: int) -> Pages | None:
    """Return what a live process holds. This takes 10 ms for each GiB, so the training thread must not call it."""
    linux = _numbers_in(PROC / f"{pid}/smaps_rollup")
    if "Pss" in linux:
        return Pages(linux["Private_Dirty"], linux["Pss"] - linux.get("Pss_File", 0) + linux["SwapPss"])
    if not psutil.LINUX:
        with ignoring_errors(psutil.Error, OSError):  # macOS refuses this for any other process
            private = psutil.Process(pid).memory_full_info().uss
            return Pages(private, private)
    return None


def limits(sizes: Status) -> list[Limit]:
    """Return the limits of the machine, of the process's cgroup and its ancestors, and of ``ulimit``."""
    with ignoring_errors(psutil.Error, OSError):
        machine = psutil.virtual_memory()
        return [Limit(machine.total, machine.available), *_cgroup_limits(machine.total), *_process_limits(sizes)]
    return []


def _process_limits(sizes: Status) -> Iterator[Limit]:
    if sys.platform == "linux" and psutil.LINUX:  # other systems do not enforce them
        process = psutil.Process()
        for resource, used in ((psutil.RLIMIT_AS, sizes.address_space), (psutil.RLIMIT_DATA, sizes.data_segment)):
            size, _ = process.rlimit(resource)
            if size != psutil.RLIM_INFINITY:
                yield Limit(size, size - used)


def _cgroup_limits(machine_bytes: int) -> Iterator[Limit]:
    for folder, limit_file, usage_file, prefix in _cgroups():
        size = _read(folder / limit_file).strip()
        if size.isdigit() and int(size) < machine_bytes:
            statistics = _numbers_in(folder / "memory.stat", unit=1)
            page_cache = statistics.get(f"{prefix}active_file", 0) + statistics.get(f"{prefix}inactive_file", 0)
            yield Limit(int(size), int(size) - int(_read(folder / usage_file) or 0) + page_cache)


def _cgroups() -> Iterator[tuple[Path, str, str, str]]:
    """Yield each cgroup's folder, the files with its limit and its usage, and the prefix of its statistics."""
    for line in _read(PROC / "self/cgroup").decode(errors="surrogateescape").splitlines():
        _, controllers, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for path in (own, *own.parents):  # a container mounts its own cgroup as the root
            if not controllers:  # cgroup v2
                yield CGROUP / path, "memory.max", "memory.current", ""
            elif "memory" in controllers.split(","):
                yield CGROUP / "memory" / path, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"


def _numbers_in(path: Path, unit: int = 1024) -> dict[str, int]:
    """Return the bytes by name from lines such as "VmSwap: 12 kB". ``unit`` is the bytes in the file's unit."""
    return {name.decode(): int(number) * unit for name, number in _NAMED_NUMBER.findall(_read(path))}


def _read(path: Path) -> bytes:
    """Return a file's content, or nothing where the system has no such file."""
    with ignoring_errors(OSError), path.open("rb", buffering=0) as file:
        return file.read()
    return b""
