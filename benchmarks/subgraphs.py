"""Memory-bound parts of real models: what lies between their matrix products.

Each takes a dtype and whether to be small, and gives a function with its inputs. The full sizes are
those of the models named, on 2,048 tokens. Where Transformers has the code, it is Transformers'.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

Case = tuple[Callable[..., Any], list[Tensor]]


class Maker:
    def __init__(self, dtype: torch.dtype, small: bool) -> None:
        self._dtype, self._small = dtype, small
        self._generator = torch.Generator().manual_seed(0)
        self.batch, self.length = (2, 7) if small else (4, 512)

    def size(self, full: int, small: int) -> int:
        return small if self._small else full

    def fixed(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._dtype)

    def trained(self, *shape: int) -> Tensor:
        return self.fixed(*shape).requires_grad_()

    def tokens(self, *shape: int) -> Tensor:
        return self.trained(self.batch, self.length, *shape)


def _norm(kind: Any, width: int) -> Callable[[Tensor, Tensor], Tensor]:
    module = kind(width)
    return lambda x, weight: functional_call(module, {"weight": weight}, (x,))


def llama_rms_norm(make: Maker) -> Case:
    width = make.size(2048, 72)
    return _norm(LlamaRMSNorm, width), [make.tokens(width), make.trained(width)]


def llama_residual_norm(make: Maker) -> Case:
    width = make.size(2048, 72)
    norm = _norm(LlamaRMSNorm, width)

    def f(update: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        hidden = residual + update
        return hidden, norm(hidden, weight)

    return f, [make.tokens(width), make.tokens(width), make.trained(width)]


def gemma_sandwich_norm(make: Maker) -> Case:
    width = make.size(2304, 40)
    norm = _norm(Gemma2RMSNorm, width)

    def f(update: Tensor, residual: Tensor, after: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        hidden = residual + norm(update, after)
        return hidden, norm(hidden, before)

    return f, [make.tokens(width), make.tokens(width), make.trained(width), make.trained(width)]


def gpt2_residual_norm(make: Maker) -> Case:
    width = make.size(768, 50)

    def f(update: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        hidden = residual + update
        return hidden, functional.layer_norm(hidden, (width,), weight, bias)

    return f, [make.tokens(width), make.tokens(width), make.trained(width), make.trained(width)]


def gpt2_gelu(make: Maker) -> Case:
    width, gelu = make.size(3072, 90), NewGELUActivation()
    return lambda x, bias: gelu(x + bias), [make.tokens(width), make.trained(width)]


def neox_gelu(make: Maker) -> Case:
    width = make.size(4096, 90)
    return lambda x, bias: functional.gelu(x + bias), [make.tokens(width), make.trained(width)]


def qwen_swiglu(make: Maker) -> Case:
    width = make.size(3072, 70)
    return lambda gate, up: functional.silu(gate) * up, [make.tokens(width), make.tokens(width)]


def gemma_geglu(make: Maker) -> Case:
    def f(gate: Tensor, up: Tensor) -> Tensor:
        return functional.gelu(gate, approximate="tanh") * up

    width = make.size(6912, 70)
    return f, [make.tokens(width), make.tokens(width)]


def _heads(make: Maker, queries: int, width: int) -> list[Tensor]:
    """Queries, keys and the rotary tables."""
    width = make.size(width, 12)
    tables = [make.fixed(1, make.length, width) for _ in range(2)]
    return [make.tokens(make.size(queries, 3), width), make.tokens(make.size(8, 2), width), *tables]


def llama_rope(make: Maker) -> Case:
    def f(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return apply_rotary_pos_emb(query.transpose(1, 2), key.transpose(1, 2), cos, sin)

    return f, _heads(make, 32, 64)


def qwen_norm_rope(make: Maker) -> Case:
    inputs = _heads(make, 16, 128)
    width = inputs[0].shape[-1]
    norm = _norm(LlamaRMSNorm, width)

    def f(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *weights: Tensor) -> Any:
        query, key = norm(query, weights[0]), norm(key, weights[1])
        return apply_rotary_pos_emb(query.transpose(1, 2), key.transpose(1, 2), cos, sin)

    return f, [*inputs, make.trained(width), make.trained(width)]


def _scores(make: Maker, heads: int) -> list[Tensor]:
    """And a causal mask."""
    scores = make.trained(make.batch, make.size(heads, 3), make.length, make.length)
    mask = torch.full(scores.shape[2:], torch.finfo(scores.dtype).min, dtype=scores.dtype)
    return [scores, mask.triu(1)]


def gpt2_softmax(make: Maker) -> Case:
    return lambda scores, mask: (scores / 8 + mask).softmax(-1), _scores(make, 12)


def gemma_capped_softmax(make: Maker) -> Case:
    def f(scores: Tensor, mask: Tensor) -> Tensor:
        capped = torch.tanh(scores / 16 / 50) * 50
        return (capped + mask).softmax(-1, dtype=torch.float32).to(scores.dtype)

    return f, _scores(make, 8)


def gpt2_cross_entropy(make: Maker) -> Case:
    """Of 256 tokens."""
    logits = make.trained(make.size(256, 5), make.size(50257, 301))
    targets = torch.arange(len(logits)) * 37 % logits.shape[1]
    return lambda x, y: functional.cross_entropy(x.float(), y), [logits, targets]


def qwen35_gated_norm(make: Maker) -> Case:
    heads, width = make.size(16, 3), make.size(128, 20)
    norm = _norm(LlamaRMSNorm, width)

    def f(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        return (norm(x, weight) * functional.silu(gate.float())).to(x.dtype)

    return f, [make.tokens(heads, width), make.tokens(heads, width), make.trained(width)]


def _made(case: Callable[[Maker], Case], dtype: torch.dtype, small: bool) -> Case:
    return case(Maker(dtype, small))


SUBGRAPHS: dict[str, Callable[[torch.dtype, bool], Case]] = {
    case.__name__: partial(_made, case)
    for case in (
        llama_rms_norm,
        llama_residual_norm,
        gemma_sandwich_norm,
        gpt2_residual_norm,
        gpt2_gelu,
        neox_gelu,
        qwen_swiglu,
        gemma_geglu,
        llama_rope,
        qwen_norm_rope,
        gpt2_softmax,
        gemma_capped_softmax,
        gpt2_cross_entropy,
        qwen35_gated_norm,
    )
}
