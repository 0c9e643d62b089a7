"""What this host offers, within its container's limits. Importing it needs no torch."""

import os
import platform
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # A container's share of the time; "max" if unlimited.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    return cores


def usable_memory() -> int:
    from plait._native import core

    installed = core.physical_host_memory()
    return min(installed, container_memory() or installed)


def container_memory() -> int | None:
    with suppress(OSError, ValueError):  # "max" if unlimited.
        return int(Path("/sys/fs/cgroup/memory.max").read_text())
    return None


def kind_of_processor() -> str:
    """To tell kinds apart, not to be shown."""
    keys = "model", "cpu family", "CPU part"
    return platform.machine() + "".join(x for x in _lines_of("/proc/cpuinfo") if x.startswith(keys))


def fact_in(file: str, name: str) -> str | None:
    """Of /proc/meminfo or /proc/cpuinfo."""
    pairs = (line.partition(":") for line in _lines_of(file))
    return next((fact.strip() for key, _, fact in pairs if key.strip() == name), None)


def _lines_of(file: str) -> list[str]:
    """Up to the first empty one, which ends the first processor."""
    with suppress(OSError):
        return Path(file).read_text().partition("\n\n")[0].splitlines()
    return []
