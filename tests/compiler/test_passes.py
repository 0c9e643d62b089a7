"""Runs the `// RUN:` lines of passes/*.mlir."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from plait._native import core

FILES = sorted(Path(__file__).with_name("passes").glob("*.mlir"))
ROOTS = [os.environ.get("MLIR_ROOT"), "/usr/lib/llvm-22", os.environ.get("CONDA_PREFIX")]
PLACES = [f"{root}/{folder}" for root in ROOTS if root for folder in ("bin", "libexec/llvm")]
PATH = os.pathsep.join([os.environ["PATH"], str(Path(core.__file__).parent), *PLACES])


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_pass(file):
    if not shutil.which("FileCheck", path=PATH):
        pytest.skip("needs FileCheck")
    script = "".join(
        line.removeprefix("// RUN:").replace("%s", file.name) + "\n"
        for line in file.read_text().splitlines()
        if line.startswith("// RUN:")
    )
    assert "FileCheck" in script
    result = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        cwd=file.parent,
        env=os.environ | {"PATH": PATH},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 0, result.stderr
