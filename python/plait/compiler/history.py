"""The graphs that this process has compiled."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Compiled:
    name: str
    text: str  # In the graph dialect, before any pass.
    report: str
    calls: list[str]
    kernels: list[str]


graphs: list[Compiled] = []


def report() -> str:
    """What was fused in each graph that this process has compiled, what was not, and why."""
    return "\n".join(f"Graph {graph.name}\n{graph.report.rstrip()}\n" for graph in graphs)
