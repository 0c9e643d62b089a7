"""Symmetric windows: tensors that the other ranks read and write with no call from their owner."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, Self

import torch

from plait._native import core
from plait.backend import backend_of


class _Work(Protocol):
    def is_completed(self) -> bool: ...
    def wait(self) -> None: ...


class Window:
    """A tensor of one size on each rank of a `plait` group. Opening one is a collective.

    `Window(tensor)` opens the caller's own; `Window.zeros` is faster, as neighbours can map it.
    A peer is a rank of the group, and an offset counts the elements of the flattened window. One
    rank's calls for one peer take effect in their order. With `async_op` a call returns work with
    `wait()` and `is_completed()`.
    """

    _native: Any

    def __init__(
        self, tensor: torch.Tensor, *, group: torch.distributed.ProcessGroup | None = None
    ) -> None:
        self._native = core.Window(backend_of(group, "window"), tensor)

    @classmethod
    def zeros(
        cls,
        *size: int | Sequence[int],
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        group: torch.distributed.ProcessGroup | None = None,
    ) -> Self:
        """Like `torch.zeros`."""
        shape = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
        like = torch.empty(0, dtype=dtype, device=device)
        window = cls.__new__(cls)
        window._native = core.Window(backend_of(group, "window"), shape, like.dtype, like.device)
        return window

    @property
    def tensor(self) -> torch.Tensor:
        """This rank's. It outlives the window."""
        return self._native.tensor()

    def tensor_of(self, peer: int) -> torch.Tensor | None:
        """The peer's very memory, if this rank maps it."""
        return self._native.tensor_of(peer)

    def put(
        self,
        tensor: torch.Tensor,
        peer: int,
        offset: int = 0,
        *,
        signal: int | None = None,
        async_op: bool = False,
    ) -> _Work | None:
        """Writes, and then gives `signal`. Done when `tensor` may change, maybe before it lands."""
        return self._native.put(tensor, peer, offset, signal, async_op)

    def get(
        self, tensor: torch.Tensor, peer: int, offset: int = 0, *, async_op: bool = False
    ) -> _Work | None:
        """Fills `tensor`."""
        return self._native.get(tensor, peer, offset, async_op)

    def put_value(self, value: float, peer: int, offset: int) -> None:
        """Writes one element."""
        element = torch.full((), value, dtype=self.tensor.dtype, device="cpu")
        self._native.put_value(element, peer, offset)

    def signal(self, peer: int, signal: int = 0) -> None:
        """Adds 1 to that counter, of the 64 that `peer` has for this rank."""
        self._native.signal(peer, signal)

    def wait_signal(self, peer: int, signal: int, count: int) -> None:
        """Returns once `peer` has given `signal` at least `count` times in all."""
        self._native.wait_signal(peer, signal, count)

    def signal_count(self, peer: int, signal: int) -> int:
        """How often it has so far."""
        return self._native.signal_count(peer, signal)

    def flush(self, peer: int | None = None) -> None:
        """Returns once this rank's earlier calls for `peer`, or for all, have taken effect."""
        self._native.flush(peer)

    def free(self) -> None:
        """Not a collective. Waits for this rank's calls; then no peer reaches the tensor."""
        self._native.free()

    def __del__(self) -> None:
        """The native window's own end would wait with the GIL."""
        if hasattr(self, "_native"):
            self.free()
