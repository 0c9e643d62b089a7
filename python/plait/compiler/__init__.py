"""The fusion compiler behind `torch.compile(f, backend="plait")`."""

from plait.compiler.history import report

__all__ = ["report"]
