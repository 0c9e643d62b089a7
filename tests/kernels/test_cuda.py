"""What only CUDA has: the choice among kernels, their fallbacks, streams and huge offsets."""

from itertools import accumulate

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu
from torch.profiler import ProfilerActivity, profile

from plait._native import core

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available() or torch.version.hip, reason="needs CUDA"),
]
GPU = torch.device("cuda", 0)
BF16, FP32 = torch.bfloat16, torch.float32


def draw(*shape, dtype=BF16):
    return torch.randn(shape, device=GPU, dtype=dtype)


def assert_near(got, want, precision=None):
    tolerance = 2e-2 if (precision or got.dtype) == BF16 else 1e-4
    assert (got.double() - want).norm() <= tolerance * want.norm() + 1e-6


def assert_same_function(fused, plain, inputs):
    """Compares outputs and gradients with fp64, and returns the ATen operators that `fused` ran."""
    exact = [each.detach().double().requires_grad_() for each in inputs]
    want = plain(*exact)
    grad = draw(*want.shape, dtype=inputs[0].dtype)
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        got = fused(*(each.requires_grad_() for each in inputs))
        grads = torch.autograd.grad(got, inputs, grad)
    assert_near(got, want)
    for ours, theirs in zip(grads, torch.autograd.grad(want, exact, grad.double()), strict=True):
        assert_near(ours, theirs, inputs[0].dtype)
    return {event.name for event in trace.events()}


def needs(*, generation=0, gib=0):
    torch.cuda.empty_cache()
    if torch.cuda.get_device_capability(GPU)[0] < generation:
        pytest.skip(f"needs compute capability {generation}")
    if torch.cuda.mem_get_info(GPU)[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB")


def check_attention(lengths, inputs):
    documents = core.Documents(torch.tensor([0, *accumulate(lengths)]), GPU)

    def plain(*tensors):
        pieces = zip(*(each.transpose(0, 1).split(lengths, 1) for each in tensors), strict=True)
        options = dict(is_causal=True, scale=0.2, enable_gqa=True)
        outputs = [scaled_dot_product_attention(*piece, **options) for piece in pieces]
        return torch.cat(outputs, 1).transpose(0, 1)

    return assert_same_function(lambda *qkv: core.attention(*qkv, documents, 0.2), plain, inputs)


@pytest.mark.parametrize(
    ("allowed", "dtype", "lengths", "width", "operator"),
    [
        ("CUDNN FLASH", BF16, [256], 128, "_scaled_dot_product_cudnn_attention_backward"),
        ("CUDNN FLASH", BF16, [128] * 3, 64, "_scaled_dot_product_cudnn_attention_backward"),
        ("CUDNN FLASH", BF16, [128, 1, 255], 64, "_flash_attention_backward"),
        ("CUDNN FLASH", BF16, [37, 37], 24, "_flash_attention_backward"),
        ("FLASH", BF16, [128] * 2, 256, "_flash_attention_backward"),
        ("FLASH EFFICIENT", FP32, [70, 1, 301], 40, "_efficient_attention_backward"),
        ("FLASH EFFICIENT", BF16, [70, 9], 264, "_efficient_attention_backward"),
        ("FLASH EFFICIENT", BF16, [70, 9], 20, "bmm"),
        ("FLASH EFFICIENT", BF16, [1, 1, 1], 64, "bmm"),
        ("", BF16, [128] * 2, 64, "bmm"),
    ],
)
def test_attention_takes_the_kernel_that_suits_it(allowed, dtype, lengths, width, operator):
    needs(generation=8)
    kernels = [getattr(SDPBackend, f"{name}_ATTENTION") for name in allowed.split()]
    inputs = [draw(sum(lengths), heads, width, dtype=dtype) for heads in (6, 2, 2)]
    with sdpa_kernel([*kernels, SDPBackend.MATH], set_priority=True):
        assert f"aten::{operator}" in check_attention(lengths, inputs)


def plain_swiglu(gate, up):
    return silu(gate) * up


def plain_norm(x, residual, weight):
    return rms_norm(x + residual, weight.shape, weight, 0.01) + x + residual


def fused_norm(*inputs):
    return sum(core.rms_norm(*inputs, 0.01))


def test_views_that_start_between_vectors_are_safe():
    def shifted(*shape):
        return draw(torch.Size(shape).numel() + 1)[1:].view(shape)

    assert_same_function(core.gated, plain_swiglu, [shifted(5, 64), shifted(5, 64)])
    inputs = [shifted(5, 64), shifted(5, 64), shifted(64)]
    assert "aten::_fused_rms_norm" in assert_same_function(fused_norm, plain_norm, inputs)
    check_attention([30, 7], [shifted(37, heads, 64) for heads in (4, 2, 2)])


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("width", [35, 64])
def test_plaits_own_kernels_run_on_the_current_stream(dtype, width):
    with torch.cuda.stream(torch.cuda.Stream(GPU)):
        for _ in range(2):  # The first round loads kernels, which waits for the device.
            gate, up = draw(9, width, dtype=dtype), draw(9, width, dtype=dtype)
            torch.cuda._sleep(100_000_000)
            gate.add_(3)  # A kernel on another stream would run before this.
            assert_near(core.gated(gate, up), plain_swiglu(gate.double(), up.double()))
        operators = assert_same_function(core.gated, plain_swiglu, [gate, up])
    assert "aten::silu" not in operators, "Plait was built without nvcc, or the driver is too old"


@pytest.mark.parametrize("dtype, of_weight", [(BF16, BF16), (BF16, FP32), (FP32, FP32)])
@pytest.mark.parametrize("rows, width", [(70_001, 128), (301, 3), (1037, 2048), (3, 7171)])
def test_norms_with_teams_of_every_size(dtype, of_weight, rows, width):
    inputs = [*draw(2, rows, width, dtype=dtype), draw(width, dtype=of_weight)]
    operators = assert_same_function(fused_norm, plain_norm, inputs)
    assert not operators & {"aten::rsqrt_", "aten::_fused_rms_norm"}


def test_offsets_pass_two_to_the_31():
    needs(gib=30)
    tokens, last = 2**31 // 1024 + 3, slice(-5, None)
    gate, up = draw(tokens, 8, 128).requires_grad_(), draw(tokens, 8, 128)
    output = core.gated(gate, up)
    [grad] = torch.autograd.grad(output, gate, up)
    exact = gate[last].detach().double().requires_grad_()
    want = plain_swiglu(exact, up[last].double())
    assert_near(output[last], want)
    assert_near(grad[last], torch.autograd.grad(want, exact, up[last].double())[0])
    del output, grad

    cos, sin = (draw(tokens, 64).repeat(1, 2) for _ in range(2))
    first, second = (tail := up[last].double()).chunk(2, -1)
    want = tail * cos[last, None] + torch.cat([-second, first], -1) * sin[last, None]
    assert_near(core.rope(up, cos, sin)[last], want)


def test_a_chunk_of_logits_passes_two_to_the_31():
    needs(gib=12)
    vocabulary = 2**20 + 2048
    hidden, weight = draw(2048, 16).requires_grad_(), draw(vocabulary, 16) / 4
    targets = torch.randint(vocabulary, (2048,))
    core.linear_cross_entropy(hidden, weight, targets, 1.0).backward()
    exact = hidden[-3:].detach().double().requires_grad_()
    logits = exact @ weight.double().T
    torch.nn.functional.cross_entropy(logits, targets[-3:].to(GPU), reduction="sum").backward()
    assert_near(hidden.grad[-3:], exact.grad)
