"""Says when a process began, and names it so that a reader of a run's files can tell whether it still runs."""

import os
import socket
import time
from pathlib import Path

import psutil

from lightning_steptime.base.guard import ignoring_errors

_TICKS_A_SECOND = 100  # Linux's unit for a process's start, which is the unit in the record
_START_TOLERANCE_TICKS = 200  # psutil gives the boot time in whole seconds
_STARTUP_SECONDS: dict[int, float] = {}  # by pid, since a fork inherits it


def startup_seconds(run_started: float) -> float | None:
    """Return the seconds from the start of this process to that of its first run. The argument is a Unix time."""
    if os.getpid() not in _STARTUP_SECONDS:
        with ignoring_errors(psutil.Error, OSError):
            began = psutil.Process().create_time()
            if psutil.LINUX:  # psutil counts from a boot time in whole seconds, so add the missing fraction
                exact_boot_time = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
                began += exact_boot_time - psutil.boot_time()
            _STARTUP_SECONDS[os.getpid()] = round(max(0.0, run_started - began), 2)
    return _STARTUP_SECONDS.get(os.getpid())


def name_process(pid: int) -> str | None:
    """Return "machine pid start" for a live process. The start tells it from a later one with the same number."""
    with ignoring_errors(psutil.Error, OSError):
        return f"{_machine()} {pid} {_start_of(psutil.Process(pid))}"
    return None


def is_alive(name: str) -> bool | None:
    """Tell whether the process that ``name_process`` named is running, or return None if that cannot be seen here."""
    machine, pid, start = name.split()
    with ignoring_errors(psutil.Error, OSError):
        if machine != _machine():
            return None
        if not psutil.pid_exists(int(pid)):
            return False
        process = psutil.Process(int(pid))  # it raises for a process that is hidden from this user
        is_the_same = abs(_start_of(process) - int(start)) <= _START_TOLERANCE_TICKS
        return is_the_same and process.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    return None


def _start_of(process: psutil.Process) -> int:
    """Return the ticks from the boot to the process's start. Unlike a date, they ignore a change of the clock."""
    return round((process.create_time() - psutil.boot_time()) * _TICKS_A_SECOND)


def _machine() -> str:
    """Return a name for the scope in which a pid is valid: on Linux, one boot and one pid namespace."""
    if not psutil.LINUX:
        return socket.gethostname().replace(" ", "_")
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    namespace = os.stat("/proc/self/ns/pid").st_ino
    return f"{boot}/{namespace}"
