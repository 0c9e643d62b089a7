"""On a GPU, and on a toy accelerator whose memory and streams are those of a device adaptor."""

import ctypes
import os
import time
import types
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from plait import UsageError, Window, backend
from ranks import run_ranks

BUILD = Path(__file__).parents[2] / ".venv/build"
CUDA_STAND_IN = str(BUILD / "stand-ins/cuda/libcudart.so")


class Toy:
    name = "toy"

    def __init__(self):
        self.library = ctypes.CDLL(str(BUILD / "tests/libplait_toy_accelerator.so"))
        torch.utils.rename_privateuse1_backend(self.name)
        module = types.ModuleType(self.name)
        module.is_available = module.is_initialized = lambda: True
        module.current_device = lambda: 0
        torch._register_device_module(self.name, module)

    @contextmanager
    def held(self):
        self.library.toy_hold(True)
        yield
        self.library.toy_hold(False)


class Gpu:
    name = "cuda"

    def __init__(self):
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())

    @contextmanager
    def held(self):
        torch.cuda._sleep(10**9)
        yield


def equip(adaptor, setting):
    """The accelerator, and a group made with that PLAIT_DEVICE."""
    if adaptor != "gpu":
        os.environ.update(TOY_DEVICE=adaptor, PLAIT_DEVICE_RUNTIME=CUDA_STAND_IN)
    accelerator = Gpu() if adaptor == "gpu" else Toy()
    backend.register()
    os.environ["PLAIT_DEVICE"] = setting
    group = dist.new_group(backend="plait")
    os.environ["PLAIT_DEVICE"] = "auto" if adaptor == "gpu" else adaptor
    return accelerator, group


def values_of(rank, *shape):
    return torch.randint(-99, 99, shape, generator=torch.Generator().manual_seed(rank)).float()


def all_calls(device, group):
    """The outputs of each call, on the CPU."""
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def fresh(*shape):
        return values_of(rank, *shape).to(device)

    def blanks():
        return [fresh(5, 3) for _ in range(ranks)]

    dist.all_reduce(mean := fresh(70_001), dist.ReduceOp.AVG, group)
    dist.all_reduce((strided := fresh(7, 6))[:, ::2], group=group)
    dist.reduce(largest := fresh(9), 1, dist.ReduceOp.MAX, group)
    dist.broadcast(told := fresh(3, 4).t(), ranks - 1, group)
    dist.all_gather(listed := blanks(), fresh(5, 3), group)
    dist.reduce_scatter(part := fresh(5, 3), blanks(), group=group)
    dist.gather(fresh(5, 3), (gathered := blanks()) if rank == 0 else None, 0, group)
    dist.scatter(dealt := fresh(5, 3), blanks() if rank == 0 else None, 0, group)
    dist.all_to_all_single(swapped := fresh(ranks, 2), fresh(ranks, 2), group=group)
    rows = [1 + (rank + peer) % ranks for peer in range(ranks)]
    dist.all_to_all_single(uneven := fresh(sum(rows)), fresh(sum(rows)), rows, rows, group)
    passed = fresh(300_001)
    sending = dist.isend(fresh(300_001), (rank + 1) % ranks, group)
    dist.recv(passed, (rank - 1) % ranks, group)
    sending.wait()
    outputs = [mean, strided, largest, told, *listed, part, dealt, swapped, uneven, passed]
    return [output.cpu() for output in outputs + (gathered if rank == 0 else [])]


def compare_with_cpu(adaptor, setting, is_mixed):
    on_cpu = is_mixed and dist.get_rank() == 0
    if on_cpu:
        group, device = dist.new_group(backend="plait"), "cpu"
    else:
        accelerator, group = equip(adaptor, setting)
        device = accelerator.name
    torch.testing.assert_close(all_calls(device, group), all_calls("cpu", None), rtol=0, atol=0)
    return backend.counters(group)["staged_bytes"]


GPU = pytest.mark.gpu


@pytest.mark.parametrize(
    "adaptor, setting, is_mixed, stages",
    [
        ("cuda", "cuda", False, [False] * 3),
        ("opencl", "", False, [True] * 3),
        ("opencl", "opencl", True, [False, True, True]),
        pytest.param("gpu", "auto", False, [False] * 3, marks=GPU),
        pytest.param("gpu", "", False, [True] * 3, marks=GPU),
        pytest.param("gpu", "auto", True, [False, True, True], marks=GPU),
    ],
)
def test_every_call_gives_what_it_does_on_the_cpu(adaptor, setting, is_mixed, stages):
    skip_without(adaptor)
    staged = run_ranks(3, compare_with_cpu, adaptor, setting, is_mixed)
    assert [count > 0 for count in staged] == stages


def follow_the_stream(adaptor):
    accelerator, group = equip(adaptor, "auto" if adaptor == "gpu" else adaptor)
    late, tensor = (values.to(accelerator.name) for values in (torch.ones(999), torch.zeros(999)))
    with accelerator.held():
        tensor.copy_(late)
        work = dist.all_reduce(tensor, group=group, async_op=True)
        time.sleep(0.1)
        assert not work.is_completed()
    assert work.get_future().wait()[0].data_ptr() == tensor.data_ptr()
    assert tensor.cpu().unique().tolist() == [2]
    shared = backend.empty(9999, group=group).fill_(7)
    told = torch.zeros(9999).to(accelerator.name) if dist.get_rank() else shared
    dist.broadcast(told, 0, group)
    assert told.cpu().unique().tolist() == [7]
    with pytest.raises(UsageError, match=r"Got tensors on .* and on"):
        dist.all_gather([torch.zeros(999), tensor], tensor, group)


@pytest.mark.parametrize("adaptor", ["opencl", pytest.param("gpu", marks=GPU)])
def test_a_call_waits_for_the_current_stream(adaptor):
    skip_without(adaptor)
    run_ranks(2, follow_the_stream, adaptor)


def put_behind_the_stream(adaptor):
    accelerator, group = equip(adaptor, "auto" if adaptor == "gpu" else adaptor)
    peer = 1 - dist.get_rank()
    late, tensor = (values.to(accelerator.name) for values in (torch.ones(999), torch.zeros(999)))
    for window in (
        Window.zeros(1000, device=tensor.device, group=group),
        Window(torch.zeros(1000).to(accelerator.name), group=group),
    ):
        with accelerator.held():
            tensor.copy_(late)
            work = window.put(tensor, peer, 1, async_op=True)
            last = window.put(torch.tensor([5.0, 6.0]), peer, signal=3, async_op=True)
            time.sleep(0.1)
            assert not work.is_completed() and not last.is_completed()
        window.wait_signal(peer, 3, 1)
        assert window.tensor.cpu().tolist() == [5, 6] + [1] * 998
        window.get(tensor, peer, 1)
        assert tensor.cpu().tolist() == [6] + [1] * 998
        dist.barrier()


@pytest.mark.parametrize("adaptor", ["opencl", pytest.param("gpu", marks=GPU)])
def test_one_sided_calls_wait_for_the_current_stream_and_keep_their_order(adaptor):
    skip_without(adaptor)
    run_ranks(2, put_behind_the_stream, adaptor)


def skip_without(adaptor):
    if adaptor != "gpu" and torch.accelerator.current_accelerator() is not None:
        pytest.skip("The toy needs a torch without an accelerator.")


def join_with_a_device_on_rank_1():
    os.environ["PLAIT_DEVICE"] = "cuda" * dist.get_rank()
    with pytest.raises(UsageError, match="On rank 1: PLAIT_DEVICE=cuda, but torch sees no accel"):
        dist.new_group(backend="plait")


def test_a_wrong_device_setting_is_named_on_every_rank():
    skip_without("opencl")
    run_ranks(2, join_with_a_device_on_rank_1)
