"""The attention that compiled graphs call, beside ATen's."""

import pytest
import torch
from torch.profiler import profile

import plait._native  # noqa: F401 (it registers the operators)
from plain import visible

NAME = "_scaled_dot_product_flash_attention_for_cpu"
TOKENS = 37
CAUSAL = visible([TOKENS])


def bias_of(sees, hidden=-torch.inf):
    return torch.where(sees, 0.0, hidden)


def changed(bias, *place, to):
    bias[place] = to
    return bias


# Whether it is causal, the number of keys, the bias, and whether Plait's kernel can take that.
CASES = {
    "causal": (True, TOKENS, None, True),
    "causal with more keys": (True, 41, None, True),
    "causal with fewer keys": (True, 5, None, True),
    "open": (False, 101, None, True),
    "a window": (False, TOKENS, bias_of(visible([TOKENS], 6), torch.finfo().min), True),
    "each row's documents": (
        False,
        TOKENS,
        bias_of(torch.stack([visible([1, 30, 6]), visible([20, 17], 9)]))[:, None],
        True,
    ),
    "padding": (False, TOKENS, bias_of(torch.arange(TOKENS) < 30)[None, None, None], True),
    "a hole": (False, TOKENS, changed(bias_of(CAUSAL), 9, 4, to=-torch.inf), False),
    "a true bias": (False, TOKENS, changed(bias_of(CAUSAL), 9, 9, to=0.5), False),
    "a blind query": (False, TOKENS, changed(bias_of(CAUSAL), 0, 0, to=-torch.inf), False),
    "a mask that moves back": (False, TOKENS, bias_of(CAUSAL.flip(0)), False),
    "each head's window": (
        False,
        TOKENS,
        bias_of(torch.stack([visible([TOKENS], n) for n in range(1, 7)]))[None],
        False,
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_values_and_strides_are_atens(case, dtype):
    is_causal, keys, bias, is_own = CASES[case]
    torch.manual_seed(0)
    query, gradient = torch.randn(2, 2, 6, TOKENS, 10, dtype=dtype)
    key, value = torch.randn(2, keys, 2, 2, 10, dtype=dtype).permute(2, 0, 3, 1, 4)
    scale = None if is_causal else 0.4

    def run(operators, **named):
        inputs, rest = (query, key, value), (0.0, is_causal, *[bias, scale] * (not named))
        results = getattr(operators, NAME)(*inputs, *rest, **named)
        backward = getattr(operators, f"{NAME}_backward")
        return *results, *backward(gradient, *inputs, *results, *rest, **named)

    with profile(acc_events=True) as trace:
        ours = run(torch.ops.plait_aten)
    assert sum(x.name.startswith(f"aten::{NAME}") for x in trace.events()) == 2 * (not is_own)
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    for got, want in zip(ours, run(torch.ops.aten, attn_mask=bias, scale=scale), strict=True):
        assert (got.shape, got.stride(), got.dtype) == (want.shape, want.stride(), want.dtype)
        assert (got - want).norm() <= tolerance * want.norm()
