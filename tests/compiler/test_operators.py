"""Each operator that the compiler decomposes, against eager mode."""

import itertools
import math
import operator

import pytest
import torch
import torch.nn.functional as F
from torch._functorch.aot_autograd import aot_function
from torch.testing import assert_close

from compiler.judge import compile_joint, with_gradients
from plait.compiler import report
from plait.compiler.backend import compile_graph

aten = torch.ops.aten
ROWS, COLUMNS = 9, 37
NOTHING = torch.empty(0, dtype=torch.bfloat16)
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -3.0, 200.0, -200.0]
ALL_DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
ALL_DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def each(*names, of=torch):
    return lambda x, y: [getattr(of, name)(x) for name in names]


# Each takes two tensors of ROWS by COLUMNS. These also get every pair of SPECIAL values.
ELEMENTWISE = {
    "sums": lambda x, y: [x + y, x - y, torch.rsub(x, y), 2 - x, x + 0.1, x.add(y, alpha=-3)],
    "scalars": lambda x, y: [f.Scalar(x, 3) for f in (aten.add, aten.sub, aten.mul, aten.div)],
    "products": lambda x, y: [x * y, x / y, x / 3, 3 / x, -x],
    "roots": each("sqrt", "rsqrt", "reciprocal", "abs"),
    "exponentials": each("exp", "expm1", "tanh", "erf", "sigmoid"),
    "logarithms": each("log", "log2", "log10", "log1p"),
    "whole powers": lambda x, y: [x**n for n in (0, 1, 2, 3, 4, -1, -2)],
    "half powers": lambda x, y: [x**n for n in (1.5, 2.5, -1.5)],
    "rounding": each("floor", "ceil", "trunc", "round", "sign"),
    "sgn": lambda x, y: [x.detach().sgn()],
    "ternary": lambda x, y: [x.addcmul(x, y, value=2), x.addcdiv(x, y, value=0.5)],
    "lerp": lambda x, y: [x.lerp(y, 0.25), x.lerp(y, 0.75), x.lerp(y, y)],
    "extremes": lambda x, y: [x.maximum(y), x.minimum(y), x.clamp_min(y), x.clamp_max(y)],
    "clamp": lambda x, y: [x.clamp(-0.5, 1), x.clamp_min(0), x.clamp_max(1), x.clamp(y, y + 1)],
    "choices": lambda x, y: [x.where(x > y, y), x.masked_fill(y < 0, 7), x.where(y > 0, 0.3)],
    "tensor fill": lambda x, y: [x.masked_fill(y < 0, y[1, 0].detach())],
    "nan_to_num": lambda x, y: [x.nan_to_num(), x.nan_to_num(1, 2, 3)],
    "comparisons": lambda x, y: [x == y, x != y, x < y, x <= y, x > y, x >= y],
    "thresholds": lambda x, y: [x == 1, x != 1, x < 0.3, x <= 0.3, x > 0.3, x >= 0.3],
    "tests": each("isnan", "isinf", "logical_not"),
    "logic": lambda x, y: [x.logical_and(y), x.logical_or(y), x.logical_xor(y), x.bool()],
    "tanh gelu": lambda x, y: [F.gelu(x, approximate="tanh")],
    "silu": each("silu", of=F),
    "mish": each("mish", of=F),
    "softplus": lambda x, y: [F.softplus(x), F.softplus(y, 2, 1)],
    "elu": lambda x, y: [F.elu(x, 0.5), F.selu(y)],
    "logsigmoid": each("logsigmoid", of=F),
    "rectifiers": lambda x, y: [F.relu(x), F.leaky_relu(x, 0.25), F.threshold(y, 0.5, 2)],
    "hard": lambda x, y: [F.hardtanh(x), F.hardsigmoid(x), F.hardswish(y)],
    "errors": lambda x, y: [
        loss(x, y, reduction="none") for loss in (F.mse_loss, F.huber_loss, F.smooth_l1_loss)
    ],
}
# These get rows that have some of those values, and one of minus infinity alone.
ROWWISE = {
    "sum": lambda x, y: [x.sum(), x.sum(0), y.sum(-1, True), y.sum(1, dtype=torch.float32)],
    "mean": lambda x, y: [x.mean(), x.mean(0, True), y.mean((0, 1))],
    "amax": lambda x, y: [x.amax(1), x.amin(0, True), y.max(), y.min()],
    "without indices": lambda x, y: [x.detach().max(1).values, x.detach().min(0).values],
    "prod": lambda x, y: [x.detach()[:, :5].prod(1), y.detach()[:2, :3].prod()],
    "any": lambda x, y: [(x > 2).any(), (x > 2).any(1), x.relu().any((0,)), (x > 0).any(())],
    "all": lambda x, y: [(x > -2).all(), (x > -2).all(1), x.relu().all((0,), True)],
    "var": lambda x, y: [x.var(1), x.std(0, correction=0), (y + 100).var()],
    "norm": lambda x, y: [torch.linalg.vector_norm(x, n, 1) for n in (1, 2, math.inf, -math.inf)],
    "logsumexp": lambda x, y: [x.logsumexp(1), y.logsumexp((0, 1), True)],
    "softmax": lambda x, y: [x.softmax(1), y.softmax(0)],
    "safe softmax": lambda x, y: [aten._safe_softmax(x, -1), aten._safe_softmax(y, 0, torch.float)],
    "log_softmax": lambda x, y: [x.log_softmax(1), y.log_softmax(0)],
    "layer_norm": lambda x, y: [F.layer_norm(x, [COLUMNS], y[-1], y[-2]), F.layer_norm(y, y.shape)],
    "rms_norm": lambda x, y: [F.rms_norm(x, [COLUMNS], y[-1])],
    "views": lambda x, y: [
        *(x.view(3, 3, -1).permute(2, 0, 1), x.t(), x[None].expand(2, -1, -1), x[1:, 2:-3][2]),
        *(x[None].squeeze(), x[None].squeeze(0), x[None].squeeze((0,)), aten.alias(x)),
        *(*y.split(20, 1), *y.split([2, 7]), *y[:2].unbind(), aten._unsafe_view(y * 2, [-1])),
        *(y.detach()[:, ::2] * 2, y.detach().diagonal(1) * 2, y.detach().unfold(1, 4, 3) * 2),
    ],
    "rarer views": lambda x, y: [
        *(x.transpose(0, 1) * 2, aten._reshape_alias(x, [ROWS * COLUMNS], [1])),
        *(*y.unsafe_split(5), *y.unsafe_split_with_sizes([30, 7], 1)),
    ],
    "rarer copies": lambda x, y: [
        aten.lift_fresh_copy(x.detach()),
        torch.ops.prims.convert_element_type(y.detach(), torch.float16),
    ],
    "copies": lambda x, y: [x.t().contiguous(), x.double(), aten.copy(x.detach(), y[0].detach())],
    "fills": lambda x, y: [
        *(torch.zeros(3), torch.ones(2, 3), torch.full([5], 0.1), torch.scalar_tensor(2)),
        *(torch.zeros_like(x), torch.ones_like(x.t()), torch.full_like(x, 0.1) * y),
        *(x.new_zeros(2), x.new_ones(2), x.new_full([2], 7), aten.zero(x.detach())),
        *(aten.fill(x, 3), aten.fill(x, y[8, 0])),
    ],
    "cat": lambda x, y: [torch.cat([x, NOTHING, y]), torch.cat([x.float(), y[:, :3]], -1)],
    "stack": lambda x, y: [torch.stack([x, y], dim) for dim in (0, 1, -1)],
    "pad": lambda x, y: [F.pad(x, (1, 2, 0, 3), value=4), F.pad(y, (-2, 1, 1, -1))],
    "scatter": lambda x, y: [x.slice_scatter(y[:, :3], 1, -5, -2), x.select_scatter(y[0], 0, -1)],
    "glu": lambda x, y: [F.glu(x[:, 1:]), F.glu(y[1:], 0)],
}
TARGETS = torch.tensor([0, 36, -100, 5, 5, 17, -100, 1, 20])
# With infinity, eager mode's results depend on its library or its algorithm.
FINITE = {
    "gelu": each("gelu", of=F),
    "square roots": lambda x, y: [(x * x + 1) ** 0.5, (y * y + 1) ** -0.5],
    "var_mean": lambda x, y: [*torch.var_mean(x, 1), *torch.std_mean(y, 0, keepdim=True)],
    "mse": lambda x, y: [F.mse_loss(x, y), F.mse_loss(x, y, reduction="sum")],
    "huber": lambda x, y: [F.huber_loss(x, y, delta=0.5), F.smooth_l1_loss(x, y, beta=2)],
    "logistic": lambda x, y: [
        F.binary_cross_entropy_with_logits(x, y.detach().sigmoid()),
        F.binary_cross_entropy_with_logits(
            x, y.detach().sigmoid(), y[0].detach(), reduction="none", pos_weight=y[1].detach()
        ),
    ],
    "cross-entropy": lambda x, y: [
        F.cross_entropy(x, TARGETS),
        F.cross_entropy(y, TARGETS, reduction="none"),
        F.nll_loss(y.log_softmax(0), TARGETS),
        F.cross_entropy(x, TARGETS, y[0].detach().abs(), reduction="none"),
        F.cross_entropy(y[1], TARGETS[1], reduction="sum"),
    ],
}
CASES = ELEMENTWISE | ROWWISE | FINITE
LIBRARY_CALLS = {"aten.arange.default", "aten.nll_loss_forward.default"}


def draw(dtype, shape=(ROWS, COLUMNS)):
    x = torch.randn(shape) * 1.5
    if dtype.is_floating_point:
        return x.to(dtype)
    return x > 0 if dtype == torch.bool else (x * 3).long().to(dtype)


def with_specials(name, x, y):
    x, y = x.clone(), y.clone()
    special = torch.tensor(SPECIAL, dtype=x.dtype)
    if name in ELEMENTWISE:
        x[:, :9], y[:, :9] = special, special[:, None]
    else:
        x[0, 3], x[1, 36], x[2, 0], x[3], x[4, :2] = *special[:3], -math.inf, special[1:3]
        y[2, 5] = math.inf
    return x, y


def trainable(tensors):
    return [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]


def compiled_calls(graphs):
    return {call for graph in graphs for call in graph.calls}


def assert_all_close(got, expected, tolerance=0.0):
    for index, (one, other) in enumerate(zip(got, expected, strict=True)):
        assert_close(
            one,
            other,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, index=index: f"Result {index}: {text}",
        )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_values_and_gradients(name, dtype, graphs):
    function = CASES[name]
    inputs = [draw(dtype), draw(dtype)]
    cotangents = [torch.randn(y.shape).to(y.dtype) for y in function(*inputs)]
    run = compile_joint(function, trainable(inputs), cotangents)
    assert graphs[0].kernels
    assert compiled_calls(graphs) <= LIBRARY_CALLS, report()

    def eager(tensors):
        tensors = trainable(tensors)
        return with_gradients(function(*tensors), tensors, cotangents)

    got, expected = run(inputs, cotangents), eager(inputs)
    if dtype == torch.float32:
        assert_all_close(got, expected, 2e-5)
    else:
        # As near to eager mode, or to what it gives in float32, as the two are to each other.
        for one, other, wide in zip(got, expected, eager([x.float() for x in inputs]), strict=True):
            if other is None or not other.is_floating_point():
                assert_close(one, other)
                continue
            assert (one.dtype, one.stride()) == (other.dtype, other.stride())
            assert torch.equal(one.isnan(), other.isnan())
            error = torch.minimum((one - other).abs(), (one - wide).abs()).nan_to_num(0)
            own = (other - wide).abs().nan_to_num(0, 0).median()
            assert (error <= 4 * own + 2**-6 * (wide.abs().nan_to_num(0) + 1)).all()

    if name not in FINITE:
        inputs = with_specials(name, *inputs)
        got, expected = run(inputs, cotangents), eager(inputs)
        if dtype == torch.bfloat16:
            # Eager mode rounds each term of a gradient, so only NaN and infinity are compared.
            for results in (got, expected):
                results[-2:] = [x if x is None else x.where(~x.isfinite(), 0) for x in results[-2:]]
        assert_all_close(got, expected, 2e-5 if dtype == torch.float32 else 2**-6)


def check(function, inputs, tolerance=0.0):
    """Values alone."""
    expected = function(*inputs)
    unused = [torch.zeros(())] * len(expected)
    assert_all_close(compile_joint(function, inputs, unused)(inputs, unused), expected, tolerance)


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_mixed_dtypes(dtype, graphs):
    def function(x, *others):
        mixed = [f(x, y) for y in others for f in (torch.add, torch.maximum, torch.lt)]
        without_dims = [x == y[0] for y in others]
        converted = [x.abs().to(to) if dtype != torch.bool else x.to(to) for to in ALL_DTYPES]
        return [*mixed, *without_dims, *converted, x > 0.5, x != -1, x * 2, x + True, x.sum()]

    # Quarters are exact in every floating dtype.
    inputs = [draw(each, [COLUMNS]) for each in (dtype, *ALL_DTYPES)]
    check(function, [(x * 4).round() / 4 if x.is_floating_point() else x for x in inputs])
    assert not compiled_calls(graphs)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64], ids=str)
def test_integers(dtype, graphs):
    def function(x, y):
        bits = [x & y, x | y, x ^ y, ~x, x & 5, x | 5, x ^ 5]
        arithmetic = [x - y, x * y, -x, x.abs(), x**3, x.sign(), x.relu(), x.floor(), x.isinf()]
        reductions = [x.amax(1), x.amin(0), x.sum(1, dtype=dtype), x[:, :3].prod(1), x.any(1)]
        return [*bits, *arithmetic, *reductions, x.clamp(1, 4), x / y, x.clamp(0.5, 2.5)]

    check(function, [draw(dtype), draw(dtype)])
    assert not compiled_calls(graphs)


def test_any_byte_but_zero_is_true(graphs):
    def function(x, y):
        return [x & y, ~x, x == y, x.sum(), x.float(), x.where(y, ~x), x.all()]

    bytes_ = [torch.randint(0, 4, [COLUMNS], dtype=torch.uint8) * 64 for _ in range(2)]
    unused = [torch.zeros(())] * 7
    run = compile_joint(function, [x != 0 for x in bytes_], unused)
    got = run([x.view(torch.bool) for x in bytes_], unused)
    assert_all_close(got, function(*(x != 0 for x in bytes_)))
    assert not compiled_calls(graphs)


def test_tensors_without_dims(graphs):
    def function(x, y):
        elementwise = [CASES[name](x, y) for name in ("sums", "exponentials", "comparisons")]
        reductions = [x.sum(), x.mean(0), x.amax(-1), x.softmax(0), x.logsumexp(0), x.any()]
        return [*itertools.chain(*elementwise), *reductions, torch.stack([x, y])]

    check(function, [draw(torch.float32, []), draw(torch.float32, [])], 1e-6)
    assert not compiled_calls(graphs)


def test_empty_tensors_are_left_to_torch(graphs):
    def function(x, y):
        return [x.exp() + y, x.sum(0) + y, x.mean(0), x.softmax(1), torch.cat([x, y[None]]) * 2]

    check(function, [torch.empty(0, 5), torch.randn(5)])
    assert "an empty tensor" in report()
    assert graphs[0].kernels


@pytest.mark.parametrize(
    "function, dtype, reason",
    [
        (lambda x: x.exp(), torch.float64, "exp in float64"),
        (lambda x: x + x, torch.complex64, "the dtype complex64"),
        (lambda x: x * 2j, torch.float32, "complex"),
        (lambda x: x // 3, torch.int64, "an operator without a rule"),
        (lambda x: x**0.3, torch.float32, "no small multiple of a half"),
        (lambda x: x @ x.t(), torch.float32, "a matrix product"),
        (lambda x: x.max(1).indices, torch.float32, "a use of its result 1"),
        (lambda x: torch.cat([x] * 9), torch.float32, "more than 8 pieces"),
    ],
)
def test_the_rest_stays_a_call(function, dtype, reason, graphs):
    check(lambda x: [function(x)], [draw(torch.float32).to(dtype)], 1e-4)
    assert reason in report()
    assert not graphs[0].kernels


@pytest.mark.parametrize("eps", [None, 1e-3])
def test_fused_rms_norm(eps, graphs):
    """torch runs these two on GPUs only, so their graph is written by hand."""
    inputs = [draw(torch.float32) / 1000, draw(torch.float32, [COLUMNS]), draw(torch.float32)]
    graph = torch.fx.Graph()
    x, weight, gradient = nodes = [graph.placeholder(name) for name in ("x", "weight", "gradient")]
    forward = graph.call_function(aten._fused_rms_norm.default, (x, [COLUMNS], weight, eps))
    y, scale = (graph.call_function(operator.getitem, (forward, index)) for index in (0, 1))
    backward = graph.call_function(
        aten._fused_rms_norm_backward.default,
        (gradient, x, [COLUMNS], scale, weight, [True, True]),
    )
    graph.output(
        [y, *(graph.call_function(operator.getitem, (backward, index)) for index in (0, 1))]
    )
    for node, value in zip(nodes, inputs, strict=True):
        node.meta["val"] = value
    forward.meta["val"], backward.meta["val"] = (inputs[0], torch.empty(ROWS, 1)), inputs[:2]

    got = compile_graph(torch.fx.GraphModule({}, graph))(list(inputs))
    leaves = trainable(inputs[:2])
    expected = with_gradients(
        [F.rms_norm(leaves[0], [COLUMNS], leaves[1], eps)], leaves, inputs[2:]
    )
    assert_all_close(got, expected, 1e-4)
    assert not compiled_calls(graphs)


@pytest.mark.parametrize("probability", [0.5, 1.0])
def test_dropout_draws_what_eager_draws(probability, graphs):
    def function(x):
        return aten.native_dropout((x + 1).t(), probability, True)[0] * 2

    results = []
    x, gradient = draw(torch.float32).requires_grad_(), torch.randn(COLUMNS, ROWS)
    for run in (function, aot_function(function, compile_graph)):
        run(x)
        torch.manual_seed(1)
        results.append([*with_gradients([run(x)], [x], [gradient]), torch.rand(3)])
    assert_all_close(*results)
    assert graphs[0].calls == ["plait.keep"]
    assert [len(graph.kernels) for graph in graphs] == [1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_another_graph_finds_the_maximum_again(dtype, graphs):
    """As backward does when it computes its inputs again."""

    def scores(x, y):
        e = ((x * y + x) / 3).exp()
        return e / e.sum(0) + x

    x, y, unused = draw(dtype), draw(dtype), [torch.zeros(())]
    forward = compile_joint(lambda x, y: [scores(x, y).amax(1, True)], [x, y], unused)
    inputs = [x, y, *forward([x, y], unused)]
    backward = compile_joint(lambda x, y, most: [scores(x, y) == most], inputs, unused)
    assert backward(inputs, unused)[0].any(1).all()
    assert not compiled_calls(graphs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_masks_and_explicit_casts_are_eagers(dtype, graphs):
    def function(x, y):
        z = (x * y + 0.1) / 3
        return [z > x, z - x * y / 3 > 0.1 / 3, (z * 1000).int(), z.amax(1), z.relu()]

    check(function, [draw(dtype, [300, COLUMNS]), draw(dtype, [300, COLUMNS])])
    check(lambda x: [x.bfloat16().float(), x.half().double()], [draw(torch.float32)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_softmax_of_huge_products_is_finite(dtype, graphs):
    def function(x):
        scores = x * 1.1e12
        return [(x * 1.3e12).softmax(1), scores.softmax(1), scores]

    check(function, [torch.randperm(ROWS * COLUMNS).view(ROWS, -1).remainder(101).to(dtype)], 1e-6)


def test_outputs_have_the_storage_that_eager_gives_them(graphs):
    def function(x):
        y = x.exp()
        return [
            y,
            x.exp(),
            y.clone(),
            x.clone(),
            x * 1,
            x**1,
            torch.cat([x]),
            x.sum(0)[None].sum(0),
        ]

    x, unused = draw(torch.float32), [torch.zeros(())] * 8
    outputs = compile_joint(function, [x], unused)([x], unused)
    assert len({each.untyped_storage().data_ptr() for each in (x, *outputs)}) == 9
    assert_all_close(outputs, function(x), 1e-6)
