import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from plait._native import core

TABLE = Path(__file__).parents[1] / "fixtures" / "tuning_v1.json"


def test_a_healthy_installation(run_plait):
    status, report, errors = run_plait("doctor", PLAIT_TUNING=str(TABLE))
    assert (status, errors) == (0, ""), report
    for line in [
        rf"kernels use +{core.instruction_set()}",
        r"memory +[\d.]+ .iB installed",
        r"shared memory +works",
        r"shared buffers +works",
        r"TCP on loopback +works",
        r"lo +127.0.0.1/8",
        r"Topology *\n +(host +.*, as hwloc finds it|unknown +.*Install hwloc)",
        r"device adaptors +host \(\d+\)",
        r"Compiler *\n +MLIR +(loads|Cannot load)",
        r"drop-in NCCL +/",
        r"plait +registered",
        r"tuned for +four ranks on one host \(choices: 3\)",
        rf"PLAIT_TUNING +{re.escape(str(TABLE))}",
        r"CUDA kernels +" + ("built in" if core.has_cuda_kernels() else "not built.*nvcc"),
        r"Problems found: none",
    ]:
        assert re.search(line, report), report


def test_each_problem_is_named_and_hides_nothing_else(run_plait, tmp_path):
    (tmp_path / "t.json").write_text('{"version": 99}')
    settings = dict(PLAIT_TUNING="t.json", PLAIT_NET="pigeon", PLAIT_INTERFACE="absent0")
    status, report, _ = run_plait("doctor", PLAIT_TOPOLOGY="t.json", **settings)
    assert status == 1 and "Problems found: 4" in report and report.count("works:") == 3
    for words in [
        "t.json has version 99",
        "t.json has 99 at version",
        "PLAIT_NET=pigeon is not",
        "PLAIT_INTERFACE=absent0 is",
    ]:
        assert re.search(f"PROBLEM.*{words}", report), report


def test_a_file_takes_the_place_of_hwloc(run_plait, tmp_path):
    host = {"name": "*", "numa": [{"node": 7, "cores": "0-3"}], "nics": [{"rdma": "mlx5_9"}]}
    (tmp_path / "hosts.json").write_text(json.dumps({"version": 1, "hosts": [host]}))
    status, report, _ = run_plait("doctor", PLAIT_TOPOLOGY="hosts.json")
    assert status == 0, report
    for line in [r'as "\*" in hosts.json', r"NUMA node 7 +cores 0-3", r"mlx5_9 +NIC, RDMA"]:
        assert re.search(line, report), report


@pytest.mark.parametrize("broken", ["core", "torch"])
def test_it_works_without_the_native_module(tmp_path, broken):
    if broken == "torch":
        (tmp_path / "torch-2.99.0.dist-info").mkdir()
        (tmp_path / "torch-2.99.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.99.0\n")
        (tmp_path / "torch.py").write_text("raise OSError('libtorch.so is damaged')")
    script = "import sys; sys.modules['plait._C'] = None; from plait.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "doctor"],
        env=os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "1000"},
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert (done.returncode, done.stderr) == (1, "")
    assert re.search(r"native module +PROBLEM: cannot be imported: .*`make setup`", done.stdout)
    assert "not checked" in done.stdout and "usable of" in done.stdout


def test_the_printed_topology_reads_back(run_plait, tmp_path):
    status, text, errors = run_plait("doctor", "--topology")
    assert status == 0 and json.loads(text)["version"] == 1, errors
    (path := tmp_path / "hosts.json").write_text(text)
    status, report, _ = run_plait("doctor", PLAIT_TOPOLOGY=str(path))
    assert status == 0 and "as hwloc finds it" not in report
