"""What stays outside compiled graphs, and which sizes those must not count on."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import update_wrapper
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from plait.errors import UsageError
from plait.models.shrinking import short_copy
from plait.trees import tensors_in

# Linear attention takes 64 tokens at a time.
_LENGTHS = 2, 70, 140


def mark_tokens(tree: object) -> None:
    """Every size may change from pass to pass, but for the features of [rows, tokens, features]."""
    for each in tensors_in(tree):
        has_features = each.is_floating_point() and each.dim() < 4
        torch._dynamo.maybe_mark_dynamic(each, [*range(each.dim() - has_features)])


def eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph ends before it, and the next takes any number of tokens from it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        mark_tokens(result := function(*args, **kwargs))
        return result

    return torch.compiler.disable(update_wrapper(call, function, updated=()))


@torch.no_grad()
def looping_classes(config: Any, seq_len: int) -> set[type]:
    """The modules that run more operators on more tokens, as a shrunken copy shows. Each length
    would unroll into a graph of its own. One rise may be only a mask that begins, past a window."""
    # Even where rows fill only one chunk, its steps take minutes to compile. Some tables of
    # positions hold two for padding.
    longest = max(seq_len, (getattr(config, "max_position_embeddings", None) or 0) - 2)
    lengths = _LENGTHS if longest >= _LENGTHS[2] else (_LENGTHS[0], min(_LENGTHS[1], longest))
    try:
        small = short_copy(config)
    except UsageError:
        return set()
    with torch.random.fork_rng(devices=[]):
        counts = [_Calls.in_pass(small, min(tokens, longest)) for tokens in lengths]
    return {
        type(module)
        for module in counts[-1]
        if all(few[module] < many[module] for few, many in pairwise(counts))
    }


class _Calls(TorchFunctionMode):
    """Counts each operator for the innermost module that is running."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._running = [model]
        self._counts: Counter[nn.Module] = Counter()

    @classmethod
    def in_pass(cls, model: nn.Module, tokens: int) -> Counter[nn.Module]:
        with cls(model) as calls, ExitStack() as hooks:
            for module in model.modules():
                hooks.enter_context(module.register_forward_pre_hook(calls._begin))
                hooks.enter_context(module.register_forward_hook(calls._end))
            model(torch.arange(3, 3 + tokens)[None], use_cache=False)
        return calls._counts

    def __torch_function__(
        self, function: Any, _types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._counts[self._running[-1]] += 1
        return function(*args, **kwargs or {})

    def _begin(self, module: nn.Module, *_: object) -> None:
        self._running.append(module)

    def _end(self, *_: object) -> None:
        self._running.pop()
