import pytest
import torch

from compiler import judge
from compiler.random_graphs import OPERATIONS, generate

GRAPHS = 200
BATCH = 20


@pytest.mark.parametrize("first", range(0, GRAPHS, BATCH))
def test_random_graphs_agree_with_eager(first, graphs):
    fused = 0
    for seed in range(first, first + BATCH):
        graph = generate(seed)
        problem = judge.disagreement(graph)
        assert problem is None, f"{problem}\n{graph}"
        fused += any(each.kernels for each in graphs)
    assert fused >= BATCH - 2  # A few have nothing but views and library calls.


def test_those_graphs_have_every_operation_and_layout():
    graphs = [generate(seed) for seed in range(GRAPHS)]
    assert {step.name for graph in graphs for step in graph.steps} == set(OPERATIONS)
    assert {graph.tracing for graph in graphs} == {"joint", "split", "dynamic"}
    layouts = {each.layout for graph in graphs for each in graph.inputs}
    assert layouts == {"dense", "padded", "stepped", "expanded"}


def test_the_judge_notices_a_small_error(monkeypatch):
    honest = judge.compile_joint

    def nudged(*arguments):
        run = honest(*arguments)
        return lambda *given: [x if x is None else x * (1 + 1e-4) for x in run(*given)]

    graph = next(
        graph
        for graph in map(generate, range(0, GRAPHS, 4))
        if {x.dtype for x in graph.values(graph.draw_inputs(graph.sizes[0])).values()}
        == {torch.float32}
    )
    monkeypatch.setattr(judge, "compile_joint", nudged)
    assert "is off by" in judge.disagreement(graph)
