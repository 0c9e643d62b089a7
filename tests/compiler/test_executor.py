"""Graphs from make_fx, which spares these tests Dynamo and AOTAutograd."""

import math
import resource
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import plait
from plait.compiler.backend import compile_graph
from plait.compiler.translation import translate
from ranks import run_ranks

pytestmark = pytest.mark.usefixtures("graphs")

on_visit = []


@torch.library.custom_op("plait_tests::visit", mutates_args=())
def visit(x: torch.Tensor) -> torch.Tensor:
    on_visit.pop()(x)
    return x.clone()


visit.register_fake(torch.empty_like)


def traced(function, *inputs, mode="fake"):
    return make_fx(function, tracing_mode=mode)(*inputs)


def built(function, *inputs, mode="fake"):
    executable = compile_graph(traced(function, *inputs, mode=mode))
    return lambda *values: executable(list(values))


def chain(x):
    return [((x * 2).tanh().cumsum(0) + x).cumsum(1).tanh()]


@pytest.mark.parametrize(
    "number", [0.1, -1e-5, 1e22, 5e-324, -0.0, math.inf, -math.inf, math.nan, -(2**63), True]
)
def test_numbers_survive_exactly(number):
    x = torch.zeros(2, dtype=torch.int64 if type(number) is int else torch.float64)

    def function(x):
        return [x.index_fill(0, torch.arange(1), number)]

    (found,), (expected,) = built(function, x)(x), function(x)
    assert found.view(torch.int64).tolist() == expected.view(torch.int64).tolist()


def test_each_kind_of_argument_and_result(graphs):
    def function(x, where):
        image = x.view(1, 2, 3, 4)
        return [
            *torch.unsafe_split(x.cumsum(0), 3),
            torch.tril_indices(3, x.size(1)),
            torch.cumsum(x, 1, dtype=torch.float64),
            torch.searchsorted(x[0].sort().values, 0.5, side="right"),
            x[:, where],
            torch.max_pool2d(image, 2),
            torch._C._nn.upsample_nearest2d(image, None, [1.5, 2]),
            image.contiguous(memory_format=torch.channels_last).cumprod(1),
            torch.xlogy(x.to(torch.complex64).real.abs(), 3),
            None,
            7,
        ]

    inputs = torch.randn(4, 6), torch.tensor([5, 0])
    assert_close(built(function, *inputs)(*inputs), function(*inputs))
    assert not [name for name in graphs[0].calls if name.startswith("python.")]


def test_sparse_operands_run_eagerly_and_are_reported():
    def function(matrix, x):
        return [torch.mm(matrix * 2, x.tanh()).exp()]

    inputs = torch.randn(4, 5).relu().to_sparse(), torch.randn(5, 3)
    assert_close(built(function, *inputs)(*inputs), function(*inputs))
    assert "aten.mul.Tensor is not fused" in plait.compiler.report()


def test_a_graph_that_changes_a_tensor_runs_eagerly_and_is_reported():
    x = torch.ones(3)
    assert_close(built(lambda x: [x * 2, x.add_(1) * 2], x)(x), [x, x * 2])
    assert x.tolist() == [2] * 3 and "the whole graph runs eagerly" in plait.compiler.report()


def test_sizes_follow_python():
    def function(x):
        rows, width = x.shape
        sizes = (rows - width) // 3, (rows - width) % 4, torch.sym_max(rows, width * width - 30)
        return [*sizes, torch.sym_min(rows, width), math.ceil(rows * 0.3), x[1:].exp()]

    run = built(function, torch.randn(9, 4), mode="symbolic")
    for x in (torch.randn(9, 4), torch.randn(3, 11)):
        assert_close(run(x), function(x))


def test_equal_graphs_have_equal_text():
    first = traced(lambda a, b: chain(a @ b), torch.ones(3, 4), torch.ones(4, 5), mode="symbolic")
    other = traced(lambda u, v: chain(u @ v), torch.ones(3, 4), torch.ones(4, 5), mode="symbolic")
    assert translate(first).text == translate(other).text


def test_inputs_may_lie_otherwise_than_in_tracing():
    def function(x, row):
        return [x[1:] * row[1:], x[2]]

    x, row = torch.randn(5, 3), torch.randn(3).expand(5, 3)
    run = built(function, x, row)
    for other in (x.t().contiguous().t(), torch.randn(7, 3)[2:], x[:1].expand(5, 3), x._neg_view()):
        assert_close(run(other, row.contiguous()), function(other, row))
    with pytest.raises(plait.UsageError, match=r"sizes \[5, 3\] from its caller, but got \[4, 3\]"):
        run(x[1:], row)


def test_distributed_tensors_are_refused():
    run = built(chain, torch.ones(2, 3))

    def attempt():
        with pytest.raises(plait.UsageError, match=r"got a DTensor.*to_local"):
            run(plait.distribute_tensor(torch.ones(2, 3), plait.init_device_mesh("cpu", (1,))))

    run_ranks(1, attempt, fresh=False)


def test_values_are_freed_at_their_last_use():
    executable = compile_graph(traced(lambda x: [visit(visit(x * 2) + 1)], torch.ones(3)))
    inputs = [torch.ones(3)]
    held, alive = [weakref.ref(inputs[0])], []
    storages = [StorageWeakRef(inputs[0].untyped_storage())]
    on_visit[:] = [
        lambda _: alive.extend(not each.expired() for each in storages),
        lambda x: storages.append(StorageWeakRef(x.untyped_storage())),
    ]
    assert executable(inputs)[0].tolist() == [3] * 3
    assert (inputs, held[0](), alive) == ([], None, [False, False])


def test_a_call_may_keep_its_operand_and_run_the_graph_again():
    x, kept = torch.randn(200, 300), []
    run = built(lambda x: [visit(x * 2) + x], x)
    on_visit[:] = [kept.append, kept.append, lambda y: kept.extend([y, *run(-x)])]
    outputs = [*run(x), *run(x + 1)]
    assert_close(outputs, [3 * x, 3 * (x + 1)])
    assert_close(kept, [-2 * x, 2 * x, -3 * x, 2 * (x + 1)])


def test_outputs_are_ordinary_tensors_in_memory_that_is_reused():
    x = torch.randn(2100, 4096)  # malloc would map so much anew each time.
    run = built(lambda x: [x * 2], x)
    run(x)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    (y,) = run(x)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 16
    assert torch.equal(y.resize_(2101, 4096)[:2100], x * 2)
    y.untyped_storage().resize_(0)
    assert y.untyped_storage().nbytes() == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_products(dtype):
    def function(a, b, bias, large):
        return [
            a[0] @ b[0],
            a[1, :, ::2] @ b[1, ::2],
            b[0, 1:].t() @ a[2, :1, 1:].t().expand(-1, 3),
            torch.addmm(bias, a[0], b[0]),
            torch.addmm(bias, a[0], b[0], beta=0.5, alpha=2),
            a[0, :1] @ b[0],
            a[0] @ a[1, :1].t(),
            a @ b,
            large[:, :90] @ large[:, 1:70].mT,
            a[:, :2] @ b[:, :, :3],
            b[:, 1:].mT @ a[:1, :, 1:].mT.expand(3, -1, -1),
            large @ large.mT,
        ]

    sizes = (3, 33, 47), (3, 47, 29), (29,), (2, 257, 259)
    inputs = [torch.randn(each).div(4).to(dtype) for each in sizes]
    expected = [each.to(dtype) for each in function(*(x.double() for x in inputs))]
    assert_close(built(function, *inputs)(*inputs), expected)


def test_threads_share_a_graph():
    inputs = [torch.randn(rows, 130) for rows in range(120, 152)]
    run = built(chain, inputs[0], mode="symbolic")
    alone = [run(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(run, inputs)), alone, rtol=0, atol=0)
    assert_close(alone[-1], chain(inputs[-1]), rtol=1e-4, atol=1e-4)


def test_forked_processes_run_their_parent_s_graph_and_share_the_cache(tmp_path, monkeypatch):
    x = torch.randn(5, 7)
    module = traced(chain, x)
    inherited = compile_graph(module)
    monkeypatch.setenv("PLAIT_COMPILE_CACHE", str(tmp_path))

    def run_both():
        assert_close([inherited([x]), compile_graph(module)([x])], [chain(x)] * 2)

    run_ranks(3, run_both, fresh=False)
    (entry,) = tmp_path.iterdir()
    written = entry.stat()
    run_both()
    assert list(tmp_path.iterdir()) == [entry] and entry.stat().st_ino == written.st_ino


def test_a_damaged_cache_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_COMPILE_CACHE", str(tmp_path))
    x = torch.randn(5)
    module = traced(lambda x: [x * 3], x)
    compile_graph(module)
    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    half = len(whole) // 2
    for damaged in (b"", whole[:half], whole[:half] + bytes([whole[half] ^ 1]) + whole[half + 1 :]):
        entry.write_bytes(damaged)
        assert_close(compile_graph(module)([x]), [x * 3])
        assert entry.read_bytes() == whole


def test_the_cache_s_folder_and_dumps(tmp_path, monkeypatch, graphs):
    x = torch.randn(5)
    module = traced(lambda x: [x * 3], x)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compile_graph(module)
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv("PLAIT_COMPILE_CACHE")
    compile_graph(module)
    assert len(list(tmp_path.glob("plait/kernels/*"))) == 1
    monkeypatch.setenv("PLAIT_COMPILE_DUMP", str(tmp_path / "dumps"))
    compile_graph(module)
    (folder,) = (tmp_path / "dumps").iterdir()
    assert (folder / "report.txt").read_text() == graphs[-1].report
    assert (folder / "00-import.mlir").read_text() == graphs[-1].text
    assert list(folder.glob("*-cluster.mlir"))
