"""Runs clang-tidy on everything that a build folder compiled: `lint.py BUILD`.

Parsing headers dominates, so files are checked in the build's unity batches, and those of a target
that uses torch as a single one. What passed is checked again only when something that it reads has
changed.
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONFIG = ROOT / ".clang-tidy"
PASSED = ROOT / "build" / "lint"
TIDY = str(Path(sys.executable).with_name("clang-tidy"))
USES_TORCH = "-DPLAIT_TORCH_VERSION"


def parsing_flags(words: list[str]) -> list[str]:
    """Keeps the flags that affect parsing. clang can use neither g++'s PCH nor its omp.h."""
    flags = []
    rest = iter(words)
    for word in rest:
        if word == "-isystem":
            flags += [word, next(rest)]
        elif word.startswith(("-mno-avx256-split", "-mstringop")):
            continue  # A tuning flag that clang rejects.
        elif word.startswith(("-D", "-U", "-I", "-std=", "-m")):
            flags.append(word)
    return flags


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def fingerprint(compiler: str, flags: list[str], source: str) -> str:
    """System headers are left out; torch's version is among the flags."""
    rule = output_of(compiler, *flags, "-MM", source).replace("\\\n", " ")
    digest = hashlib.sha256(repr([output_of(TIDY, "--version"), flags]).encode())
    for path in [str(CONFIG), __file__, *shlex.split(rule)[1:]]:
        digest.update(Path(path).read_bytes())
    return digest.hexdigest()


def check(entry: dict[str, str]) -> bool:
    compiler, *words = shlex.split(entry["command"])
    flags = parsing_flags(words)
    verdict = PASSED / fingerprint(compiler, flags, entry["file"])
    if verdict.exists():
        return True
    command = [TIDY, "--quiet", f"--config-file={CONFIG}", entry["file"], "--", *flags]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    name = os.path.relpath(entry["file"], ROOT)
    if result.returncode:
        print(f"{result.stdout}failed {name}", flush=True)
        return False
    print(f"passed {name}", flush=True)
    verdict.touch()
    return True


def with_torch_batches_joined(entries: list[dict[str, str]]) -> list[dict[str, str]]:
    """The slowest come first."""
    batches, others = defaultdict(list), []
    for entry in entries:
        folder = Path(entry["file"]).parent
        if folder.name == "Unity" and USES_TORCH in entry["command"]:
            batches[folder.parent.stem].append(entry)
        else:
            others.append(entry)
    joined = []
    for target, parts in batches.items():
        whole = PASSED / f"{target}.cxx"
        whole.write_text("".join(Path(part["file"]).read_text() for part in parts))
        joined.append(parts[0] | {"file": str(whole)})
    return joined + sorted(others, key=lambda entry: USES_TORCH not in entry["command"])


def main(build: Path) -> int:
    entries = [
        entry
        for entry in json.loads((build / "compile_commands.json").read_text())
        if entry["file"].endswith((".c", ".cpp", ".cxx"))
        and "cmake_pch" not in Path(entry["file"]).name
    ]
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        verdicts = list(pool.map(check, with_torch_batches_joined(entries)))
    print(f"clang-tidy: {sum(verdicts)} of {len(verdicts)} files and batches pass")
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
