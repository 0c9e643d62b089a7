"""The operators that a calibration times, on sizes that tell their costs apart."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from plait._native import core
from plait.context import lone_context
from plait.planning.operators import Kind, operator


@dataclass(frozen=True)
class Probe:
    what: Any
    tokens: int
    # Makes the inputs, as an earlier operator would, and returns the forward.
    prepare: Callable[[], Callable[[], Tensor]]
    length: int = 1
    is_fused: bool = True


class Probes:
    """`weights` must get their data and their gradients' sums from an engine, as in training.
    A faster device gets `scale` times the tokens."""

    def __init__(self, device: torch.device, dtype: torch.dtype, scale: int) -> None:
        self._device, self._dtype, self._scale = device, dtype, scale
        self._noise = torch.randn(2**21, device=device)
        self.weights: dict[nn.Parameter, tuple[int, ...]] = {}
        self.all = [*self._stock()]
        if dtype != torch.float16:  # Which the fused operators do not take.
            self.all += [*self._products(), *self._rows(), *self._attention(), *self._experts()]
            self.all += [*self._delta_rules(), *self._sparse()]

    def values(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        count = torch.Size(shape).numel()
        noise = self._noise[:count].to(dtype or self._dtype)
        return noise.repeat(-(-count // len(noise)))[:count].view(shape)

    def _weight(self, *shape: int) -> nn.Parameter:
        weight = nn.Parameter(torch.empty(0, dtype=self._dtype, device=self._device))
        self.weights[weight] = shape
        return weight

    def _on(self, function: Callable[..., Tensor], *shapes: tuple[int, ...]) -> Any:
        return lambda: partial(function, *(self.values(*x).requires_grad_() for x in shapes))

    def _documents(self, tokens: int, length: int) -> Any:
        return core.Mask(core.Documents(torch.arange(0, tokens + 1, length), self._device))

    def _sequence(self, tokens: int, length: int) -> Any:
        return core.Sequence(lone_context(), self._documents(tokens, length))

    def _products(self) -> Iterator[Probe]:
        sizes = [(8, 64, 64), (64, 1024, 1024), (128, 320, 896), (256, 640, 1664), (512, 320, 320)]
        sizes += [(384, 1536, 640), (1024, 640, 192), (1024, 192, 640), (2048, 384, 384)]
        for rows, inputs, outputs in [*sizes, (1024, 640, 16), (768, 1024, 1024)]:
            weight, tokens = self._weight(outputs, inputs), rows * self._scale
            forward = self._on(lambda x, w=weight: core.linear(x, [w])[0], (tokens, inputs))
            yield Probe(operator(Kind.product, inputs, outputs), tokens, forward)
        for rows, width, vocabulary in (
            (8, 64, 256),
            (96, 384, 16000),
            (560, 192, 9000),
            (280, 768, 5000),
        ):
            weight, tokens = self._weight(vocabulary, width), rows * self._scale
            targets = torch.arange(tokens) * 7 % vocabulary
            forward = self._on(
                lambda x, w=weight, y=targets: core.linear_cross_entropy(x, w, y, 1),
                (tokens, width),
            )
            yield Probe(operator(Kind.loss, width, vocabulary), tokens, forward)

    def _rows(self) -> Iterator[Probe]:
        for rows, width in (8, 64), (384, 640), (2048, 384), (1024, 1536):
            shape, weight = (rows * self._scale, width), self._weight(width)
            norm = self._on(lambda x, w=weight: core.rms_norm(x, None, w, 1e-6)[0], shape)
            yield Probe(operator(Kind.rows, width, width), shape[0], norm)
            gate = self._on(core.gated, shape, shape)
            yield Probe(operator(Kind.rows, 2 * width, width), shape[0], gate)

    def _attention(self) -> Iterator[Probe]:
        sizes = [(16, 16, 2, 1, 32), (1024, 128, 6, 2, 64), (768, 384, 8, 8, 32)]
        for rows, length, heads, keys, width in [
            *sizes,
            (768, 768, 4, 2, 128),
            (1536, 1536, 4, 2, 64),
        ]:
            tokens = rows * self._scale
            attend = partial(core.attention, mask=self._documents(tokens, length), scale=0.1)
            forward = self._on(attend, *((tokens, x, width) for x in (heads, keys, keys)))
            what = operator(Kind.attention, width, width, heads=heads, key_heads=keys)
            yield Probe(what, tokens, forward, length)

    def _sparse(self) -> Iterator[Probe]:
        for length, heads, width, reach in (16, 2, 32, 8), (512, 4, 96, 128), (256, 24, 160, 96):
            sequence, tokens = self._sequence(length * self._scale, length), length * self._scale
            weights = self.values(tokens, 2 * heads, dtype=torch.float32)
            indexer = core.Indexer(
                self.values(tokens, 2 * heads, 64), self.values(tokens, 64), weights
            )
            choose = partial(sequence.choose_keys, indexer, reach)
            what = operator(Kind.indexer, 64, heads=2 * heads)
            yield Probe(what, tokens, self._on(choose), length)
            attend = partial(
                core.sparse_attention, chosen=choose(), value_width=width - 16, scale=0.1
            )
            forward = self._on(
                lambda *x, f=attend: f(*x)[0], (tokens, heads, width), (tokens, width)
            )
            what = operator(Kind.sparse_attention, width, width - 16, heads=heads, reach=reach)
            yield Probe(what, tokens, forward, length)

    def _delta_rules(self) -> Iterator[Probe]:
        sizes = [(16, 1, 1, 32), (1024, 4, 8, 32), (1024, 3, 3, 64), (512, 2, 2, 128)]
        for (rows, keys, heads, width), by_channel in product(sizes, (False, True)):
            tokens, keys = rows * self._scale, heads if by_channel else keys
            sequence = self._sequence(tokens, min(rows, 512))
            taps = self._weight((2 * keys + heads) * width, 4)
            gates = [
                self.values(tokens, heads, *last, dtype=torch.float32).sigmoid()
                for last in ([width if by_channel else 1], [])
            ]

            def mix(*x: Tensor, s: Any = sequence, g: Any = gates, taps: Tensor = taps) -> Tensor:
                return s.delta_attention(*x, (-g[0]).requires_grad_(), g[1], taps)

            kind = Kind.channel_rule if by_channel else Kind.delta_rule
            forward = self._on(mix, *((tokens, x, width) for x in (keys, keys, heads)))
            yield Probe(operator(kind, width, width, heads=heads, key_heads=keys), tokens, forward)

    def _experts(self) -> Iterator[Probe]:
        experts = core.GroupedExperts(None, core.ExpertScheduling.auto)
        sizes = [(8, 64, 32, 4, 2), (128, 384, 192, 24, 2), (1024, 192, 64, 24, 6)]
        for rows, width, inner, count, chosen in [
            *sizes,
            (1024, 320, 160, 48, 3),
            (512, 512, 512, 6, 2),
        ]:
            shapes = (count, width), (count, 2 * inner, width), (count, width, inner)
            weights, router = [self._weight(*each) for each in shapes], core.Router(chosen)

            def mix(hidden: Tensor, router: Any = router, weights: Any = weights) -> Tensor:
                routing = router(hidden, weights[0], None)
                return experts(hidden, routing.weights, routing.experts, *weights[1:])

            what = operator(Kind.experts, width, inner, heads=count, reach=chosen)
            yield Probe(what, rows * self._scale, self._on(mix, (rows * self._scale, width)))

    def _stock(self) -> Iterator[Probe]:
        """These stay small, since ATen may emulate a narrow type forty times slower."""
        is_quick = self._dtype == torch.float32 or core.bf16_speedup(self._device) > 0.75
        scale = self._scale * (4 if is_quick else 1)
        for rows, inputs, outputs in (2, 64, 64), (16, 640, 640), (128, 320, 384), (256, 384, 96):
            tokens = rows * scale
            forward = self._on(functional.linear, (tokens, inputs), (outputs, inputs))
            yield Probe(operator(Kind.product, inputs, outputs), tokens, forward, is_fused=False)
        attend = partial(functional.scaled_dot_product_attention, is_causal=True)
        for count, length, width in (1, 8, 32), (4, 96, 64), (1, 192 * (4 if is_quick else 1), 64):
            what = operator(Kind.attention, width, width, heads=scale, key_heads=scale)
            forward = self._on(attend, *[(count, scale, length, width)] * 3)
            yield Probe(what, count * length, forward, length, is_fused=False)
        for rows, width in (8, 64), (384, 640), (1024, 1536):
            shape = rows * self._scale, width
            forward = self._on(lambda x, y: functional.silu(x) * y + x.pow(2), shape, shape)
            what = operator(Kind.stock, 6 * width, 4 * width, calls=4)
            yield Probe(what, shape[0], forward, is_fused=False)
