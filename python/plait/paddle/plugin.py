"""Finds the user's Paddle, and builds the plugin against its headers."""

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from plait import _built
from plait.caches import cache_folder
from plait.errors import PlaitError, UsageError

# The plugin relies on this release's private symbols and on the layout of its objects.
_RELEASE = "3.3.1"
_INSTALL = f"pip install paddlepaddle=={_RELEASE}"
_FIND = "import importlib.util as u; s = u.find_spec('paddle'); print(s and s.origin or '')"
_PATIENCE_SECONDS = 600
_PACKAGE = Path(_built.__file__).parent


@dataclass(frozen=True)
class Paddle:
    folder: Path
    version: str


def find_paddle(python: str) -> Paddle:
    """Does not import it, which takes seconds."""
    try:
        origin = _run([python, "-c", _FIND]).stdout.strip()
    except OSError as error:
        raise UsageError(
            f"[paddle] Cannot run {python}: {error.strerror}. Give --python the interpreter of "
            "Paddle's environment."
        ) from None
    notes = Path(origin).parent / "version" / "__init__.py"
    if not origin or not notes.is_file():
        raise UsageError(
            f"[paddle] {python} has no Paddle. Run {_INSTALL} there, or give `plait paddle` the "
            "--python that has it."
        )
    facts = dict(re.findall(r"^(\w+) *= *'(.*)'$", notes.read_text(), re.MULTILINE))
    version = facts.get("full_version", "of no known version")
    if version != _RELEASE:
        raise UsageError(
            f"[paddle] {python} has Paddle {version}, but the plugin knows only {_RELEASE}. "
            f"Run {_INSTALL} there."
        )
    if any(facts.get(f"{kind}_version", "False") != "False" for kind in ("cuda", "hip", "xpu_xre")):
        raise UsageError(
            f"[paddle] {python} has a Paddle for accelerators, but the plugin is for the CPU "
            "build. Run a CUDA build under `plait nccl`."
        )
    return Paddle(Path(origin).parent, version)


def find_compiler() -> list[str]:
    words = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(words[0]) is None:
        raise UsageError(
            f"[paddle] The plugin is built for your Paddle, but there is no compiler {words[0]}. "
            "Install g++ 12 or newer, or name one in CXX."
        )
    return words


def plugin_folder(paddle: Paddle) -> Path:
    """What CUSTOM_DEVICE_ROOT names. Each pair of installations has its own, built on first use."""
    sources = _PACKAGE / "plait-paddle"
    libraries = [
        _PACKAGE / "libplait_comm.so.1",
        *(paddle.folder / "libs" / name for name in ("libcommon.so", "libphi_core.so")),
        paddle.folder / "base" / "libpaddle.so",
    ]
    digest = hashlib.sha256(repr([paddle.version, libraries]).encode())
    for file in [Path(__file__), *sorted(sources.rglob("*.*"))]:
        digest.update(file.read_bytes())
    folder = cache_folder() / "paddle" / digest.hexdigest()[:16]
    plugin = folder / "libplait_paddle.so"
    if plugin.exists():
        return folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Its holder's compiler has a deadline.
            if not plugin.exists():
                _build(paddle, sources, libraries, folder / "draft").replace(plugin)
    except OSError as error:
        raise UsageError(
            f"[paddle] Cannot keep the plugin in {folder}: {error.strerror}. Set XDG_CACHE_HOME "
            "to a folder that you can write."
        ) from None
    return folder


def _build(paddle: Paddle, sources: Path, libraries: list[Path], target: Path) -> Path:
    compiler = find_compiler()
    print(f"[paddle] Building the plugin for Paddle {paddle.version}, once.", file=sys.stderr)
    headers = paddle.folder / "include"
    # Unoptimised, it builds in half the time, and all it does is pass calls on.
    flags: list[str | Path] = ["-std=c++20", "-shared", "-fPIC", "-DPADDLE_WITH_CUSTOM_DEVICE"]
    flags += ["-o", target, "-isystem", headers, "-isystem", headers / "third_party"]
    flags += ["-I", sources, "-I", _PACKAGE / "include", "-Xlinker", f"-rpath={_PACKAGE}"]
    # Paddle's C++ API ends the name of each operator that works in place with an underscore.
    api = headers / "paddle" / "phi" / "api" / "include" / "api.h"
    in_place = re.findall(r"^PADDLE_API .*? (\w+)_\(", api.read_text(), re.MULTILINE)
    flags += [f'-DPLAIT_IN_PLACE_OPERATORS="{" ".join(in_place)}"']
    whole = "".join(f'#include "{file.name}"\n' for file in sorted(sources.glob("*.cpp")))
    result = _run([*compiler, *flags, "-x", "c++", "-", "-x", "none", *libraries], whole)
    if result.returncode:
        raise PlaitError(
            f"[paddle] {compiler[0]} could not build the plugin for Paddle {paddle.version}. It "
            f"takes g++ 12 or newer; name one in CXX.\n{result.stderr[:2000].strip()}"
        )
    return target


def _run(command: list[str | Path], text: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, input=text, capture_output=True, errors="replace", timeout=_PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise PlaitError(f"[paddle] {command[0]} took over {_PATIENCE_SECONDS} s.") from None
