"""The GPU's schedule. On the CPU its mapped threads are emulated, and their PTX is assembled."""

import mmap
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from functorch.compile import aot_function, make_boxed_func, min_cut_rematerialization_partition
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from plait.compiler.backend import compile_graph

ROOT = Path(__file__).parents[2]
SUBGRAPHS = runpy.run_path(str(ROOT / "benchmarks/subgraphs.py"))["SUBGRAPHS"]
TOOLKITS = [Path(sys.prefix) / "nvidia/cu13", Path("/usr/local/cuda")]
PATH = os.pathsep.join([os.environ["PATH"], *(str(each / "bin") for each in TOOLKITS)])
DTYPES = [torch.bfloat16, torch.float32]
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2e-2}
NO_RESERVE = 0x4000  # Python names MAP_NORESERVE only from 3.13 on.


def output_of(*command, **variables):
    env = os.environ | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compiled(f, dynamic=False):
    options = {"target": "cuda"}
    return torch.compile(f, backend="plait", options=options, dynamic=dynamic, fullgraph=True)


def values_and_gradients(f, inputs):
    outputs = tree_leaves(f(*inputs))
    if not (trained := [each for each in inputs if each.requires_grad]):
        return outputs
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(each.shape, generator=generator).bfloat16().to(each) for each in outputs]
    return [*outputs, *torch.autograd.grad(outputs, trained, seeds)]


def assert_as_eager(fast, f, inputs):
    """Eager bfloat16 rounds after every operator, so float32 stands in for it."""
    wide = [x.float() if x.dtype == torch.bfloat16 else x for x in inputs]
    pairs = zip(values_and_gradients(fast, inputs), values_and_gradients(f, wide), strict=True)
    for actual, expected in pairs:
        tolerance = TOLERANCES.get(actual.dtype, 0)
        scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
        torch.testing.assert_close(
            actual.to(expected), expected, rtol=0, atol=tolerance * scale, equal_nan=True
        )


@pytest.fixture
def assemble(tmp_path, monkeypatch):
    """Checks the PTX of what the test has compiled with ptxas, and returns it."""
    monkeypatch.setenv("PLAIT_COMPILE_DUMP", str(tmp_path))

    def run():
        files = sorted(tmp_path.glob("*/kernels.ptx"))
        assert files
        ptxas = shutil.which("ptxas", path=PATH) or pytest.skip("There is no ptxas.")
        for file in files:
            text = file.read_text()
            assert not re.search(r"\.extern|\batom\.|\bred\.", text)
            processor = re.search(r"\.target (\w+)", text)[1]
            output_of(
                ptxas, "-Werror", f"-arch={processor}", file, "-o", file.with_suffix(".cubin")
            )
        return "".join(file.read_text() for file in files)

    return run


@pytest.mark.parametrize(
    "name, dtype",
    [
        ("llama_rms_norm", torch.bfloat16),
        ("gpt2_residual_norm", torch.float32),
        ("gpt2_gelu", torch.float32),
        ("llama_rope", torch.bfloat16),
        ("gemma_capped_softmax", torch.bfloat16),
        ("gpt2_cross_entropy", torch.float32),
    ],
    ids=str,
)
def test_benchmark_subgraphs_agree_with_eager(name, dtype, device, graphs):
    f, inputs = SUBGRAPHS[name](dtype, True)
    assert_as_eager(compiled(f), f, [each.to(device) for each in inputs])
    assert [bool(each.kernels) for each in graphs] == [True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", SUBGRAPHS)
def test_benchmark_subgraphs_agree_with_eager_at_full_size(name, dtype, graphs):
    f, inputs = SUBGRAPHS[name](dtype, False)
    assert_as_eager(compiled(f), f, [each.cuda() for each in inputs])
    assert [bool(each.kernels) for each in graphs] == [True, True]


@pytest.mark.parametrize("name", SUBGRAPHS)
def test_benchmark_kernels_assemble_at_full_size(name, graphs, assemble):
    def only_compile(graph, _):
        compile_graph(graph, target="cuda")
        return make_boxed_func(graph)

    with FakeTensorMode(allow_non_fake_inputs=True):
        f, inputs = SUBGRAPHS[name](DTYPES[1 - list(SUBGRAPHS).index(name) % 2], False)
        traced = aot_function(f, only_compile, partition_fn=min_cut_rematerialization_partition)
        values_and_gradients(traced, inputs)
    assert [bool(each.kernels) for each in graphs] == [True, True]
    assert assemble().count(".target sm_90") == 2


def layer_norm(x, weight, bias):
    return functional.layer_norm(x, weight.shape, weight, bias)


def positioned_softmax(x, position, scale):
    """The two gradients combine different rows."""
    return (x * scale + position).softmax(-1)


def grouped(x, weight):
    """Each row holds several smaller reductions, along both of its axes."""
    y = x - x.mean((1, 2), keepdim=True)
    return y.amax(1), (y * weight).sum(2)


def totals(x):
    return x.sum(), x.amax(), x.sum(0), (x * x).sum(1), x.double().sum(0), (x > 0).sum()


CASES = {
    "a block for each row": (layer_norm, [(11, 3001), (3001,), (3001,)]),
    "rows too long for shared memory": (lambda x, y: (x * y).softmax(1), [(5, 9001), (9001,)]),
    "several rows in a warp": (layer_norm, [(301, 5), (5,), (5,)]),
    "rows side by side": (lambda x: x.softmax(1), [(3, 131, 45)]),
    "few long rows": (lambda x: x.softmax(1), [(2, 20001)]),
    "sums over some rows": (positioned_softmax, [(5, 7, 67), (7, 67), (5, 1, 1)]),
    "reductions within rows": (grouped, [(9, 37, 70), (70,)]),
}


@pytest.mark.parametrize("name", CASES)
def test_each_mapping_agrees_with_eager(name, device, graphs):
    f, shapes = CASES[name]
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    assert_as_eager(compiled(f), f, inputs)
    assert all(each.kernels for each in graphs)


@pytest.mark.parametrize("shape", [(1031, 37), (3, 20011)])
def test_whole_and_column_reductions_repeat_exactly(shape, device, graphs, assemble):
    x = torch.randn(shape, device=device) + 0.5
    fast = compiled(totals)
    assert_as_eager(fast, totals, [x])
    assert all(map(torch.equal, fast(x), fast(x)))
    x[-1, -1] = torch.nan
    assert_as_eager(fast, totals, [x])
    assert not graphs[0].calls
    assert "shfl.sync.bfly" in assemble()


def test_single_instructions_need_no_library(device, graphs, assemble):
    def f(x):
        roundings = torch.floor, torch.ceil, torch.trunc, torch.round
        rounded = [each(y) for y in (x, x.double()) for each in roundings]
        return *rounded, x.abs().sqrt(), x.double().abs().sqrt(), (x.half() * 2).float()

    assert_as_eager(compiled(f), f, [torch.arange(-33, 33, device=device) / 2])
    assert not graphs[0].calls
    assert "sqrt.rn.f32" in assemble()


def test_one_kernel_serves_every_size(device, graphs, assemble):
    def f(x, weight, bias):
        return layer_norm(x, weight, bias) / x.shape[0]

    fast = compiled(f, dynamic=True)
    for rows, width in [(9, 700), (2, 3), (130, 33), (3, 2500)]:
        shapes = [(rows, width), (width,), (width,)]
        inputs = [torch.randn(each, device=device).bfloat16().requires_grad_() for each in shapes]
        assert_as_eager(fast, f, inputs)
    assert len(graphs) == 2
    assemble()


def test_strided_inputs(device, graphs):
    def f(x, y):
        return x * y, (x + y).softmax(-1), torch.cat([x, y * 2]).sum(1)

    x = torch.randn(75, 6, 41, device=device)[1::2, 1:].permute(1, 2, 0)
    y = torch.randn(41, 80, device=device)[:, 3:40].expand(5, -1, -1)
    assert_as_eager(compiled(f), f, [x, y])
    assert graphs[0].kernels


def softmax_and_sums(x):
    return x.softmax(-1), x.sum(0, dtype=torch.float32), x + 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_offsets_have_64_bits(dynamic, graphs):
    """Only the pages of five rows exist."""
    stride = 2**30 + 3
    memory = mmap.mmap(-1, 2 * (4 * stride + 70), flags=mmap.MAP_PRIVATE | NO_RESERVE)
    x = torch.frombuffer(memory, dtype=torch.bfloat16).as_strided((5, 70), (stride, 1)).detach()
    x.copy_(torch.randn(5, 70))
    assert_as_eager(compiled(softmax_and_sums, dynamic), softmax_and_sums, [x])
    assert not graphs[0].calls


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_last_of_over_two_billion_elements(dynamic, graphs):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of GPU memory")
    x = torch.randn(2**21 + 5, 1025, device="cuda", dtype=torch.bfloat16)
    softmax, sums, plus_one = compiled(softmax_and_sums, dynamic)(x)
    assert not graphs[0].calls
    torch.testing.assert_close(softmax[-1], x[-1].softmax(-1))
    torch.testing.assert_close(plus_one[-1], x[-1] + 1)
    torch.testing.assert_close(sums, x.sum(0, dtype=torch.float32), rtol=0, atol=0.1)


@pytest.mark.gpu
def test_kernels_follow_the_current_stream_and_can_be_captured(graphs):
    fast, x = compiled(totals), torch.randn(1031, 37, device="cuda")
    fast(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = fast(x)
    x.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, fast(x)))


def test_launches_reach_a_stand_in_for_the_driver(tmp_path):
    """This shows what the driver is asked, and nothing about a GPU."""
    headers = [each / "include" for each in TOOLKITS if (each / "include/cuda.h").exists()]
    if not headers:
        pytest.skip("There is no cuda.h.")
    maps = Path("/proc/self/maps").read_text()
    compiler = re.search(r"/.*libplait_compiler\.so", maps)[0]
    driver = tmp_path / "libcuda.so.1"
    source = Path(__file__).with_name("stand_in_driver.cpp")
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{ROOT}/src", f"-isystem{headers[0]}"]
    output_of(
        os.environ.get("CXX", "c++"), *flags, "-Wl,-soname,libcuda.so.1", source, "-o", driver
    )
    script = (
        "from ctypes import CDLL; from sys import argv;"
        "CDLL(argv[1]).drive(CDLL(argv[2]).plait_compiler_entry)"
    )
    log = output_of(sys.executable, "-S", "-c", script, driver, compiler)
    # Ten multiprocessors hold 40 blocks: 20 copies of the two that cover 64 columns.
    assert log.splitlines() == [
        "compiled",
        "context of device 1",
        "load .target sm_90",
        "workspace of 5120",
        "launch 40 x 512 on 77: 1000 3000 5000 20",
        "launch 2 x 512 on 77: 3000 2000 5000 20",
        "workspace of 256",
        "launch 2 x 512 on 77: 1000 3000 2 1",
        "[compile] Launching kernel_0_0 on 2 blocks failed with ILLEGAL_ADDRESS (700): its text. "
        "An earlier kernel may be the cause: CUDA_LAUNCH_BLOCKING=1 finds it.",
        "load .target sm_90",
        "[compile] Loading the kernels' PTX failed with INVALID_PTX (218): its text. Its log. "
        "Update NVIDIA's driver, or do not compile.",
    ]
