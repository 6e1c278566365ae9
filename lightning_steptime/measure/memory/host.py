"""Reads how much RAM processes use and how much they may use, so that a run can be warned before it runs out.

The usual figure, the resident size (RSS), misleads in two ways. It includes the pages of mapped files, which the kernel
can drop at any time, so a memory-mapped data set would look like a leak. And it counts a page that forked loader
workers share with their parent once in each process. Hence there are several readings:

- ``status`` and ``held`` give this process's memory, and the part that the kernel cannot drop.
- ``allocated_by`` is a quick reading of any process, good for seeing whether a worker grows.
- ``pages_of`` is a slow reading that divides shared pages among their users, so that processes can be added up.
- ``limits`` gives each limit that applies, and the room that is left under it.

psutil does the portable reading, and Linux's own files add what psutil lacks. A reading may fail, as for a process that
has just exited. ``ignoring_errors`` then leaves its block, and the ``return`` after the block gives an empty result.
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
    """What ``ulimit -v`` limits."""
    data_segment: int = 0
    """What ``ulimit -d`` limits."""


class Allocated(NamedTuple):
    """The bytes that a process has allocated and written to, and the size of its address space."""

    written: int
    address_space: int


class _Cgroup(NamedTuple):
    """The files of a cgroup, which is Linux's way to limit a group of processes, such as a container."""

    limit_file: Path
    usage_file: Path
    statistics_file: Path
    statistics_prefix: str
    """What begins the names of those statistics that include the cgroup's descendants."""


class Limit(NamedTuple):
    """A limit on memory, and the bytes that are still free under it."""

    size: int
    free: int


class Pages(NamedTuple):
    """A process's bytes, without and with its share of the pages that other processes also use.

    With 100 MB of its own and 900 MB shared among three processes, ``private`` is 100 MB and ``proportional`` 400 MB.
    """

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
            # The high-water mark of the resident size on Linux, or the peak of ``private`` on Windows.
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
            # Windows has `private`. Linux's `shared` is the pages of files and of shared memory, not those of a fork.
            return Allocated(getattr(info, "private", info.rss - getattr(info, "shared", 0)), info.vms)
    return None


def pages_of(pid: int) -> Pages | None:
    """Return what a live process holds. This takes 10 ms for each GiB, so the training thread must not call it."""
    linux = _numbers_in(PROC / f"{pid}/smaps_rollup")
    if "Pss" in linux:
        # "Pss" is the proportional resident size. As in `held`, pages of files come off and swapped pages are added.
        proportional = linux["Pss"] - linux.get("Pss_File", 0) + linux["SwapPss"]
        return Pages(linux["Private_Dirty"], proportional)
    if not psutil.LINUX:
        with ignoring_errors(psutil.Error, OSError):  # macOS refuses this for any other process
            private = psutil.Process(pid).memory_full_info().uss
            return Pages(private, private)  # these systems do not tell the share of shared pages
    return None


def limits(sizes: Status) -> list[Limit]:
    """Return the limits of the machine, of the process's cgroup and its ancestors, and of ``ulimit``."""
    with ignoring_errors(psutil.Error, OSError):
        machine = psutil.virtual_memory()
        return [Limit(machine.total, machine.available), *_cgroup_limits(machine.total), *_process_limits(sizes)]
    return []


def _process_limits(sizes: Status) -> Iterator[Limit]:
    """Yield the limits of ``ulimit -v`` and ``ulimit -d``, where they are set."""
    if sys.platform == "linux" and psutil.LINUX:  # other systems do not enforce them
        process = psutil.Process()
        for resource, used in ((psutil.RLIMIT_AS, sizes.address_space), (psutil.RLIMIT_DATA, sizes.data_segment)):
            size, _ = process.rlimit(resource)
            if size != psutil.RLIM_INFINITY:
                yield Limit(size, size - used)


def _cgroup_limits(machine_bytes: int) -> Iterator[Limit]:
    """Yield the limit of each cgroup that allows less than the machine has.

    A cgroup's usage includes its cached files, which the kernel drops when it needs room. So with a limit of 16 GB and
    a usage of 15 GB, of which 10 GB are cached files, 11 GB are free.
    """
    for cgroup in _cgroups():
        # Without a limit, the text is "max" in version 2 and a huge number in version 1. Without the file it is empty.
        size = _read(cgroup.limit_file).strip()
        if size.isdigit() and int(size) < machine_bytes:
            statistics = _numbers_in(cgroup.statistics_file, unit=1)
            prefix = cgroup.statistics_prefix
            cached_files = statistics.get(f"{prefix}active_file", 0) + statistics.get(f"{prefix}inactive_file", 0)
            usage = int(_read(cgroup.usage_file) or 0)
            yield Limit(int(size), int(size) - usage + cached_files)


def _cgroups() -> Iterator[_Cgroup]:
    """Yield this process's cgroup and all its ancestors, whose limits apply too. Some of the files may not exist.

    A line of /proc/self/cgroup is "0::/jobs/17" in version 2 of cgroups, and "4:memory:/jobs/17" in version 1.
    Both give /jobs/17, /jobs and the root. In a container the root may be the only one of these that exists, since a
    container mounts its own cgroup as the root.
    """
    for line in _read(PROC / "self/cgroup").decode(errors="surrogateescape").splitlines():
        _, controllers, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for path in (own, *own.parents):
            if not controllers:  # version 2
                folder = CGROUP / path
                yield _Cgroup(folder / "memory.max", folder / "memory.current", folder / "memory.stat", "")
            elif "memory" in controllers.split(","):  # version 1
                folder = CGROUP / "memory" / path
                yield _Cgroup(
                    folder / "memory.limit_in_bytes", folder / "memory.usage_in_bytes", folder / "memory.stat", "total_"
                )


def _numbers_in(path: Path, unit: int = 1024) -> dict[str, int]:
    """Return the bytes by name from lines such as "VmSwap: 12 kB". ``unit`` is the bytes in the file's unit."""
    return {name.decode(): int(number) * unit for name, number in _NAMED_NUMBER.findall(_read(path))}


def _read(path: Path) -> bytes:
    """Return a file's content, or nothing where the system has no such file."""
    with ignoring_errors(OSError), path.open("rb", buffering=0) as file:
        return file.read()
    return b""
