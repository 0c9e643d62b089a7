"""The CPU's loops at sizes that threads share. Small whole numbers make every sum exact."""

import math
import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from plait.compiler.backend import compile_graph

pytestmark = pytest.mark.usefixtures("graphs")


@pytest.fixture(autouse=True)
def three_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


def compiled(function, *inputs, mode="fake"):
    executable = compile_graph(make_fx(function, tracing_mode=mode)(*inputs))
    return lambda *values: executable(list(values))


def whole(*shape):
    return torch.randint(-2, 3, shape).float()


def halves(x):
    first, second = (x * 2).chunk(2, -1)
    return [torch.cat([-second, first], -1) + x]


CASES = {  # With the number of kernels.
    "pieces": (lambda x: [x * x + 1], (100_003,), 1),
    "pieces of rows": (lambda x: [x * x[:1]], (3, 40_001), 1),
    "whole sum": (lambda x: [(x * x).sum(), x.amax()], (301, 333), 1),
    "rows and columns": (lambda x: [(x * x.sum(1, keepdim=True)).sum(0), x + 1], (1001, 77), 1),
    "middle": (lambda x: [x - x.amin(1, keepdim=True)], (19, 67, 53), 1),
    "columns, used again": (lambda x: [x * x.sum(0)], (701, 131), 2),
    "long rows": (lambda x: [(x + 1) * (x + 1).amax(1, keepdim=True)], (33, 9001), 1),
    "transposed": (lambda x: [(x.t() * 2).contiguous() + 1], (401, 203), 1),
    "neighbouring rows": (lambda x: [(x * x).diff(dim=0)], (701, 131), 2),
    "halves": (halves, (37, 29, 74), 1),
}


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize("case", CASES)
def test_threads_share_a_kernel(graphs, case, mode):
    function, shape, kernels = CASES[case]
    run = compiled(function, whole(*shape), mode=mode)
    for sizes in [shape, [size + 6 for size in shape], [4] * len(shape)][
        : 1 + 2 * (mode != "fake")
    ]:
        x = whole(*sizes)
        assert_close(run(x), function(x), rtol=0, atol=0)
    assert mode == "symbolic" or len(graphs[0].kernels) == kernels, graphs[0].report


def test_a_sum_over_many_rows_keeps_its_bits():
    x = torch.rand(1_000_000, 2)
    (found,) = compiled(lambda x: [x.sum(0)], x)(x)
    assert_close(found, x.double().sum(0).float(), rtol=2e-6, atol=0)


def test_reductions_survive_the_folding_of_their_terms():
    def function(x):
        ones = torch.ones_like(x)
        return [(x * -1).sum(1), (x * 0).sum(1), (x * 0).prod(0), ones.sum(1), (ones == 0).any()]

    x = whole(5, 7).long()
    assert_close(compiled(function, x)(x), function(x))


def test_a_symbolic_padding_may_change_its_sign():
    def function(x):
        return [torch.nn.functional.pad(x * 2, (8 - x.shape[1], 0), value=5) + 1]

    for traced in (5, 12):
        run = compiled(function, whole(3, traced), mode="symbolic")
        for x in (whole(3, 5), whole(3, 8), whole(3, 12)):
            assert_close(run(x), function(x))


def test_a_long_chain_is_cut(graphs):
    def function(x):
        for _ in range(130):
            x = x + 1
        return [x]

    x = whole(5)
    assert_close(compiled(function, x)(x), function(x))
    assert len(graphs[0].kernels) == 2, graphs[0].report


def random_step(draw, x, earlier):
    dim = draw.randrange(x.dim())
    size = x.shape[dim]
    alike = [each for each in earlier if each.shape == x.shape]
    factors = [each for each in range(2, size) if size % each == 0]
    return draw.choice(
        [
            lambda: x.transpose(dim, draw.randrange(x.dim())),
            lambda: x.flatten(dim, min(dim + 1, x.dim() - 1)),
            lambda: x.unflatten(dim, (draw.choice(factors), -1)) if factors else -x,
            lambda: torch.cat(
                [x.narrow(dim, size // 2, size - size // 2), -x.narrow(dim, 0, size // 2)], dim
            ),
            lambda: x - x.sum(dim, keepdim=True).clamp(-1, 1),
            lambda: torch.maximum(x, x.narrow(dim, size - 1, 1)),
            lambda: (x + draw.choice(alike)).contiguous(),
            lambda: x - draw.choice(alike).amax(dim, keepdim=True),
        ]
    )()


@pytest.mark.parametrize("seed", range(20))
def test_fusing_through_views_keeps_every_dependence(seed):
    def function(x):
        draw, values = random.Random(seed), [x * 2]
        for _ in range(8):
            values.append(random_step(draw, values[-1], values))
        return [values[-1] + 1, draw.choice(values).sum(0)]

    x = whole(*random.Random(seed).sample([4, 12, 12, 18, 64, 64], 3))
    assert_close(compiled(function, x)(x), function(x), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["exp", "erf", "tanh", "log", "log1p", "expm1"])
def test_polynomials_are_within_a_few_roundings(graphs, name):
    magnitudes = torch.cat([torch.logspace(-30, 38, 4001), torch.linspace(0, 90, 90_001)])
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([math.inf, -math.inf, math.nan])])
    (found,) = compiled(lambda x: [getattr(x, name)()], x)(x)
    assert len(graphs[0].kernels) == 1
    assert_close(found, getattr(x.double(), name)().float(), rtol=6e-7, atol=2e-38, equal_nan=True)
    if name in ("erf", "tanh"):
        assert found[x.abs() > 10].abs().eq(1).all() and found[:-1].abs().max() == 1


def test_bfloat16_rounds_as_torch_does():
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32)[:, None] << 16
    x = (high | torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF]).int()).view(torch.float32)
    (found,) = compiled(lambda x: [x.bfloat16()], x)(x)
    assert_close(found, x.bfloat16(), rtol=0, atol=0, equal_nan=True)
