"""From what the user names, or this machine has, to the planner's devices."""

import os
import re
import sys
from pathlib import Path
from typing import Any

import torch

from plait._native import core
from plait.errors import UsageError
from plait.planning import calibration
from plait.recipe.syntax import shown
from plait.text_files import read_text

# Devices, each with its count, in the order of the ranks.
Parts = list[tuple[Any, int]]

_MACHINES = Path(__file__).with_name("machines")
_MOST_CHARACTERS = 100_000


def named_parts(text: str, devices: int, precision: str) -> Parts:
    """From a name, a file, or several of them with counts, as in a100:8,h100:8."""
    if os.path.exists(text) or not re.search(r"[:,]", text):
        return [(_named(text, precision), devices)]
    parts = []
    for part in text.split(","):
        if not (found := re.fullmatch(r"\s*(.+?)\s*:\s*0*([1-9][0-9]{0,8})\s*", part)):
            raise UsageError(
                f"[plan] --hardware has {shown(part)}, which is not NAME:COUNT. Write a mixed "
                "cluster like a100:8,h100:8."
            )
        parts.append((_named(found[1], precision), int(found[2])))
    if (total := sum(count for _, count in parts)) != devices:
        counts = " + ".join(str(count) for _, count in parts) + f" = {total}" * (len(parts) > 1)
        raise UsageError(
            f"[plan] --hardware {shown(text)} has {counts} devices, but --devices is {devices}. "
            f"Pass --devices {total}, or change a count."
        )
    return parts


def model_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def shipped_as(name: str, precision: str) -> Any:
    """The device whose file is named by words of a `name` like NVIDIA A100-SXM4-80GB, or None."""
    words = set(_words(name))
    files = [file for file in _shipped() if words.issuperset(_words(file.stem))]
    return _read(max(files, key=lambda file: len(file.stem)), precision) if files else None


def local_device(device: torch.device, ranks: int, precision: str) -> Any:
    """Of this host, with so many `ranks` on it."""
    if not (found := shipped_as(model_name(device), precision)):
        if not calibration.is_measured(ranks, precision, device.type):
            print(
                "Measuring this machine once, which takes under a minute.",
                file=sys.stderr,
                flush=True,
            )
        return calibration.this_machine(ranks, precision, device.type)
    found.per_host = ranks
    found.memory_bytes = torch.cuda.get_device_properties(device).total_memory
    return found


def _named(name: str, precision: str) -> Any:
    for file in _shipped():
        if "".join(_words(file.stem)) == "".join(_words(name)) and os.sep not in name:
            return _read(file, precision)
    if os.path.exists(path := os.path.expanduser(name)) or os.sep in name or "." in name:
        return _read(Path(path), precision)
    raise UsageError(
        f"[plan] --hardware {shown(name)} is not known. Choose from "
        f"{', '.join(file.stem for file in _shipped())}, name a JSON file, or leave it out to "
        "plan for this machine."
    )


def _shipped() -> list[Path]:
    return sorted(_MACHINES.glob("*.json"))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _read(path: Path, precision: str) -> Any:
    text = read_text(path, "hardware", _MOST_CHARACTERS)
    json, source = (each.encode(errors="replace") for each in (text, str(path)))
    return core.planner.Device.parse(json, getattr(core.planner.Precision, precision), source)
