"""The CUDA and HIP builds of Plait's kernels. Only the tests marked `gpu` run one."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[3]
NVIDIA = ROOT / ".venv/nvidia"  # What `make test` fetches.
TOUR = ROOT / "tests/comm/kernel/tour.cu"
WARNINGS = "-Wall -Wextra -Werror"
TARGETS = {"cuda": "sm_90", "hip": "gfx90a"}

# In a process of its own, since each library brings an LLVM. It prints the code.
COMPILE_AT_RUN_TIME = """
import ctypes, sys
prefix, output, *files = sys.argv[1].split(",")
*_, library = map(ctypes.CDLL, files)
def call(name, *arguments):
    return getattr(library, prefix + name)(*arguments)
def fetch(name):
    size = ctypes.c_size_t()
    call(f"Get{name}Size", program, ctypes.byref(size))
    call(f"Get{name}", program, text := ctypes.create_string_buffer(size.value))
    return text.raw
program, options = ctypes.c_void_p(), [option.encode() for option in sys.argv[2:]]
call("CreateProgram", ctypes.byref(program), sys.stdin.buffer.read(), b"plait.cu", 0, None, None)
if call("CompileProgram", program, len(options), (ctypes.c_char_p * len(options))(*options)):
    sys.exit(fetch("ProgramLog").decode())
sys.stdout.buffer.write(fetch(output))
"""


def output_of(*command, text=None, **variables):
    env = {**os.environ, "HIP_PLATFORM": "amd", **variables}
    done = subprocess.run(command, input=text, env=env, capture_output=True, timeout=300)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
    return done.stdout


def compiler(platform, target):
    name = {"cuda": "nvcc", "hip": "hipcc"}[platform]
    folders = f"{NVIDIA}/cu13/bin:{os.environ['PATH']}:/usr/local/cuda/bin:/opt/rocm/bin"
    program = shutil.which(name, path=folders) or pytest.skip(f"There is no {name}.")
    common = [program, "-std=c++17", f"-I{ROOT}/include", f"-I{ROOT}/tests"]
    if platform == "hip":
        return [*common, "-x", "hip", f"--offload-arch={target}", *WARNINGS.split()]
    strict = ["--Werror=all-warnings", f"-Xcompiler={WARNINGS.replace(' ', ',')}"]
    return [*common, "-x", "cu", f"-arch={target}", *strict]


def nccl_folders():
    """Those whose barrier can time out."""
    for folder in (NVIDIA / "nccl", Path(torch.__file__).parents[1] / "nvidia/nccl"):
        header = folder / "include/nccl_device/lsa_barrier.h"
        if header.exists() and "timeoutCycles" in header.read_text():
            yield folder


@pytest.mark.parametrize("platform", TARGETS)
def test_the_example_compiles(platform, tmp_path):
    command = compiler(platform, TARGETS[platform])
    output_of(*command, "-O2", "-c", ROOT / "examples/comm/ring.cpp", "-o", tmp_path / "ring.o")
    assert TARGETS[platform].encode() in (tmp_path / "ring.o").read_bytes()


@pytest.mark.parametrize("platform", TARGETS)
def test_every_call_compiles(platform, tmp_path):
    quickly = {"cuda": ["--Ofast-compile=max"], "hip": ["-O1", "-fno-inline"]}[platform]
    output_of(*compiler(platform, TARGETS[platform]), *quickly, "-c", TOUR, "-o", tmp_path / "o")
    assert TARGETS[platform].encode() in (tmp_path / "o").read_bytes()


def test_every_call_compiles_onto_nccls_device_api(tmp_path):
    nccl = next(nccl_folders(), None) or pytest.skip("There is no recent nccl_device.h.")
    options = ["-DPLAIT_KERNEL_NCCL", "-isystem", nccl / "include", "--Ofast-compile=max"]
    output_of(*compiler("cuda", "sm_90"), *options, "-cubin", TOUR, "-o", tmp_path / "tour.cubin")
    code = (tmp_path / "tour.cubin").read_bytes()
    assert b"make_every_call" in code and b"gpu_with_nccl" in code


@pytest.mark.parametrize("platform", TARGETS)
@pytest.mark.parametrize(
    "header, kernels",
    [
        ("adaptors/device/kernel_text.h", ["plait_reduce", "plait_wait"]),
        ("comm/shots_text.h", ["plait_all_reduce_kernel"]),
    ],
    ids=["reduce", "all_reduce"],
)
def test_what_a_device_compiles_for_itself_compiles(platform, header, kernels):
    generated = ROOT / ".venv/build/src" / header
    if not (ROOT / ".venv/build").exists():
        pytest.skip("It reads the build folder of `make setup`.")
    text = "".join(re.findall(r'R"text\((.*?)\)text"', generated.read_text(), re.DOTALL))
    if platform == "cuda":
        files = sorted(NVIDIA.glob("cu13/lib/libnvrtc*")) or pytest.skip("There is no NVRTC.")
        library, options = ["nvrtc", "CUBIN", *map(str, files)], ["--fmad=false"]
    else:
        compiler("hip", "")
        library, options = ["hiprtc", "Code", "libamdhip64.so"], ["-O3", "-ffp-contract=off"]
    options += ["-std=c++17", f"--gpu-architecture={TARGETS[platform]}"]
    script = [sys.executable, "-I", "-c", COMPILE_AT_RUN_TIME, ",".join(library)]
    code = output_of(*script, *options, text=text.encode())
    assert code.startswith(b"\x7fELF") and all(name.encode() in code for name in kernels)


# Two processes share a GPU in turns, and reach each other through IPC. NCCL refuses that.
@pytest.mark.gpu
@pytest.mark.parametrize("route", ["ipc", "proxy", "nccl"])
def test_every_call_runs_on_a_gpu(route, tmp_path):
    gpus, properties = torch.cuda.device_count(), torch.cuda.get_device_properties(0)
    if torch.version.hip:
        command = compiler("hip", properties.gcnArchName)
    else:
        command = compiler("cuda", f"sm_{properties.major}{properties.minor}")
    folders = [distribution("plait").locate_file("plait")]
    libraries = ["-l:libplait_comm.so.1"]
    settings = {"PLAIT_CLUSTERS": "0,1"} if route == "proxy" else {}
    if route == "nccl":
        nccl = next((each for each in nccl_folders() if (each / "lib").exists()), None)
        if gpus < 2 or torch.version.hip or not nccl:
            pytest.skip("It needs two NVIDIA GPUs, and a torch with a recent NCCL.")
        command += ["-DPLAIT_KERNEL_NCCL", "-isystem", nccl / "include"]
        folders.append(nccl / "lib")
        libraries.append("-l:libnccl.so.2")
        settings = {"PLAIT_LIBRARY": "nccl"}
    program = tmp_path / "tour"
    output_of(*command, "-O2", TOUR, *(f"-L{each}" for each in folders), *libraries, "-o", program)
    folders += Path(torch.__file__).parents[1].glob("nvidia/*/lib")
    paths = [*map(str, folders), os.environ.get("LD_LIBRARY_PATH", "/usr/local/cuda/lib64")]
    settings["LD_LIBRARY_PATH"] = ":".join(paths)
    settings["CUDA_MODULE_LOADING"] = "EAGER"
    first = ["timeout", "300", program, "0", "0"]
    with subprocess.Popen(first, env={**os.environ, **settings}, stdout=subprocess.PIPE) as rank:
        unique_id = rank.stdout.readline().strip()
        second = output_of(program, "1", str(1 % gpus), unique_id, **settings)
        assert rank.stdout.read() == second == b"The line of tour.h that failed: 0\n"
    assert rank.returncode == 0


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ["kernel_one_shot", "kernel_two_shot"])
def test_the_all_reduce_kernel_runs_on_a_gpu(algorithm):
    options = ["--device", "hip" if torch.version.hip else "cuda", "--nproc=2", "--max-size=4M"]
    out = output_of(sys.executable, "-m", "plait", "bench", *options, f"--algorithm={algorithm}")
    assert algorithm.encode() in out and b"Wrong elements: 0" in out


@pytest.mark.gpu
def test_a_gpu_opens_although_launches_block():
    options = ["--device", "hip" if torch.version.hip else "cuda", "--nproc=1", "--max-size=8"]
    settings = {"CUDA_LAUNCH_BLOCKING": "1", "HIP_LAUNCH_BLOCKING": "1"}
    out = output_of(sys.executable, "-m", "plait", "bench", *options, **settings)
    assert b"Wrong elements: 0" in out
