"""The drop-in libnccl.so.2, under a C program that was compiled against NVIDIA's headers."""

import ctypes.util
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from plait import nccl

BUILD = Path(__file__).parents[3] / ".venv/build"
HEADERS = BUILD.parent / "nvidia/nccl/include"
REAL = BUILD / "stand-ins/nccl/libnccl.so.2"
COMMAND = [sys.executable, "-m", "plait", "nccl"]
SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "GPU_RUNTIME": str(BUILD / "stand-ins/cuda/libcudart.so"),
    "REAL_NCCL": str(REAL),
    "PLAIT_INTERFACE": "lo",
    "PLAIT_NCCL_TIMEOUT": "30",
}
OWN = {"PLAIT_LIBRARY": "plait"}


def run(*command, **settings):
    return subprocess.run(
        command, env=settings or None, capture_output=True, text=True, timeout=90, check=False
    )


def play(scenario, ranks, **settings):
    return run(BUILD / "nccl_program", scenario, ranks, **nccl.environment() | SETTINGS | settings)


def expect_right(scenario, ranks, **settings):
    done = play(scenario, ranks, **settings)
    assert done.stdout.endswith(f"{len(ranks)} ranks are right\n"), done.stderr
    return done


def gpus_that_joined_the_real_nccl(done):
    return sorted(map(int, re.findall(r"^join (\d)", done.stdout, re.MULTILINE)))


def test_every_function_of_the_headers_is_exported():
    def declared(header, start):
        text = re.sub(r"/\*.*?\*/|//[^\n]*", "", (HEADERS / header).read_text(), flags=re.DOTALL)
        return set(re.findall(rf"^\s*{start}[\w *]+?\b(p?nccl\w+)\s*\(", text, re.MULTILINE))

    host = declared("nccl.h", "")
    device = declared("nccl_device/host.h", "NCCL_EXTERN_C")
    assert {"ncclBcast", "pncclParamDumpAll", "ncclGetErrorString"} <= host and len(host) >= 140
    assert {"ncclDevCommCreate", "ncclTeamRail"} <= device and len(device) >= 24
    library = ctypes.CDLL(nccl.drop_in())
    assert [name for name in sorted(host | device) if not hasattr(library, name)] == []


@pytest.mark.parametrize(
    "ranks, settings",
    [
        ("h", {}),
        ("hhh", {}),
        ("hhhhh", {"PLAIT_CLUSTERS": "0,1,0,1,1", "PLAIT_NET": "tcp"}),
        ("gpgh", OWN),
    ],
)
def test_every_collective(ranks, settings):
    assert gpus_that_joined_the_real_nccl(expect_right("collectives", ranks, **settings)) == []


@pytest.mark.parametrize("ranks, gpus", [("gp", [1, 2]), ("ghgh", [1, 3])])
def test_gpus_use_the_real_nccl_that_the_rpath_leads_to(ranks, gpus):
    done = expect_right("collectives", ranks)
    assert gpus_that_joined_the_real_nccl(done) == gpus
    assert done.stderr == ""


def test_a_sub_group_from_a_new_id_keeps_its_ranks_clusters():
    done = expect_right("part_of_a_job", "ggg", WORLD_SIZE="4", PLAIT_CLUSTERS="0,0,1,1")
    assert gpus_that_joined_the_real_nccl(done) == [2, 3]


def test_the_real_nccl_makes_windows_behind_the_drop_in():
    journal = expect_right("one_sided", "gg").stdout
    assert sorted(re.findall(r"^register (\d)", journal, re.MULTILINE)) == ["1", "2"]


def test_the_real_nccl_may_be_named_but_the_drop_in_may_not(tmp_path):
    copy = shutil.copy(REAL, tmp_path / "libother.so")
    done = expect_right("reductions", "gg", PLAIT_LIBRARY_FILE=copy, REAL_NCCL=copy)
    assert gpus_that_joined_the_real_nccl(done) == [1, 2]
    done = play("reductions", "g", PLAIT_LIBRARY_FILE=nccl.drop_in())
    assert "is Plait's own drop-in. Set PLAIT_LIBRARY_FILE to the path of NVIDIA's" in done.stderr


@pytest.mark.skipif(ctypes.util.find_library("nccl") is not None, reason="the system has an NCCL")
def test_a_loaded_nccl_is_used_and_a_missing_one_is_told_of():
    script = """if True:
        import ctypes, sys
        real = [ctypes.CDLL(path) for path in sys.argv[1:]]
        print(ctypes.CDLL("libnccl.so.2").ncclCommInitAll((ctypes.c_void_p * 2)(), 2, None))
        for each in real:
            each.stand_in_journal.restype = ctypes.c_char_p
            print(each.stand_in_journal().decode())"""
    settings = nccl.environment() | SETTINGS | {"PLAIT_DEVICE_RUNTIME": SETTINGS["GPU_RUNTIME"]}
    done = run(sys.executable, "-c", script, REAL, **settings)
    assert (done.returncode, done.stderr, gpus_that_joined_the_real_nccl(done)) == (0, "", [0, 1])
    done = run(sys.executable, "-c", script, **settings)
    assert done.stdout == "0\n"
    assert done.stderr.startswith(
        "[nccl] Plait moves the data between GPUs itself. In the nccl adaptor: The only "
        "libnccl.so.2 in reach is Plait's own drop-in. Install NVIDIA's NCCL"
    )


@pytest.mark.parametrize(
    "scenario, ranks, settings",
    [
        ("reductions", "hgph", OWN),
        ("streams", "gg", OWN),
        ("one_sided", "hhh", {}),
        ("one_sided", "hgp", OWN | {"PLAIT_NET": "tcp"}),
        ("joining", "hgg", {}),
        ("one_thread", "h", {}),
        ("one_thread", "g", OWN),
        ("one_thread", "g", {}),
        ("regrouping", "ghgp", {}),
        ("death", "ghh", OWN),
        ("giving_up", "hh", {}),
        ("giving_up", "gh", OWN),
    ],
)
def test_scenario(scenario, ranks, settings):
    expect_right(scenario, ranks, **settings)


def test_refusals_give_a_code_and_a_reason_which_nccl_debug_prints():
    assert expect_right("refusals", "hh").stderr == ""
    printed = expect_right("refusals", "hh", NCCL_DEBUG="warn").stderr
    assert printed.count("[ncclSetEncryption] Plait does not encrypt.") == 2


@pytest.mark.parametrize(
    "name, value, words",
    [
        ("PLAIT_NCCL_TIMEOUT", "5m", "PLAIT_NCCL_TIMEOUT=5m is not a time. Give seconds"),
        ("NCCL_COMM_ID", "localhost:1", "Unset it, and hand one rank's id to the others."),
        ("PLAIT_DEVICE_RUNTIME", "/absent.so", "[ncclCommInitRank] Cannot load /absent.so"),
    ],
)
def test_wrong_settings(name, value, words):
    assert words in play("collectives", "h", **{name: value}).stderr


def test_the_command_wins_over_an_rpath():
    program = [BUILD / "nccl_program", "refusals", "hh"]
    assert "undefined symbol: nccl" in run(*program, **SETTINGS).stderr
    assert run(*COMMAND, "--", *program, **os.environ | SETTINGS).stdout == "2 ranks are right\n"


def test_the_command_serves_both_names_and_imports_no_torch():
    script = """if True:
        import ctypes
        for name in ("libnccl.so", "libnccl.so.2"):
            print(ctypes.c_int.in_dll(ctypes.CDLL(name), "plait_nccl_drop_in").value > 0)"""
    done = run(sys.executable, "-X", "importtime", *COMMAND[1:], sys.executable, "-c", script)
    assert done.stdout == "True\nTrue\n"
    assert "plait.nccl" in done.stderr and not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def test_the_command_keeps_exit_status_and_signals():
    assert run(*COMMAND, "sh", "-c", "exit 7").returncode == 7
    assert run(*COMMAND, "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE
    done = run(*COMMAND, "absent")
    assert done.returncode == 2
    assert done.stderr.startswith("[nccl] Cannot run 'absent': No such file or directory. Name a")
