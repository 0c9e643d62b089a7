import subprocess
import sys
from pathlib import Path

import pytest
import torch

TOY = str(Path(__file__).parents[2] / ".venv/build/tests/libplait_toy_library.so")


def test_a_device_a_library_and_a_network_pass_together(run_plait):
    status, out, errors = run_plait("conform", "--device=host", f"--library={TOY}", "--net=udp")
    assert status == 0, errors
    assert "Device host:0" in out and out.endswith("All checks passed.\n")
    assert "; toy 3;" in out and "; toy 2, plait 1;" in out and "udp on 1" in out
    assert out.count("passed: all_to_allv") == 2


def test_a_wrong_library_fails(run_plait):
    status, _, errors = run_plait("conform", f"--library={TOY}", TOY="max for min")
    assert status == 1 and "all_reduce(67 x int8, min)" in errors


@pytest.mark.parametrize("option", ["--device", "--library", "--net"])
def test_a_missing_plugin_is_named_once(run_plait, option):
    status, _, errors = run_plait("conform", option, "./missing.so")
    assert status == 2 and errors.count("Cannot load ./missing.so") == 1


def test_bench_counts_what_it_stages(run_plait):
    status, out, errors = run_plait("bench", "--device=host", "--min-size=1K", "--max-size=1K")
    assert status == 0 and "Wrong elements: 0" in out, errors
    assert "Staged through the host on rank 0: " in out


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["plait", "nccl"])
def test_a_real_gpu_passes(library, monkeypatch):
    monkeypatch.setenv("CUDA_MODULE_LOADING", "EAGER")  # Otherwise no stream is held.
    if library == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank.")
    device, library = ("hip", library.replace("n", "r")) if torch.version.hip else ("cuda", library)
    command = [sys.executable, "-m", "plait", "conform", "--device", device, "--library", library]
    out = subprocess.check_output([*command, "--nproc", "2"], text=True, timeout=300)
    assert "94 of 94 reductions" in out and "Rank 0 staged 0 bytes" in out
    assert "several holds" in out and "mapped memory" in out
