"""Turns what a forward does on the meta device into the planner's operators."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from plait.planning.operators import Kind, Split, operator
from plait.trees import tensors_in

aten = torch.ops.aten
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm}
_FREE = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view}
# These read no more than they write.
_LOOKUPS = {aten.embedding, aten.index, aten.index_select, aten.gather, aten.nll_loss_forward}
# Views, but each one's backward fills a tensor as large as the whole, and adds it to the others'.
_PARTS = {aten.slice, aten.select}
# On a CPU, how many times longer these take than arithmetic on as many bytes.
_SLOWNESS = {
    aten.bernoulli_: 20,
    **dict.fromkeys([aten._safe_softmax, aten.tanh, aten.softplus, aten.convolution], 8),
    **dict.fromkeys([aten.masked_fill, aten.where], 5),
    **dict.fromkeys([aten._softmax, aten._log_softmax, aten.exp, aten.gelu, aten.cumsum], 3),
}
_MOST_VALUES = 2**21


class TooLong(Exception):
    """A block has made more calls than it was allowed."""


@dataclass(frozen=True)
class Kernels:
    """Whose would run. Plait's own attention may take the place of ATen's."""

    is_cpu: bool
    has_own_attention: bool


@dataclass(eq=False)
class _Saved:
    """It lives as long as the graph needs it."""

    storage: UntypedStorage


@dataclass
class Tape:
    """The operators of one block, as it runs on so many `tokens`."""

    tokens: float
    window: int = 0
    # Others keep these, or nobody needs to.
    foreign: set[UntypedStorage] = field(default_factory=set)
    calls: int = 0
    # Those that need no merging, and the products, each with the rows of all its calls.
    whole: list[Any] = field(default_factory=list)
    products: dict[tuple[Any, ...], int] = field(default_factory=dict)
    # The bytes that each call reads and writes, by its split and whether it has a backward.
    traffic: dict[tuple[Any, bool], list[tuple[int, int]]] = field(default_factory=dict)
    saved: WeakSet[_Saved] = field(default_factory=WeakSet)
    # The bytes of a storage that an operator's own price already has.
    priced: dict[UntypedStorage, int] = field(default_factory=dict)


class Recorder(TorchDispatchMode):
    """Writes to its `tape`. Small tensors, such as positions, have values until they meet one
    without. What is computed from a team's share of something is a share too."""

    def __init__(
        self, splits: Mapping[Tensor, Any], element: int, kernels: Kernels, most_calls: int
    ) -> None:
        super().__init__()
        self.tape = Tape(1)
        self._splits, self._element, self._kernels = splits, element, kernels
        self._most_calls = most_calls
        self._weights: dict[UntypedStorage, Any] = {}
        self._shares: set[UntypedStorage] = set()
        self._results: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        handlers: dict[Any, Callable[..., Any]] = {
            functional.scaled_dot_product_attention: self._attend,
            torch._grouped_mm: self._multiply_groups,
            Tensor.tolist: _values_of,
        }
        handlers |= {} if self._kernels.is_cpu else {functional.dropout: _dropout_in_one_call}
        hooks = torch.autograd.graph.saved_tensors_hooks(self._save, lambda saved: saved)
        with torch.enable_grad(), hooks, _Handling(handlers), self:
            yield

    def add_weights(self, weights: Iterable[Tensor | None]) -> None:
        for each in (x for x in weights if x is not None):
            self._weights[each.untyped_storage()] = self._splits.get(each, Split.nothing)

    def share(self, tensor: Tensor) -> None:
        self._shares.add(tensor.untyped_storage())

    def join(self, kind: Any, tensor: Tensor) -> None:
        """By one of a team's collectives."""
        self._shares.discard(tensor.untyped_storage())
        self.tape.whole.append(operator(kind, round(tensor.numel() / self.tape.tokens)))

    def stand_in(self, operators: Iterable[Any], like: Tensor) -> Tensor:
        """The result of `operators` that have their own prices."""
        self.tape.whole += operators
        return _opaque(like.shape, like)

    def operators(self, tape: Tape) -> list[Any]:
        """While the block's results live, and with them what it saved."""
        found, unit = [*tape.whole], tape.tokens * self._element
        for (_, inputs, outputs, split, trains, has_backward), rows in tape.products.items():
            # Several rows for a token widen its wider side, or the one that is split.
            is_deep = split == Split.inputs or (split == Split.nothing and inputs > outputs)
            sides = [inputs, outputs]
            sides[not is_deep] = max(1, round(sides[not is_deep] * rows / tape.tokens))
            flags = {"trains": trains, "has_backward": has_backward}
            found.append(operator(Kind.product, sides[0], sides[1], split, **flags))
        for (split, has_backward), calls in tape.traffic.items():
            # The largest call stays apart, since it sets the room that the backward needs.
            *others, largest = sorted(calls, key=min)
            for some in filter(None, [others, [largest]] if has_backward else [calls]):
                reads, writes = (round(sum(x) / unit) for x in zip(*some, strict=True))
                more = {"calls": len(some), "has_backward": has_backward}
                found.append(operator(Kind.stock, reads, writes, split, **more))
        kept = dict.fromkeys([Split.nothing, Split.outputs], 0)
        for storage in {each.storage for each in tape.saved} - tape.foreign:
            if storage not in self._weights:
                split = Split.outputs if storage in self._shares else Split.nothing
                kept[split] += max(0, storage.nbytes() - tape.priced.get(storage, 0))
        return found + [operator(Kind.keep, round(n / unit), 0, x) for x, n in kept.items() if n]

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tensors_in([*args, *kwargs.values()])
        has_values = not any(x.is_meta for x in inputs) and str(kwargs.get("device")) != "meta"
        if has_values and _is_small(func, args, kwargs):
            return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default and args[0].dtype == torch.bool:
            return True  # Such as whether no token is padding.
        self.tape.calls += 1
        if self.tape.calls > self._most_calls:
            raise TooLong(f"it makes over {self._most_calls:,} calls")
        if "device" in kwargs or not all(x.is_meta for x in inputs):
            args, kwargs = _without_values(args, kwargs)
        result = self._result_of(func, args, kwargs)
        self._note(func, args, inputs, tensors_in(result))
        return result

    def _result_of(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Most meta functions are slow Python, so a loop's are asked only once."""
        if func.is_view or func._schema.is_mutable or func.overloadpacket in _FREE:
            return func(*args, **kwargs)
        key = func, _outline(args), _outline([*kwargs.items()])
        if known := self._results.get(key):
            return torch.empty_strided(known[0], known[1], dtype=known[2], device="meta")
        if isinstance(result := func(*args, **kwargs), Tensor):
            self._results[key] = result.shape, result.stride(), result.dtype
        return result

    def _note(self, func: Any, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        name, is_share = func.overloadpacket, self._has_share(inputs)
        has_backward = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        if name in _PRODUCTS:
            is_share = self._note_product(inputs[-2], inputs[-1], is_share)
        elif name is aten.convolution and args[-1] == 1:  # Unless it has groups.
            weight = inputs[1]
            rows = outputs[0].numel() // len(weight)
            self._add_product(inputs[0], weight, rows, weight[0].numel(), len(weight))
        elif name in _PARTS:
            if has_backward and outputs[0].numel() < inputs[0].numel():
                # A price counts what is read about four times, and this touches the whole thrice.
                self._add_traffic(_bytes(inputs[0]) * 3 // 4, _bytes(outputs[0]), is_share, True)
        elif not func.is_view and name not in _FREE:
            reads, writes = sum(map(_bytes, inputs)), sum(map(_bytes, outputs))
            self._add_traffic(writes if name in _LOOKUPS else reads, writes, is_share, has_backward)
            if self._kernels.is_cpu and (more := _SLOWNESS.get(name, 1) - 1):
                self._add_traffic(more * reads, more * writes, is_share, False)
        for each in outputs if is_share else ():
            self.share(each)

    def _note_product(self, first: Tensor, second: Tensor, is_share: bool) -> bool:
        """Returns whether its result is a share."""
        (inputs, outputs), rows = second.shape[-2:], first.shape[:-1].numel()
        if first.untyped_storage() in self._weights:
            outputs, rows = first.shape[-2], second.numel() // inputs
            first, second = second, first
        split = self._weights.get(second.untyped_storage())
        if split is None:  # Of two activations, so by heads.
            by_heads = Split.inputs if inputs > outputs else Split.outputs
            self._add_product(first, second, rows, inputs, outputs, by_heads if is_share else None)
            return is_share
        self._add_product(first, second, rows, inputs, outputs, split)
        return bool(split == Split.outputs)

    def _add_product(
        self, first: Tensor, second: Tensor, rows: int, inputs: int, outputs: int, split: Any = None
    ) -> None:
        storage, products = second.untyped_storage(), self.tape.products
        learns = [torch.is_grad_enabled() and each.requires_grad for each in (second, first)]
        split = Split.nothing if split is None else split
        key = storage in self._weights and storage, inputs, outputs, split, *learns
        if key in products:
            self._add_traffic(0, 0, False, any(learns))  # For the call itself.
        products[key] = products.get(key, 0) + rows

    def _add_traffic(self, reads: int, writes: int, is_share: bool, has_backward: bool) -> None:
        key = Split.outputs if is_share else Split.nothing, has_backward
        self.tape.traffic.setdefault(key, []).append((reads, writes))

    def _has_share(self, tensors: Iterable[Tensor]) -> bool:
        return any(each.untyped_storage() in self._shares for each in tensors)

    def _save(self, tensor: Tensor) -> Any:
        self.tape.saved.add(saved := _Saved(tensor.untyped_storage()))
        return saved

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        **others: Any,
    ) -> Tensor:
        """Where a CPU has no kernel, ATen writes the scores out, as on the meta device."""
        (rows, heads, length, width), tape = query.shape, self.tape
        has_mask = attn_mask is not None
        is_plain = not dropout_p and width == value.shape[-1]
        is_plain = is_plain and not (attn_mask is not None and attn_mask.requires_grad)
        if self._kernels.is_cpu and not is_plain and not self._kernels.has_own_attention:
            return functional.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, **others
            )
        is_share, is_causal = self._has_share([query]), is_causal or has_mask
        copies = rows * length / tape.tokens
        attention = operator(
            Kind.attention,
            width,
            value.shape[-1],
            Split.outputs if is_share else Split.nothing,
            heads=max(1, round(heads * copies)),
            key_heads=max(1, round(key.shape[1] * copies)),
            reach=tape.window if is_causal else key.shape[2],
            is_causal=is_causal,
            has_mask=has_mask and not self._kernels.has_own_attention,
            has_backward=any(each.requires_grad for each in (query, key, value)),
        )
        tape.whole.append(attention)
        # ATen lays the result out as the queries are, so the caller may have to copy it.
        if query.is_contiguous() and not self._kernels.has_own_attention:
            output = _opaque((rows, heads, length, value.shape[-1]), query, key, value)
        else:
            output = _opaque((rows, length, heads, value.shape[-1]), query, key, value).transpose(
                1, 2
            )
        for each in query, key, value, output:
            storage = each.untyped_storage()
            tape.priced[storage] = tape.priced.get(storage, 0) + _bytes(each)
        if is_share:
            self.share(output)
        return output

    def _multiply_groups(self, rows: Tensor, stack: Tensor, *_: object, **__: object) -> Tensor:
        """The meta function takes only bf16."""
        count, inputs, outputs = stack.shape
        product = operator(
            Kind.product,
            inputs,
            outputs,
            heads=count,
            reach=max(1, round(len(rows) / self.tape.tokens)),
            trains=stack.requires_grad,
            has_backward=rows.requires_grad,
        )
        self.tape.whole.append(product)
        return _opaque((len(rows), outputs), rows, stack)


class _Opaque(torch.autograd.Function):
    """Saves its operands, and computes nothing."""

    @staticmethod
    def forward(context: Any, shape: tuple[int, ...], *operands: Tensor) -> Tensor:
        context.save_for_backward(*operands)
        return operands[0].new_empty(shape)


_opaque: Callable[..., Tensor] = _Opaque.apply


class _Handling(TorchFunctionMode):
    def __init__(self, handlers: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._handlers = handlers

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handlers.get(func, func)(*args, **kwargs or {})


def _dropout_in_one_call(tensor: Tensor, p: float = 0.5, training: bool = True, **_: Any) -> Tensor:
    """As on a GPU, which keeps a byte for each element."""
    return torch.native_dropout(tensor, p, True)[0] if p and training else tensor


def _without_values(args: Any, kwargs: dict[str, Any]) -> Any:
    kwargs = kwargs | {"device": torch.device("meta")} if "device" in kwargs else kwargs
    return tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))


def _is_small(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """A mask of all pairs is not, and might not fit."""
    if func.is_view or func._schema.is_mutable:
        return True
    args, kwargs = _without_values(args, kwargs)
    try:
        return all(x.numel() <= _MOST_VALUES for x in tensors_in(func(*args, **kwargs)))
    except RuntimeError:  # Its result's shape depends on the values.
        return True


def _values_of(tensor: Tensor) -> Any:
    if tensor.is_meta:
        raise ValueError("what it does depends on the values of its tensors")
    return tensor.tolist()


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_outline, value)) if isinstance(value, list | tuple) else (value, type(value))


def _bytes(tensor: Tensor) -> int:
    """An expanded tensor has fewer than its shape says."""
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())
