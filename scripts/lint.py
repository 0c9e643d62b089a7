"""Runs clang-tidy on everything that a build folder compiled: `lint.py BUILD`.

Parsing headers dominates, so files are checked in the build's unity batches, and those of a test
program or of a target that uses torch as a single one. What passed is checked again only when
something that it reads has changed.
"""

import hashlib
import json
import os
import re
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
FUZZ_ENTRY = "LLVMFuzzerTestOneInput"  # Several folders define one.

Entry = dict[str, str]  # Of compile_commands.json.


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


def verdict_of(entry: Entry) -> Path:
    """What exists if it passed. System headers are left out; torch's version is among the flags."""
    compiler, *words = shlex.split(entry["command"])
    flags = parsing_flags(words)
    rule = output_of(compiler, *flags, "-MM", entry["file"]).replace("\\\n", " ")
    digest = hashlib.sha256(repr([output_of(TIDY, "--version"), flags]).encode())
    for path in [str(CONFIG), __file__, *shlex.split(rule)[1:]]:
        digest.update(Path(path).read_bytes())
    return PASSED / digest.hexdigest()


def complaints_about(entry: Entry) -> str | None:
    flags = parsing_flags(shlex.split(entry["command"])[1:])
    command = [TIDY, "--quiet", f"--config-file={CONFIG}", entry["file"], "--", *flags]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return result.stdout if result.returncode else None


def check(entry: Entry) -> bool:
    words = shlex.split(entry["command"])
    if any(word.endswith("/paddle/include") and not os.path.isdir(word) for word in words):
        print("skipped the Paddle plugin: Paddle is not installed", flush=True)
        return True
    if (verdict := verdict_of(entry)).exists():
        return True
    name = os.path.relpath(entry["file"], ROOT)
    if (complaints := complaints_about(entry)) is not None:
        print(f"{complaints}failed {name}", flush=True)
        return False
    print(f"passed {name}", flush=True)
    verdict.touch()
    return True


def joined(batches: list[Entry]) -> Entry:
    whole = PASSED / f"{Path(batches[0]['file']).parents[1].stem}.cxx"
    with whole.open("w") as text:
        for number, batch in enumerate(batches):
            text.write(f"#undef {FUZZ_ENTRY}\n#define {FUZZ_ENTRY} fuzz_{number}\n")
            text.write(Path(batch["file"]).read_text())
    return batches[0] | {"file": str(whole)}


def is_named_in(complaints: str, batch: Entry) -> bool:
    sources = re.findall(r'#include "(.*)"', Path(batch["file"]).read_text())
    return any(source in complaints for source in sources)


def check_target(batches: list[Entry]) -> bool:
    """Two folders of tests may share a name, so those at fault get a check apart."""
    if len(batches) == 1:
        return check(batches[0])
    if USES_TORCH in batches[0]["command"]:
        return check(joined(batches))
    due = {verdict: each for each in batches if not (verdict := verdict_of(each)).exists()}
    apart = []
    while len(due) > 1:
        whole = joined([*due.values()])
        name = os.path.relpath(whole["file"], ROOT)
        if (complaints := complaints_about(whole)) is None:
            print(f"passed {name}", flush=True)
            while due:
                due.popitem()[0].touch()
        else:
            errors = [line for line in complaints.splitlines() if " error: " in line]
            print(f"Dividing {name}, which takes longer:", *errors[:5], sep="\n  ", flush=True)
            named = [verdict for verdict, each in due.items() if is_named_in(complaints, each)]
            apart += [due.pop(verdict) for verdict in named or [*due]]
    return all([*map(check, [*apart, *due.values()])])


def by_target(entries: list[Entry]) -> list[list[Entry]]:
    """The slowest come first. The batches of the library without torch stay apart: with all of it
    in view, bugprone-exception-escape follows its calls for minutes."""
    targets: dict[object, list[Entry]] = defaultdict(list)
    for number, entry in enumerate(entries):
        folder = Path(entry["file"]).parent
        joins = USES_TORCH in entry["command"] or folder.parent.stem.endswith("_tests")
        targets[folder if folder.name == "Unity" and joins else number].append(entry)
    return sorted(targets.values(), key=lambda x: (USES_TORCH not in x[0]["command"], -len(x)))


def main(build: Path) -> int:
    entries = [
        entry
        for entry in json.loads((build / "compile_commands.json").read_text())
        if entry["file"].endswith((".c", ".cpp", ".cxx"))
        and "cmake_pch" not in Path(entry["file"]).name
    ]
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        verdicts = list(pool.map(check_target, by_target(entries)))
    print(f"clang-tidy: {sum(verdicts)} of {len(verdicts)} files and batches pass")
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
