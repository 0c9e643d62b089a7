"""Makes a stock model call Plait's attention, after proving on a shrunken copy that it may."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from plait._native import core
from plait.context import SplitSequence, lone_context
from plait.errors import UsageError, gist
from plait.models.graph_breaks import eagerly
from plait.models.shrinking import Copier, short_copy
from plait.models.vision import has_vision

_NAME = "plait"
# Longer than a shrunken window. The second slice starts inside the second document.
_DOCUMENTS, _SECOND_SLICE = (11, 14), slice(15, None)


def take_over_attention(model: Any, remedy: str) -> None:
    """The model then takes a `sequence`, and one row of tokens with their positions."""
    check_attention(model, remedy)
    model.set_attn_implementation(_NAME)


def check_attention(model: Any, remedy: str, copy: Copier = short_copy) -> None:
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, lambda *_, **__: None)
    if reason := _obstacle(model.config) or _rehearse(model.config, copy):
        raise UsageError(
            f"[context] this {type(model).__name__} cannot run on Plait's attention: {reason}. "
            f"{remedy}."
        )


@eagerly
def _attend(
    _module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: Any = None,
    *,
    sequence: SplitSequence | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    dropout: float = 0,
    **_: object,
) -> tuple[Tensor, None]:
    if sequence is None or len(query) != 1 or dropout:
        raise UsageError("[context] Attention needs a `sequence`, one row, and no dropout.")
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    return sequence.attention(query, key, value, scaling, sliding_window).unsqueeze(0), None


def _obstacle(config: Any) -> str | None:
    """What a short rehearsal without dropout could miss."""
    text = config.get_text_config()
    kinds = set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    reasons = {
        "it takes images": has_vision(config),
        f"it has layers of {', '.join(sorted(kinds))}": kinds,
        "its attention has dropout": any(
            getattr(text, key, 0) for key in ("attention_dropout", "attn_pdrop")
        ),
        "its attention caps the scores": getattr(text, "attn_logit_softcapping", None),
        "its attention depends on the offset in the row": getattr(
            text, "attn_temperature_tuning", False
        ),
    }
    return next(filter(reasons.get, reasons), None)


@torch.no_grad()
def _rehearse(config: Any, copy: Copier) -> str | None:
    """Packed documents must give what they do alone. So must a slice, given attention's results."""
    try:
        small = copy(config)
    except UsageError:
        return "no small copy of it can be made to try that on"
    window = getattr(small.config.get_text_config(), "sliding_window", None) or 0
    if window >= max(_DOCUMENTS):
        return "no copy of it with a short window can be made to try that on"
    ids = torch.arange(3, 3 + sum(_DOCUMENTS))[None]
    positions = torch.cat([*map(torch.arange, _DOCUMENTS)])[None]
    wanted = torch.cat([small(x, use_cache=False).logits for x in ids.split(_DOCUMENTS, 1)], 1)
    offsets = torch.tensor([0, *_DOCUMENTS]).cumsum(0)
    sequence = SplitSequence(lone_context(), core.Mask(core.Documents(offsets, ids.device)))
    results: list[Tensor] = []

    def record(*arguments: Any) -> Tensor:
        results.append(sequence.attention(*arguments))
        return results[-1]

    def agrees(tokens: slice, attention: Any) -> bool:
        inputs = {"position_ids": positions[:, tokens], "use_cache": False}
        logits = small(
            ids[:, tokens], **inputs, sequence=SimpleNamespace(attention=attention)
        ).logits
        return bool((logits - wanted[:, tokens]).norm() <= 1e-4 * wanted[:, tokens].norm())

    try:
        small.set_attn_implementation(_NAME)
        if not agrees(slice(None), record):
            return "it then computes something else"
        if not agrees(_SECOND_SLICE, lambda *_: results.pop(0)[_SECOND_SLICE]):
            return "its tokens also meet outside attention"
    except Exception as error:  # Its code may miss nearly anything.
        return f"it then fails ({gist(error)})"
    return None
