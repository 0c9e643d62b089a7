"""Reads and writes the tensors of processes that come and go, with no process group."""

from typing import Self

from plait._native import core

__all__ = ["Engine", "Transfer"]

Transfer = core.Transfer


class Engine(core.TransferEngine):
    """Listens on loopback or, if `reach` is "network", for other hosts too.

    `name` is what peers' errors call it. A peer that owes an answer and is silent for `timeout`
    seconds loses its connection.
    """

    def __init__(
        self, name: str | None = None, *, reach: str = "host", timeout: float = 120
    ) -> None:
        super().__init__(name, reach, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
