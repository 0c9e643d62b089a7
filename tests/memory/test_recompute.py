"""checkpoint_wrapper, beside the same module without it."""

import copy
import gc
import weakref
from collections import Counter

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from parallel.models import Decoder, assert_same_gradients, split
from plait import (
    SwapManager,
    UsageError,
    checkpoint_wrapper,
    fully_shard,
    init_device_mesh,
    loss_parallel,
    swap_wrapper,
)
from ranks import on_ranks

POLICIES = {
    "full": "full",
    "selective": "selective",
    "keep all": lambda call: "save",
    "swap all": lambda call: "swap",
    "patterns": {"*dropout*": "save", "aten::tanh": "swap", "bernoulli*": "save"},
}


class Noisy(nn.Module):
    """Changes a GEMM's result in place, draws twice, and takes and gives containers."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(37, 53), nn.Linear(53, 37)

    def forward(self, pair, *, gain=1.0):
        wide = nn.functional.dropout(self.up(pair[0]).mul_(gain).tanh(), 0.5)
        wide = wide * torch.rand_like(wide)
        heads = wide.view(1, 1, -1, 53)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads).view_as(wide)
        return {"out": self.down(mixed).sigmoid() + pair[1], "count": 3}


def outcome(wrap, device="cpu", autocast=False):
    torch.manual_seed(0)
    layers = [wrap(Noisy().to(device)) for _ in range(3)]
    hidden = start = torch.randn(41, 37, device=device, requires_grad=True)
    with torch.autocast(device, enabled=autocast):
        for layer in layers:
            hidden = layer((hidden, hidden), gain=0.5)["out"]
    loss = hidden.square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    gradients = [each.grad for layer in layers for each in layer.parameters()]
    return loss, start.grad, gradients, torch.rand(3, device=device)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("policy", POLICIES)
def test_gradients_and_the_next_draw_are_the_same(policy, autocast, device, tmp_path):
    manager = SwapManager(tmp_path)

    def wrap(layer):
        return checkpoint_wrapper(layer, POLICIES[policy], manager=manager, swap_inputs=autocast)

    tolerance = 0 if device == "cpu" else 1e-2 if autocast else 1e-5
    got, wanted = outcome(wrap, device, autocast), outcome(lambda x: x, device, autocast)
    assert_close(got, wanted, rtol=tolerance, atol=tolerance)
    assert manager.traffic().bytes > 0 or policy not in ("swap all", "patterns")


def test_regions_nest_with_each_other_and_with_torchs():
    def wrap(layer):
        stock = layer.down.forward
        layer.down.forward = lambda x: checkpoint(stock, x, use_reentrant=False)
        checkpoint_wrapper(layer.up, "selective")
        return checkpoint_wrapper(checkpoint_wrapper(layer), "selective")

    assert_close(outcome(wrap), outcome(lambda x: x), rtol=0, atol=0)


def operators_in(function):
    with torch.profiler.profile() as profile:
        function()
    return Counter(event.name for event in profile.events())


@pytest.mark.parametrize("policy, again", [("full", 1), ("selective", 0)])
def test_only_what_the_policy_drops_runs_again(policy, again):
    model = checkpoint_wrapper(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)), policy)
    loss = model(torch.ones(4, 3)).sum()
    with torch.profiler.profile() as profile:
        loss.backward()
    # A kept product is still asked for, but only one that runs copies its bias.
    copiers = [x.cpu_parent.name for x in profile.events() if x.name == "aten::copy_"]
    assert copiers.count("aten::addmm") == again
    assert "aten::tanh" in {event.name for event in profile.events()}


def test_activations_are_freed_and_nothing_leaks():
    storages = []
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    model[1].register_forward_hook(lambda *x: storages.append(weakref.ref(x[2].untyped_storage())))
    gc.disable()
    try:
        kept = model(torch.ones(4, 3))
        output = checkpoint_wrapper(model)(inputs := torch.ones(4, 3))
        assert [each() is None for each in storages] == [False, True]
        storages.append(weakref.ref(inputs.untyped_storage()))
        del kept, inputs, output
        assert [each() for each in storages] == [None] * 3
    finally:
        gc.enable()


def test_names_copies_and_hooks_are_as_before():
    model, calls = checkpoint_wrapper(nn.Sequential(nn.Linear(3, 5), nn.Tanh()), "selective"), []
    twin = copy.deepcopy(model)
    twin.register_forward_hook(lambda *_: calls.append(1))
    twin(torch.ones(3)).sum().backward()
    assert [*twin.state_dict()] == ["0.weight", "0.bias"] and calls == [1]
    assert twin[0].weight.grad is not None and model[0].weight.grad is None


class Fickle(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.runs = body, 0

    def forward(self, x):
        self.runs += 1
        return self.body(x, self.runs)


@pytest.mark.parametrize(
    "body, message",
    [
        (
            lambda x, n: x[:n].exp(),
            r"In part, saved tensor 1 was first Float \[1\] .* now Float \[2\]",
        ),
        (lambda x, n: x.exp() if n == 1 else x + 1, "In part, it first saved 1 tensors and now 0"),
        (
            lambda x, n: x.exp().add_(1),
            r"In part, the tensor of shape \[5\] that ExpBackward0 needs",
        ),
        (lambda x, n: x.add_(1).exp(), "Input 1 of part was changed in place while it ran"),
    ],
)
def test_a_region_that_cannot_be_repeated_is_named(body, message):
    region = checkpoint_wrapper(Fickle(body), name="part")
    with pytest.raises((RuntimeError, UsageError), match=message):
        region(torch.ones(5, requires_grad=True) * 2).sum().backward()


def test_wrong_policies_are_refused():
    with pytest.raises(UsageError, match="'most' is not full, selective"):
        checkpoint_wrapper(nn.Tanh(), "most")
    with pytest.raises(UsageError, match="says 'keep'"):
        checkpoint_wrapper(nn.Tanh(), {"mm": "keep"})
    with pytest.raises(UsageError, match="Tanh swaps, but has no SwapManager"):
        checkpoint_wrapper(nn.Tanh(), swap_inputs=True)(torch.ones(2, requires_grad=True))


def collectives_of(model, ids):
    def step():
        with loss_parallel():
            nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()

    return {name: count for name, count in operators_in(step).items() if "c10d" in name}


@pytest.mark.parametrize("mc2", [False, True])
@pytest.mark.parametrize("policy", ["full", "selective"])
@on_ranks(4)
def test_with_sharding_tensor_parallelism_and_swap(policy, mc2, tmp_path):
    """Nothing is gathered twice, and the selective policy repeats no communication at all."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    plain, ids, manager = Decoder(), torch.randint(13, (31, 21)), SwapManager(tmp_path)
    models = [split(copy.deepcopy(plain), mesh["tp"], mc2) for _ in range(2)]
    for block in models[0].blocks:
        swap_wrapper(checkpoint_wrapper(block, policy), manager)
    for model in models:
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh["dp"], reshard_after_forward=True)
    with_it, without, _ = (collectives_of(each, ids) for each in [*models, plain])
    assert_same_gradients(models[0], plain)
    assert without and (with_it == without) == (policy == "selective")
    assert manager.traffic().bytes > 0


@on_ranks(2)
def test_a_region_around_sharded_modules():
    torch.manual_seed(0)
    plain, ids = Decoder(), torch.randint(13, (3, 5))
    model = copy.deepcopy(plain)
    for module in [*model.blocks, model]:
        fully_shard(module)
    for each in (checkpoint_wrapper(model, "selective"), plain):
        collectives_of(each, ids)
    assert_same_gradients(model, plain)


def test_a_kept_result_never_goes_to_another_call():
    class Cached(nn.Linear):
        cache = None

        def forward(self, x):
            if self.cache is None:
                self.cache = torch.ones(4, 4) @ torch.ones(4, 4)
            return (x @ self.weight).sin() + self.cache

    module = checkpoint_wrapper(Cached(4, 4), "selective")
    with pytest.raises(RuntimeError, match="In Cached, aten::mm first ran 2 times and now 1"):
        module(torch.randn(4, 4)).sum().backward()


def test_a_compiled_function_runs_inside_a_region():
    plain = nn.Linear(5, 7)
    wrapped = nn.Sequential(torch.compile(copy.deepcopy(plain), backend="aot_eager"), nn.Tanh())
    inputs = torch.randn(3, 5)
    checkpoint_wrapper(wrapped)(inputs).sum().backward()
    plain(inputs).tanh().sum().backward()
    assert_close(wrapped[0].weight.grad, plain.weight.grad)


def test_after_fake_tensors():
    """They make a CUDA build of torch count a GPU on a host that has none."""
    with FakeTensorMode():
        torch.ones(2).sin()
    torch.testing.assert_close(outcome(checkpoint_wrapper), outcome(lambda x: x))
