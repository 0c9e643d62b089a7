import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def mpi(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module("collectives_mpi")


def test_every_target_gets_a_figure(mpi):
    if not mpi.find_mpirun("mpirun"):
        pytest.skip("needs Open MPI")
    options = ["--sizes=40K,64K", "--rounds=1", "--settings=ob1", "--in-place"]
    command = [sys.executable, BENCHMARKS / "collectives.py", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    figures = re.findall(r" ([\d.]+)(?:x| ms) +(?:met|MISSED)", done.stdout)
    assert len(figures) == 17, done.stdout


def test_mpi_counts_at_its_best_beside_the_plait_of_that_run(mpi):
    first = {8: mpi.Timing(1, 5, "first"), 16: mpi.Timing(3, 6, "first")}
    second = {8: mpi.Timing(2, 4, "second"), 16: mpi.Timing(1, 7, "second")}
    best = mpi.keep_best([{"row": first}, {}, {"row": second}])
    assert best == {"row": {8: second[8], 16: first[16]}}
