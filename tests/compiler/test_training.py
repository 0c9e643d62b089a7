"""train.compile beside plain Transformers. Tracing is slow, so each run has many features."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file
from torch import distributed
from transformers import AutoConfig

from plait._native import core
from plait.compiler import backend
from plait.errors import PlaitError, UsageError
from plait.models.graph_breaks import looping_classes
from training.harness import Experiment, on, ragged_rows
from training.test_experts import sparse
from training.test_lora import LORA, assert_matches_peft
from training.test_watching import held_out

COMPILE = "train.compile=true"
STOCK = "model.fused=false"
# Where a graph ends inside a module, torch traces the rest again for the second length.
EVEN_ROWS = [dict.fromkeys(row, (row["input_ids"] * 4)[:8]) for row in ragged_rows(18)]


def run(experiment, ranks, *overrides, graphs, **options):
    """Rank 0 compiles at most so many `graphs`, which is too few for each layer to have its own."""
    output = experiment.run(ranks, COMPILE, *overrides, **options)
    assert "warning" not in output.lower(), output
    report = (experiment.folder / "run/compiler-report.txt").read_text()
    forwards, backwards = (report.count(f"-{role}\n") for role in ("forward", "backward"))
    assert 0 < forwards == backwards <= graphs <= report.count(" fuses "), report
    return output


def operators_of(experiment):
    trace = json.loads((experiment.folder / "run/trace-step-3.json").read_text())
    return [event["name"] for event in trace["traceEvents"] if event["pid"] == 0]


def test_gpt2_resumes_with_sharding_recomputation_swap_and_evaluation(tmp_path):
    """Its layers share one graph at every length. The norm, head and loss have one each."""
    experiment = Experiment(tmp_path, "gpt2", n_layer=3, n_embd=96)
    common = ["parallel.reshard_after_forward=true", held_out(experiment, 3)[1], "eval.every=1"]
    memory = "memory={recompute: selective, swap_activations: true}"
    experiment.run(1, *common, "train.steps=1")
    output = run(experiment, 2, *common, memory, "report.trace_steps=3", graphs=4, resumes=True)
    assert "Resuming after step 1" in output
    assert "compiled: transformer.h.* (3), transformer.ln_f, the head, the loss\n" in output
    experiment.assert_matches()
    assert len(experiment.metrics("eval_loss")) == 3
    operators = operators_of(experiment)
    assert not [name for name in operators if re.match("aten::.*(attention|tanh|softmax)", name)]


def test_a_team_draws_eager_masks_and_again_when_it_recomputes(tmp_path):
    """The second micro-batch draws what follows the first one's recomputation."""
    experiment = Experiment(tmp_path, "phi", EVEN_ROWS, attention_dropout=0.5, resid_pdrop=0.5)
    common = ["parallel.tensor=2", "train.steps=1"]
    experiment.run(2, *common)
    eager = shutil.move(tmp_path / "run", tmp_path / "eager")
    run(experiment, 2, *common, "memory.recompute=full", graphs=13)
    for key in ("loss", "grad_norm"):
        assert experiment.metrics(key) == pytest.approx(experiment.metrics(key, eager), rel=1e-5)
    start, ours, theirs = (
        load_file(each / "model.safetensors")
        for each in (experiment.start, experiment.export, eager / "model")
    )
    for name, want in theirs.items():
        assert (ours[name] - want).norm() <= 1e-3 * (want - start[name]).norm(), name


def test_experts_and_context_with_overlap(tmp_path):
    experiment = sparse(tmp_path, "mixtral", EVEN_ROWS, num_hidden_layers=4)
    layout = "parallel={expert: 2, context: 2, overlap: true, schedule: interleaved}"
    output = run(experiment, 2, STOCK, layout, "memory.recompute=full", graphs=9)
    assert "but not model.layers.*.mlp (4)" in output and "overlapped with a backward" in output
    experiment.assert_matches()


def test_a_split_backward_still_puts_off_products(tmp_path):
    experiment = Experiment(tmp_path, rows=EVEN_ROWS, num_hidden_layers=4)
    run(experiment, 2, STOCK, "parallel={pipeline: 2, schedule: zero_bubble}", graphs=6)
    experiment.assert_matches()
    stages = json.loads((tmp_path / "run/pipeline.json").read_text())["stages"]
    assert all(stage["weight"] > 0 for stage in stages)


def test_lora_with_windows_and_capped_logits(tmp_path):
    """The first layer has a graph of its own, since its input needs no gradient. A policy that saw
    no product inside the graphs would cause a warning."""
    experiment = Experiment(tmp_path, "gemma2", num_hidden_layers=4)
    run(experiment, 1, LORA, "memory={recompute: full, policy: {mm: swap}}", graphs=5)
    assert_matches_peft(experiment)


def test_a_loop_over_tokens_stays_eager_and_verifies(tmp_path):
    output = Experiment(tmp_path, "mamba").run(1, COMPILE, verifies=True)
    assert "but not backbone.layers.*.mixer (2)" in output and "warning" not in output
    assert "agree with plain Transformers" in output


def test_what_cannot_be_compiled_runs_eagerly_with_one_warning(tmp_path, monkeypatch):
    """Even if it is only a backward graph, and on a rank that writes no report."""
    compile_graph = backend.compile_graph

    def refuse(graph, *, target, role):
        if role == "backward" and distributed.get_rank() == 1:
            raise PlaitError("[compile] This graph is refused.")
        return compile_graph(graph, target=target, role=role)

    monkeypatch.setattr(backend, "compile_graph", refuse)
    experiment = Experiment(tmp_path, "mamba", EVEN_ROWS)
    output = experiment.run(2, COMPILE)
    assert output.count("could not be compiled") == 1 and "Traceback" not in output
    assert "This graph is refused" in (tmp_path / "run/compiler-report.txt").read_text()
    experiment.assert_matches()


@pytest.mark.gpu
def test_compiled_kernels_train_on_a_gpu(tmp_path):
    experiment = Experiment(tmp_path, "gpt2")
    run(experiment, 2, *on("cuda", 2), graphs=4)
    experiment.assert_matches(tolerance=1e-3)


def test_a_fused_family_is_left_alone(tmp_path):
    experiment = Experiment(tmp_path)
    experiment.run(1)
    eager = shutil.move(tmp_path / "run", tmp_path / "eager")
    assert "compiled: nothing, since the fused kernels" in experiment.run(1, COMPILE)
    experiment.assert_identical_to(eager)


def test_a_compiler_that_cannot_be_loaded_stops_the_run_at_once(tmp_path, monkeypatch):
    def refuse():
        raise UsageError("[load] The compiler needs MLIR 22.")

    monkeypatch.setattr(core, "load_compiler", refuse)
    output = Experiment(tmp_path, "gpt2").run(2, COMPILE, status=2)
    assert output.count("needs MLIR 22") == 1 and "Traceback" not in output
    assert not (tmp_path / "run").exists()


def test_a_mask_that_begins_past_a_window_is_no_loop():
    config = AutoConfig.for_model("gemma3_text", num_attention_heads=4, num_key_value_heads=1)
    assert looping_classes(config, 1024) == set()
    (mixer,) = looping_classes(AutoConfig.for_model("mamba"), 1024)
    assert mixer.__name__ == "MambaMixer"


def test_linear_attention_stays_eager_although_rows_are_shorter_than_its_chunks():
    looping = looping_classes(AutoConfig.for_model("qwen3_5_text"), 17)
    assert [each.__name__ for each in looping] == ["Qwen3_5GatedDeltaNet"]
