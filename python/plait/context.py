"""Context parallelism for your own models and loops."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from plait._native import core
from plait.errors import UsageError
from plait.mesh import DeviceMesh

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

Model = TypeVar("Model", bound=nn.Module)


class AttentionCall:
    """Each tensor, [tokens, heads, width], starts to travel as soon as it is given."""

    def __init__(self, native: Any) -> None:
        self._native, self._width = native, 1

    def query(self, tensor: Tensor) -> None:
        self._native.put(core.AttentionRole.queries, tensor)
        self._width = tensor.shape[-1]

    def key(self, tensor: Tensor) -> None:
        self._native.put(core.AttentionRole.keys, tensor)

    def value(self, tensor: Tensor) -> None:
        self._native.put(core.AttentionRole.values, tensor)

    def finish(self, scale: float | None = None) -> Tensor:
        return self._native.finish(self._width**-0.5 if scale is None else scale)


class SplitSequence:
    """One sequence, of which this rank has the `tokens`. All ranks make the same calls."""

    def __init__(self, context: Any, mask: Any) -> None:
        self._native, self._mask = core.Sequence(context, mask), mask
        own = self._native.slice
        self.tokens = slice(own.offset, own.offset + own.size)

    def share(self, whole: Tensor, dim: int = 0) -> Tensor:
        """This rank's tokens. Shift labels before they are shared out."""
        if whole.shape[dim] != self._mask.keys:
            raise UsageError(
                f"[context] The sequence has {self._mask.keys} tokens, but dim {dim} of the shape "
                f"{list(whole.shape)} has {whole.shape[dim]}."
            )
        return whole.narrow(dim, self.tokens.start, self.tokens.stop - self.tokens.start)

    def begin_attention(
        self, heads: int, key_heads: int, window: int | None = None
    ) -> AttentionCall:
        """A query sees at most `window` keys."""
        return AttentionCall(self._native.begin_attention(heads, key_heads, window or 0))

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None = None,
        window: int | None = None,
    ) -> Tensor:
        """Of [tokens, heads, width]."""
        call = self.begin_attention(query.shape[-2], key.shape[-2], window)
        call.query(query)
        call.key(key)
        call.value(value)
        return call.finish(scale)


class ContextParallel:
    """The ranks of `mesh` each hold a slice of every sequence. A rank's gradients are its slice's
    part, so the ranks' must be added up."""

    def __init__(
        self,
        mesh: DeviceMesh,
        mode: Literal["auto", "ulysses", "allgather", "colossal", "ring", "hybrid"] = "auto",
        *,
        ulysses_degree: int | None = None,
        across: Literal["auto", "allgather", "colossal", "ring"] = "auto",
        load_balance: bool = True,
        asynchronous: bool = True,
        attention: Literal["plait", "sdpa", "flex"] = "plait",
    ) -> None:
        if mesh.ndim != 1:
            raise UsageError(f"[context] The {mesh} has several axes. Select the context's.")
        self._device = torch.device(mesh.device_type)
        options = options_of(mode, ulysses_degree, across, load_balance, asynchronous)
        kernel = kernel_named(attention, mesh.device_type)
        self._native = core.Context(mesh.get_group(), options, core.LinearMode.auto, kernel)

    def split(self, layout: "int | Sequence[int] | BlockMask") -> SplitSequence:
        """From the whole sequence's length, the lengths of its documents, or its block mask. The
        first two are causal."""
        if hasattr(layout, "mask_mod"):
            from plait.flex import mask_of

            return SplitSequence(self._native, mask_of(layout))  # type: ignore[arg-type]
        lengths = [layout] if isinstance(layout, int) else [*map(int, layout)]
        documents = core.Documents(torch.tensor([0, *accumulate(lengths)]), self._device)
        return SplitSequence(self._native, core.Mask(documents))

    def wrap(self, model: Model) -> Model:
        """Changes a Transformers model so that it takes a `sequence`, with one row of this rank's
        `input_ids` and `position_ids`. Refuses a model that would then compute something else."""
        from plait.models.stock_attention import take_over_attention

        take_over_attention(model, "Do not wrap it")
        return model


def options_of(
    mode: str, ulysses_degree: int | None, across: str, load_balance: bool, asynchronous: bool
) -> Any:
    modes = core.ContextMode.__members__
    if unknown := [name for name in (mode, across) if name not in modes]:
        raise UsageError(f"[context] {unknown[0]!r} is none of {', '.join(modes)}.")
    return core.ContextOptions(
        modes[mode], ulysses_degree or 0, modes[across], load_balance, asynchronous
    )


def lone_context() -> Any:
    """Of one rank, which has the whole sequence."""
    options = options_of("auto", None, "auto", False, False)
    return core.Context(None, options, core.LinearMode.auto, core.AttentionKernel.tuned())


def kernel_named(name: str, device_type: str) -> Any:
    if name == "flex":
        from plait.flex import flex_kernel

        return flex_kernel(device_type)
    if name not in ("auto", "plait", "sdpa"):
        raise UsageError(f"[context] {name!r} is none of plait, sdpa, flex.")
    return core.AttentionKernel.sdpa() if name == "sdpa" else core.AttentionKernel.tuned()
