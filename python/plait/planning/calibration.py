"""This machine as the planner sees it: measured once, and then read from the cache."""

import hashlib
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import plait
from plait._native import core
from plait.caches import cache_folder
from plait.errors import PlaitError, UsageError
from plait.host import kind_of_processor, usable_cores, usable_memory
from plait.launch import LAUNCHERS

# Rises when the planner's formulas or the measurements change.
_REVISION = 1
_SECONDS_OF_ROUNDS, _MOST_SECONDS = 28, 300
# Enough to feel how the cores compete for memory.
_MOST_RANKS = 4
_OF_OUTER_JOBS = (*(name for names in LAUNCHERS for name in names), "PLAIT_CLUSTERS")


def is_measured(ranks: int, precision: Any, device: str = "cpu") -> bool:
    return _cached(_file_for(*_setting(ranks, precision, device)), precision) is not None


def this_machine(ranks: int, precision: Any, device: str = "cpu") -> Any:
    """As each of `ranks` ranks on this host would have it. CPU ranks share the memory."""
    setting = _setting(ranks, precision, device)
    file = _file_for(*setting)
    if (found := _cached(file, precision)) is None:
        text = _measure(*setting)
        found = core.planner.Device.parse(text, _native(precision), "the calibration")
        with suppress(OSError):  # It is measured again next time.
            file.parent.mkdir(parents=True, exist_ok=True)
            draft = file.with_suffix(f".{os.getpid()}")
            draft.write_text(text)
            draft.replace(file)
    if device == "cpu":
        found = found.shared_by(max(1, ranks * setting[1] / usable_cores()))
        found.memory_bytes = usable_memory() / ranks
    found.per_host = ranks
    return found


def _native(precision: Any) -> Any:
    return getattr(core.planner.Precision, getattr(precision, "name", precision))


def _setting(ranks: int, precision: Any, device: str) -> tuple[int, int, str, str]:
    """The ranks that measure, and the threads, precision and device of each."""
    cores, given = usable_cores(), os.environ.get("OMP_NUM_THREADS", "")
    threads = min(cores, int(given)) if given.isdecimal() and int(given) else max(1, cores // ranks)
    room = cores // threads if device == "cpu" else torch.cuda.device_count()
    return max(1, min(ranks, room, _MOST_RANKS)), threads, _native(precision).name, device


def _file_for(ranks: int, threads: int, precision: str, device: str) -> Path:
    gpu = torch.cuda.get_device_name(0) if device == "cuda" else ""
    build = _REVISION, plait.__version__, torch.__version__, core.instruction_set()
    key = repr((kind_of_processor(), usable_cores(), gpu, *build)).encode()
    name = f"{device}-{precision}-{ranks}x{threads}-{hashlib.sha256(key).hexdigest()[:12]}.json"
    return cache_folder() / "calibration" / name


def _cached(file: Path, precision: Any) -> Any:
    try:
        return core.planner.Device.parse(file.read_text(), _native(precision), file.name)
    except (OSError, UnicodeError, UsageError):
        return None


def _measure(ranks: int, threads: int, precision: str, device: str) -> str:
    """In a new process, which can fork its ranks whatever this one has done."""
    arguments = ranks, _SECONDS_OF_ROUNDS, precision, device
    command = [sys.executable, "-P", "-m", "plait.planning.measuring", *map(str, arguments)]
    settings = {key: value for key, value in os.environ.items() if key not in _OF_OUTER_JOBS}
    remedy = "Give `plait plan` a --hardware file"
    try:
        done = subprocess.run(
            command,
            env=settings | {"OMP_NUM_THREADS": str(threads)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_MOST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise PlaitError(
            f"[plan] measuring this machine took over {_MOST_SECONDS} s. {remedy}."
        ) from None
    if done.returncode != 0:
        cause = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
        raise PlaitError(f"[plan] measuring this machine failed: {cause.rstrip('.')}. {remedy}.")
    return done.stdout[done.stdout.index('{\n  "version"') :]
