"""The public router and experts, beside the same mathematics in plain PyTorch."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import silu
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from plait import (
    GroupedExperts,
    PeerLost,
    Pipeline,
    Timetable,
    TokenChoiceTopKRouter,
    UsageError,
    checkpoint_wrapper,
    distribute_tensor,
    fully_shard,
    init_device_mesh,
)
from ranks import NETS, line_of_ranks, on_ranks, run_ranks

WIDTH, INNER, EXPERTS = 37, 21, 6


def plain_routing(hidden, weight, bias, top_k, scores="softmax", groups=1, top_groups=1, **more):
    logits = hidden @ weight.T
    scores = logits.softmax(-1) if scores == "softmax" else logits.sigmoid()
    merits = (scores + bias).unflatten(-1, (groups, -1))
    ranked = merits.topk(2).values.sum(-1).argsort(descending=True).argsort()
    experts = merits.where(ranked[..., None] < top_groups, -9).flatten(-2).topk(top_k).indices
    weights = scores.gather(-1, experts)
    if more.get("renormalise", True):
        weights = weights / weights.sum(-1, keepdim=True)
    return weights * more.get("scale", 1), experts, scores


def plain_balance(scores, experts):
    """Of one sequence."""
    shares = nn.functional.one_hot(experts, scores.shape[-1]).float().mean((0, 1))
    return len(shares) * shares @ (scores / scores.sum(-1, keepdim=True)).mean(0)


def plain_experts(hidden, weights, experts, gate_up, down):
    gate, up = torch.einsum("th,eih->tei", hidden, gate_up).chunk(2, -1)
    outputs = torch.einsum("tei,ehi->teh", silu(gate) * up, down)
    chosen = outputs[torch.arange(len(hidden))[:, None], experts]
    return (chosen * weights[..., None]).sum(1)


@pytest.mark.parametrize(
    "settings",
    [
        dict(),
        dict(renormalise=False, scale=0.5),
        dict(scores="sigmoid", groups=4, top_groups=2, scale=2.5),
        dict(scores="sigmoid", renormalise=False),
    ],
    ids=str,
)
def test_the_router(settings, device):
    torch.manual_seed(0)
    router = TokenChoiceTopKRouter(WIDTH, 12, 3, selection_bias=True, **settings).to(device)
    router.selection_bias.normal_(std=0.1)
    hidden, slopes = torch.randn(3, 11, WIDTH, device=device).requires_grad_(), torch.randn(3)
    ours = router(hidden)
    theirs = plain_routing(hidden, router.weight, router.selection_bias, 3, **settings)
    assert_close(tuple(ours), theirs)
    balances = ours.balance_loss(), sum(map(plain_balance, theirs[2], theirs[1])) / 3
    assert_close(*balances)
    for losses in [balances, [(x[0].cpu() @ slopes).square().sum() for x in (ours, theirs)]]:
        inputs = hidden, router.weight
        gradients = [torch.autograd.grad(x, inputs, retain_graph=True) for x in losses]
        assert_close(*gradients, atol=2e-5, rtol=1e-4)


def test_the_bias_moves_towards_balance():
    router = TokenChoiceTopKRouter(4, 3, 1, selection_bias=True)
    router.update_bias(torch.tensor([5, 2**40, 1]), rate=0.5)
    router.update_bias(torch.tensor([2, 1, 3]), rate=0.25)
    assert router.selection_bias.tolist() == [0.5, -0.25, 0.25]
    assert router(torch.randn(9, 4)).counts().sum() == 9
    assert router(torch.randn(0, 4)).balance_loss() == 0
    assert router.bfloat16().selection_bias.dtype == torch.float32


def choices(kind, tokens):
    if kind == "any":
        return torch.rand(tokens, EXPERTS).topk(2).indices
    return torch.zeros(tokens, 2, dtype=torch.long) + torch.tensor(kind)


def check_experts(scheduling, device="cpu", dtype=torch.float32, threads=1):
    """Sizes grow and shrink, past a tile. Some ranks send nothing, and some get nothing."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    mesh, rank = line_of_ranks(device), dist.get_rank()
    module = GroupedExperts(WIDTH, INNER, EXPERTS, mesh, scheduling).to(dtype)
    stacks = [each.full_tensor().detach().float().cpu() for each in module.parameters()]
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    for kind, sizes in [
        ("any", [5, 0, 9]),
        ([0, 0], [700, 3, 1]),
        ("any", [1, 1900, 40]),
        ([5, 2], [2] * 3),
    ]:
        sizes = sizes[: mesh.size()]
        own = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
        hidden, slopes = torch.randn(2, sum(sizes), WIDTH).to(dtype).float()
        weights, experts = torch.rand(sum(sizes), 2), choices(kind, sum(sizes))
        inputs = [each.requires_grad_() for each in (hidden.clone(), weights, *stacks)]
        output = plain_experts(*inputs[:2], experts, *inputs[2:])
        gradients = torch.autograd.grad(output, inputs, slopes)
        wanted = [
            output[own],
            *(each[own] for each in gradients[:2]),
            *(x / mesh.size() for x in gradients[2:]),
        ]

        given = [hidden[own].to(device, dtype), weights[own].detach().to(device)]
        output = module(*(each.requires_grad_() for each in given), experts[own].to(device))
        module.zero_grad()
        output.backward(slopes[own].to(device, dtype))
        got = [
            output,
            *(x.grad for x in given),
            *(x.grad.full_tensor() for x in module.parameters()),
        ]
        for ours, theirs in zip(got, wanted, strict=True):
            assert ours.shape == theirs.shape
            assert (ours.cpu() - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("scheduling", ["phases", "O0", "O1"])
@pytest.mark.parametrize("net", NETS)
def test_each_scheduler_on_each_net(scheduling, net):
    run_ranks(3, check_experts, scheduling, settings=NETS[net])


@pytest.mark.parametrize("scheduling", ["phases", "O0"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_without_windows(scheduling, ranks, device):
    run_ranks(ranks, check_experts, scheduling, device, backend="gloo")


@pytest.mark.parametrize("ranks, backend", [(1, "plait"), (2, "plait"), (2, "gloo")])
def test_several_workers(ranks, backend):
    run_ranks(ranks, check_experts, "O1", "cpu", torch.float32, 3, backend=backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kernels", ["tuned", "aten"])
def test_narrow_types(dtype, kernels, device):
    settings = {"PLAIT_KERNELS": kernels}
    run_ranks(2, check_experts, "auto", device, dtype, backend="gloo", settings=settings)


class DenseProducts(TorchDispatchMode):
    """On AMX, a bf16 product reads between the rows of its left operand, and keeps a NaN there."""

    checked = 0

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        is_product = operator.overloadpacket.__name__ in ("mm", "addmm_")
        if is_product and (left := args[-2]).dtype == torch.bfloat16:
            assert left.is_contiguous() or left.T.is_contiguous()
            self.checked += 1
        return operator(*args, **kwargs or {})


def multiply_beside_nans():
    torch.use_deterministic_algorithms(True)  # Which fills new tensors with NaN.
    experts = GroupedExperts(WIDTH, INNER, EXPERTS, scheduling="phases").bfloat16()
    hidden = torch.randn(90, WIDTH).bfloat16().requires_grad_()
    with DenseProducts() as products:
        experts(hidden, torch.rand(90, 2), choices("any", 90)).sum().backward()
    assert products.checked
    assert all(each.grad.isfinite().all() for each in (hidden, *experts.parameters()))


def test_padding_never_reaches_a_product():
    run_ranks(1, multiply_beside_nans, settings={"PLAIT_KERNELS": "aten"})


FORKING = """
import os, signal, torch
from plait import GroupedExperts
torch.set_num_threads(32)  # The more there are, the longer their pool takes to rebuild.
torch.get_num_threads()
for _ in range(10):
    if not (child := os.fork()):
        signal.alarm(60)
        experts = GroupedExperts(4, 4, 2, scheduling="O0")
        experts(torch.ones(3, 4), torch.ones(3, 1), torch.zeros(3, 1, dtype=torch.long))
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def test_side_threads_start_in_a_forked_process():
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=300)


class Layer(nn.Module):
    def __init__(self, mesh=None):
        super().__init__()
        self.router = TokenChoiceTopKRouter(WIDTH, EXPERTS, 2)
        self.experts = GroupedExperts(WIDTH, INNER, EXPERTS, mesh)

    def forward(self, hidden):
        noisy = nn.functional.dropout(hidden, 0.2)
        return hidden + nn.functional.dropout(self.experts(noisy, *self.router(noisy)[:2]), 0.2)


@on_ranks(4)
def test_under_fully_shard_every_gradient_is_the_ranks_average():
    mesh, layers = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "expert")), []
    for experts in (None, mesh["expert"]):
        torch.manual_seed(0)
        layers.append(Layer(experts))
    fully_shard(layers[1].experts, mesh=mesh["shard"])
    fully_shard(layers[1], mesh=line_of_ranks())
    inputs = torch.randn(4, 7, WIDTH)
    for rank in range(4):
        torch.manual_seed(rank)
        (layers[0](inputs[rank]).square().sum() / 4).backward()
    torch.manual_seed(dist.get_rank())
    layers[1](inputs[dist.get_rank()]).square().sum().backward()
    gradients = [each.grad.full_tensor() for each in layers[1].parameters()]
    assert_close(gradients, [each.grad for each in layers[0].parameters()])


def test_a_copy_works_under_autocast_and_inference():
    layer, hidden = copy.deepcopy(Layer()), torch.randn(2, 5, WIDTH)
    wanted = layer.experts(hidden, *(routing := layer.router(hidden))[:2])
    with torch.autocast("cpu"), torch.inference_mode():
        assert_close(layer.router(hidden), routing)
        assert_close(layer.experts(hidden, *routing[:2]), wanted.bfloat16(), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("policy", [None, "full", "selective"])
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero_bubble"])
@on_ranks(4)
def test_overlap_changes_no_gradient(schedule, policy):
    """Nor any dropout mask, with stages of unequal depth."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pipeline", "expert"))
    depths, results = [1, 3, 2, 1][: 4 if schedule == "interleaved" else 2], []
    table = Timetable.generate(schedule, 2, 7, len(depths) // 2, overlaps=True)
    for overlap in (False, True):
        torch.manual_seed(0)
        stages = [nn.Sequential(*(Layer(mesh["expert"]) for _ in range(n))) for n in depths]
        for layer in (each for stage in stages for each in stage) if policy else ():
            checkpoint_wrapper(layer, policy)
        torch.manual_seed(dist.get_rank())
        inputs = [torch.randn(3 + 2 * n + dist.get_rank(), WIDTH) for n in range(7)]
        pipeline = Pipeline(stages, mesh["pipeline"], table, overlap=overlap)
        with torch.profiler.profile() as profile:
            loss = pipeline.step(inputs, lambda output, _: output.square().sum())
        events = profile.profiler.kineto_results.events()  # profile.events() takes seconds.
        threads = {each.start_thread_id() for each in events if each.name().startswith("experts")}
        assert len(threads) == 1 + overlap
        gradients = [x.grad for x in nn.ModuleList(stages).parameters() if x.grad is not None]
        results.append([loss, *(x.to_local() if hasattr(x, "to_local") else x for x in gradients)])
    assert_close(*results, rtol=0, atol=0)


def fail_in_a_pair():
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("pipeline", "expert"))

    def loss(output, micro_batch):
        if micro_batch == 2:
            raise ValueError("no third")
        return output.sum()

    stage = nn.Sequential(Layer(mesh["expert"]), Layer(mesh["expert"]))
    with pytest.raises(ValueError, match="no third"):
        Pipeline([stage], mesh["pipeline"], overlap=True).step([*torch.randn(4, 3, WIDTH)], loss)


def test_an_error_in_a_pair_ends_both_passes():
    run_ranks(2, fail_in_a_pair, deadline=30)


def lose_a_rank(scheduling):
    module = GroupedExperts(WIDTH, INNER, EXPERTS, line_of_ranks(), scheduling)
    output = module(torch.randn(9, WIDTH), torch.rand(9, 2), choices("any", 9))
    if dist.get_rank() == 1:
        os._exit(1)
    with pytest.raises((PeerLost, RuntimeError), match=r"[Rr]ank 1"):
        output.sum().backward()


@pytest.mark.parametrize("scheduling", ["phases", "O0", "O1"])
def test_a_lost_rank_is_named(scheduling):
    run_ranks(2, lose_a_rank, scheduling, casualties=[1], deadline=30)


@on_ranks(2)
def test_mistakes():
    with pytest.raises(UsageError, match=r"5 experts / 2 ranks = 2\.5"):
        GroupedExperts(4, 4, 5, line_of_ranks())
    with pytest.raises(UsageError, match="top_k=3 is not from 1 to the 2 experts"):
        TokenChoiceTopKRouter(4, 4, 3, groups=2)
    with pytest.raises(UsageError, match="'tanh' is none of softmax, sigmoid"):
        TokenChoiceTopKRouter(4, 4, 1, scores="tanh")
    experts, hidden = GroupedExperts(4, 4, 2), torch.ones(1, 4)
    with pytest.raises(UsageError, match="chose expert 2, but they are numbered from 0 to 1"):
        experts(hidden, torch.ones(1, 1), torch.tensor([[2]]))
    with pytest.raises(UsageError, match="do not fit"):
        experts(torch.ones(1, 5), torch.ones(1, 1), torch.tensor([[0]]))
    dtype = [torch.float16, torch.bfloat16][dist.get_rank()]
    with pytest.raises(UsageError, match="4 x Half and its rank 1 of 4 x BFloat16"):
        shared = GroupedExperts(4, 4, 2, line_of_ranks()).to(dtype)
        shared(hidden.to(dtype), torch.ones(1, 1), torch.tensor([[0]]))
    with pytest.raises(UsageError, match="plain tensors"):
        experts(distribute_tensor(hidden, line_of_ranks()), torch.ones(1, 1), torch.tensor([[0]]))
