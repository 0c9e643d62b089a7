"""The Ascend target: its tiled loops on the CPU, its IR, and its calls to stand-ins for CANN."""

import ctypes
import os
import runpy
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch
from torch._functorch.aot_autograd import aot_function, make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.testing import assert_close

from compiler.hivm import check_dumps
from plait._native import core
from plait.compiler.backend import compile_graph
from plait.errors import PlaitError

HERE = Path(__file__).parent
COMPILER = partial(compile_graph, target="ascend")


@pytest.fixture
def dumps(graphs, tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_COMPILE_DUMP", str(tmp_path))
    return tmp_path


def emulated(f, dynamic=False, compiler=COMPILER):
    return aot_function(
        f, compiler, partition_fn=min_cut_rematerialization_partition, dynamic=dynamic
    )


def results(f, inputs):
    """The outputs, then the gradients."""
    outputs = f(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    trained = [each for each in inputs if each.requires_grad]
    if not trained:
        return outputs
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(y.shape, generator=generator).bfloat16().to(y.dtype) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, trained, seeds)]


def assert_as_eager(compiled, f, inputs):
    """Against float64, to a few roundings of each tensor's typical element."""
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    rounding = 2**-7 if inputs[0].dtype == torch.bfloat16 else 2e-5
    for actual, exact in zip(results(compiled, inputs), results(f, wide), strict=True):
        typical = exact.square().mean().sqrt().item()
        assert_close(actual.double(), exact, rtol=rounding, atol=rounding * typical)


def layer_norm(x, weight, bias):
    return functional.layer_norm(x, weight.shape, weight, bias)


def rms_norm(x, weight):
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def rope(x, cos, sin):
    x = x.transpose(1, 2)
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def softmax(x):
    return x.softmax(-1)


# A function, its inputs' shapes, and other shapes for the same kernels if they are dynamic.
CASES = {
    "layer_norm": (layer_norm, [(3, 67, 777), (777,), (777,)], None),
    "dynamic_rms_norm": (rms_norm, [(131, 50), (50,)], [(5, 4133), (4133,)]),
    "rope": (rope, [(2, 37, 3, 64), (37, 64), (37, 64)], None),
    "unaligned_rope": (rope, [(2, 37, 3, 10), (37, 10), (37, 10)], None),
    "long_rows": (rms_norm, [(3, 20011), (20011,)], None),
    "dynamic_softmax": (softmax, [(53, 7)], [(3, 9001)]),
    "softmax_of_columns": (lambda x: x.softmax(1), [(3, 45, 130)], None),
    "column_sum": (lambda x: (x * x).sum(0), [(1031, 67)], None),
    "sum_of_few_rows": (lambda x: (x * x).sum(0), [(3, 100003)], None),
    "sum_of_long_rows": (lambda x: (x * x).sum(1), [(3, 40009)], None),
    "channel_sum": (lambda x: (x * x).sum((0, 2)), [(5, 300, 33)], None),
    "dynamic_full_sum": (lambda x: (x * x).mean(), [(19, 23)], [(701, 301)]),
    "strided": (lambda x, y: x[1:, ::3] * y.t(), [(71, 390), (130, 70)], None),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_tiled_loops_give_eagers_values_and_gradients(name, dtype, dumps, graphs):
    f, shapes, later = CASES[name]
    compiled = emulated(f, dynamic=later is not None)
    for each in filter(None, (shapes, later)):
        assert_as_eager(compiled, f, [torch.randn(x, dtype=dtype).requires_grad_() for x in each])
    assert [bool(graph.kernels) for graph in graphs] == [True, True]
    check_dumps(dumps)


def test_torch_compile_takes_the_target(dumps):
    compiled = torch.compile(softmax, backend="plait", options={"target": "ascend"})
    assert_as_eager(compiled, softmax, [torch.randn(301, 45, requires_grad=True)])
    assert "hivm.hir.vexp" in "".join(check_dumps(dumps))


def test_functions_without_an_instruction_keep_their_precision(dumps, graphs):
    def f(x):
        return x.tanh(), x.erf(), x.expm1(), x.log1p(), -x, x.floor(), x.round()

    sizes = torch.cat([torch.logspace(-30, 30, 601), torch.linspace(0, 12, 1201)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])])
    assert_close(emulated(f)(x), f(x), rtol=1e-6, atol=0, equal_nan=True)
    assert not graphs[0].calls
    check_dumps(dumps)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int64], ids=str)
def test_bools_and_integers_are_exact(dtype, dumps, graphs):
    def f(x, y, mask):
        chosen = torch.where(mask ^ (x < y), x * y, torch.maximum(x, y))
        casts = chosen.float(), x.half(), y.bfloat16(), mask.half(), mask.long()
        return chosen, chosen.sum(1), ~mask == (x != 0), *casts

    x, y = torch.randint(-300, 300, (2, 37, 45)).to(dtype)
    inputs = x, y, torch.rand(37, 45) < 0.5
    assert_close(emulated(f)(*inputs), f(*inputs), rtol=0, atol=0)
    assert not graphs[0].calls
    check_dumps(dumps)


def test_benchmark_kernels_have_the_published_form_and_fit(dumps, graphs):
    def compile_only(graph, _):
        COMPILER(graph)
        return make_boxed_func(graph)

    subgraphs = runpy.run_path(str(HERE.parents[1] / "benchmarks/subgraphs.py"))["SUBGRAPHS"]
    for make in subgraphs.values():
        with FakeTensorMode(allow_non_fake_inputs=True):
            f, inputs = make(torch.bfloat16, False)
            results(emulated(f, compiler=compile_only), inputs)
    assert len(graphs) == 2 * len(subgraphs)
    assert all(graph.kernels for graph in graphs)
    check_dumps(dumps)


# "cpu:0" is not "cpu", so its kernels take the way of a device's.
TOTAL = """
!x = !graph.tensor<{0}, [s0], [1], 0, "cpu:0">
!sum = !graph.tensor<{0}, [1], [1], 0, "cpu:0">
module attributes {{graph.hints = array<i64: 1000000>}} {{
  func.func @graph(%x: !x) -> !sum {{
    %sum = graph.reduce "sum" %x : (!x) -> !sum
    return %sum : !sum
  }}
}}
"""


def for_device(dtype="float32", processor="Ascend910B1", cache=""):
    options = core.CompilerOptions("cpu:0", "ascend", processor, str(cache), "")
    return core.Executable(TOTAL.format(dtype), options, [], [], {})


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a script in the place of bishengir-compile."""

    def write(body):
        script = tmp_path / "bishengir-compile"
        script.write_text(f"#!/bin/sh\n{body}\n")
        script.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    return write


def test_binaries_are_compiled_cached_and_launched(install, tmp_path):
    if shutil.which("npu-smi") or not shutil.which("cc"):
        pytest.skip("needs a C compiler, and no real runtime")
    install(
        f'echo "$@" >> {tmp_path}/commands\nfor output; do :; done\n'
        """printf %s $(sed -n 's/.*func.func @\\([^(]*\\).*hacc.entry.*/\\1/p' "$1") > $output"""
    )
    with pytest.raises(PlaitError, match=r"(?s)libruntime.so.*Install Huawei's CANN"):
        for_device()
    library = tmp_path / "libruntime.so"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libruntime.so", "-o", library]
    subprocess.run([*command, HERE / "ascend_runtime.c"], check=True, timeout=60)
    runtime = ctypes.CDLL(library)

    for _ in range(2):
        executable = for_device(processor="", cache=tmp_path / "cache")
    commands = (tmp_path / "commands").read_text().splitlines()
    assert len(commands) == 4
    assert "-enable-hivm-compile=true -enable-static-bare-ptr=false" in commands[0]
    assert "-disable-auto-cv-work-space-manage=true" in commands[0]
    assert "-target=Ascend910B1 -o" in commands[0]
    assert "-target=Ascend910B3 -o" in commands[2]
    assert not Path(commands[0].split()[0]).parent.exists()

    executable([torch.ones(5000)])
    (total,) = executable([torch.ones(1_000_000)])
    lines = (ctypes.c_char * 4096).in_dll(runtime, "calls").value.decode().splitlines()
    calls = [line.split() for line in lines]
    assert [call[0] for call in calls] == ["binary", "function", "launch"] * 2 + ["launch"] * 2
    assert calls[0] == ["binary", "41415246", "kernel_0"]
    assert calls[3] == ["binary", "41415246", "kernel_0_combine0"]
    assert calls[2][2] == "2"
    for registration, launch, cores in [(calls[1], calls[6], 40), (calls[4], calls[7], 1)]:
        assert launch[1:3] == [registration[2], str(cores)]
        words = [int(word) for word in launch[3:]]
        x, result, scratch = ([at, at, 0, 0, 1] for at in (words[0], total.data_ptr(), words[-5]))
        assert words == [*x, *result, 1_000_000, 40, cores, *scratch]

    ctypes.c_int.in_dll(runtime, "launch_status").value = 507035
    with pytest.raises(PlaitError, match="rtKernelLaunch failed with error 507035"):
        executable([torch.ones(9)])


@pytest.mark.parametrize(
    "script, message",
    [
        ("echo ub overflow >&2; exit 3", r"failed with status 3.*\nub overflow"),
        ("kill -KILL $$", "bishengir-compile crashed"),
        ("true", "bishengir-compile wrote nothing"),
    ],
)
def test_a_failing_compiler_is_reported(script, message, install):
    install(script)
    with pytest.raises(PlaitError, match=message):
        for_device()


def test_a_missing_compiler_is_reported(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(PlaitError, match=r"bishengir-compile is not on PATH\. Install"):
        for_device()


def test_float64_is_refused_on_a_device(install):
    install("true")
    with pytest.raises(PlaitError, match=r"no instruction for .*arith.addf.*f64"):
        for_device("float64")
