"""Mixtures of experts from a recipe, beside plain Transformers."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

from training.harness import VOCABULARY, Experiment, load, on, ragged_rows
from training.plain_terms import PlainBalance, biases_of
from training.test_lora import LORA, assert_matches_peft
from training.test_watching import held_out

SIZES = dict(hidden_size=32, num_attention_heads=4, num_key_value_heads=2, moe_intermediate_size=12)
LATENT = dict(num_key_value_heads=4, kv_lora_rank=8, qk_nope_head_dim=8, qk_rope_head_dim=8)
LATENT |= dict(v_head_dim=8, head_dim=8, num_experts_per_tok=2)
FAMILIES = {
    "qwen3_moe": dict(num_experts=4, mlp_only_layers=[1], norm_topk_prob=True),
    "mixtral": dict(num_local_experts=4, intermediate_size=12),
    "deepseek_v3": LATENT
    | dict(q_lora_rank=8, n_routed_experts=8, n_group=2, topk_group=1, first_k_dense_replace=1),
    "kimi_linear": LATENT
    | dict(layer_types=["linear_attention", "full_attention", "full_attention"])
    | dict(linear_num_heads=2, linear_head_dim=8, num_local_experts=4),
    "ernie4_5_moe": dict(
        moe_num_experts=4, moe_k=2, moe_num_shared_experts=1, output_router_logits=True
    ),
}
TWO = "parallel.expert=2"


def sparse(folder, family="qwen3_moe", rows=None, change=None, **config):
    experiment = Experiment(folder, family, rows, **SIZES | FAMILIES[family] | config)
    return with_selection_biases(experiment, change)


def with_selection_biases(experiment, change=None):
    """That are not zero."""
    model = experiment.load(experiment.start)
    with torch.no_grad():
        for bias in biases_of(model):
            bias.normal_(std=0.05)
        if change:
            change(model)
    model.save_pretrained(experiment.start)
    return experiment


def batches_of(size, experiment):
    return [experiment.rows[first : first + size] for first in range(0, 3 * size, size)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "ranks, layout",
    [(4, "{expert: 2, tensor: 2}"), (4, "{expert: 2, pipeline: 2, overlap: true}")],
)
def test_each_family(tmp_path, family, ranks, layout):
    experiment = sparse(tmp_path, family)
    assert "fused routers and experts" in experiment.run(ranks, f"parallel={layout}")
    experiment.assert_matches()
    keys = [
        load_file(x / "model.safetensors").keys() for x in (experiment.start, experiment.export)
    ]
    assert keys[0] == keys[1]


@pytest.mark.parametrize(
    "layout",
    [
        "{expert: 1}",
        "{expert: 2, reshard_after_forward: true}",
        "{expert: 4}",
        "{expert: 4, expert_scheduling: O0}",
        "{expert: 2, replicate: 2, expert_scheduling: phases}",
        "{expert: 4, overlap: true, schedule: interleaved, chunks: 3}",
        "{expert: 2, pipeline: 2, schedule: zero_bubble}",
        "{tensor: 4}",
    ],
)
def test_no_degree_scales_a_gradient(tmp_path, device, layout):
    """The last step is short, so some ranks have no row."""
    experiment = sparse(tmp_path, rows=ragged_rows(17))
    experiment.run(4, f"parallel={layout}", "train.global_batch=8", *on(device, 4))
    experiment.assert_matches(batches_of(8, experiment), 1e-4 if device == "cpu" else 1e-3)


@pytest.mark.parametrize(
    "ranks, layout", [(4, "{}"), (4, "{expert: 2}"), (8, "{expert: 2, tensor: 2}")]
)
def test_fewer_experts_than_shards_are_cut_by_rows(tmp_path, ranks, layout):
    experiment = sparse(tmp_path, "mixtral", ragged_rows(12), num_local_experts=2)
    common = [f"parallel={layout}", "train.global_batch=4"]
    experiment.run(ranks, *common, "train.steps=2")
    files = (tmp_path / "run/checkpoints/step-2").glob("*.safetensors")
    held = [
        sum(x.numel() for name, x in load_file(each).items() if "experts" in name) for each in files
    ]
    assert len(held) == ranks and len(set(held)) == 1
    experiment.run(2, "train.global_batch=4", resumes=True)
    experiment.assert_matches(batches_of(4, experiment))


@pytest.mark.parametrize("recompute", ["selective", "full"])
@pytest.mark.parametrize("fused", ["true", "false"])
def test_overlap_with_uneven_stages_recomputation_and_swap(tmp_path, fused, recompute):
    experiment = sparse(tmp_path, rows=ragged_rows(36), num_hidden_layers=5)
    layout = "parallel={expert: 2, pipeline: 2, overlap: true, stage_layers: [4, 1]}"
    memory = f"memory={{recompute: {recompute}, swap_activations: true}}"
    output = experiment.run(4, layout, memory, "train.global_batch=12", f"model.fused={fused}")
    assert "8 forwards each overlapped with a backward" in output
    experiment.assert_matches(batches_of(12, experiment))


@pytest.mark.parametrize("scheduling", ["phases", "O0", "O1"])
def test_all_tokens_go_to_one_expert(tmp_path, scheduling):
    def favour_the_first(model):
        for bias in biases_of(model):
            bias[0, 0] = 9

    experiment = sparse(tmp_path, "ernie4_5_moe", change=favour_the_first, moe_k=1)
    experiment.run(2, TWO, f"parallel.expert_scheduling={scheduling}")
    experiment.assert_matches()
    assert experiment.metrics("imbalance") == [[4, 4]] * 3


def test_ranks_that_share_rows_or_experts_count_them_once(tmp_path):
    experiment, tokens = sparse(tmp_path, change=lambda model: model.lm_head.weight.zero_()), set()
    for layout in ["shard=2", "tensor=2", "expert=2"]:
        experiment.run(2, f"parallel.{layout}", "train.steps=1")
        assert experiment.metrics("loss") == [pytest.approx(math.log(VOCABULARY))]
        tokens.update(experiment.metrics("tokens"))
    assert tokens == {sum(len(row["input_ids"]) for row in experiment.rows[:6])}


@pytest.mark.parametrize(
    "family, rate", [("qwen3_moe", 0), ("deepseek_v3", 0.02), ("ernie4_5_moe", 0.02)]
)
def test_balancing_is_the_same_in_every_layout(tmp_path, family, rate):
    experiment = sparse(tmp_path, family)
    common = ["train.balance_loss=0.5", f"train.balance_rate={rate}"]
    for ranks, overrides in [
        (1, ["train.micro_batch=6"]),
        (4, [TWO, "parallel.tensor=2", "train.micro_batch=3", "memory.recompute=full"]),
        (4, ["parallel={expert: 2, pipeline: 2, overlap: true}", "memory.recompute=selective"]),
    ]:
        experiment.run(ranks, *common, *overrides, "train.steps=1")
        experiment.run(ranks, *common, *overrides, resumes=True)
        model = experiment.assert_matches(terms=[PlainBalance(0.5, rate)])
        trained = load(experiment.export).state_dict()
        torch.testing.assert_close(trained, model.state_dict(), atol=2e-5, rtol=1e-4)


def test_a_packed_sequence_balances_alike_on_both_paths(tmp_path):
    experiment, losses = sparse(tmp_path, rows=ragged_rows(30, longest=9)), []
    for ranks, override in [(1, "train.micro_batch=3"), (2, "model.fused=false"), (2, TWO)]:
        experiment.run(ranks, "data.packing=true", "train.balance_loss=0.5", override)
        losses.append(experiment.metrics("balance_loss") + experiment.metrics("loss"))
    assert losses[1:] == [pytest.approx(losses[0], rel=1e-4)] * 2


@pytest.mark.parametrize("precision, fused", [("bf16", True), ("bf16", False), ("fp16", True)])
def test_narrow_precisions(tmp_path, precision, fused):
    experiment = sparse(tmp_path, "deepseek_v3")
    common = [TWO, "train.balance_loss=0.5", "train.loss_scale=256", f"model.fused={fused}"]
    experiment.run(2, *common)
    wanted = experiment.metrics("grad_norm")
    experiment.run(2, *common, f"train.precision={precision}")
    assert experiment.metrics("grad_norm") == pytest.approx(wanted, rel=0.1)


def test_a_skipped_step_moves_no_bias(tmp_path):
    experiment, overflow = sparse(tmp_path, "deepseek_v3"), f"train.loss_scale={2**30}"
    experiment.run(1, "train.precision=fp16", overflow, "train.balance_rate=0.1", "train.steps=1")
    torch.testing.assert_close(*(biases_of(load(x)) for x in (experiment.start, experiment.export)))


def test_lora_adapts_attention_and_the_shared_experts(tmp_path):
    experiment, targets = sparse(tmp_path, "ernie4_5_moe"), ["q_proj", "shared_experts.up_proj"]
    experiment.run(4, LORA, f"model.lora.targets={targets}", TWO, "parallel.tensor=2")
    assert_matches_peft(experiment, targets)


def test_muon_resumes_in_any_layout_and_evaluates(tmp_path):
    experiment = sparse(tmp_path)
    common = ["optimizer.name=muon", "optimizer.lr=0.01", held_out(experiment, 3)[1]]
    common += ["train.global_batch=4", "eval.samples=1", "eval.sample_tokens=2"]
    experiment.run(1, *common, "model.fused=false")
    plain = shutil.move(tmp_path / "run", tmp_path / "plain")
    for step, layout in enumerate(
        ["{expert: 4}", "{expert: 2, tensor: 2}", "{expert: 2}"], start=1
    ):
        experiment.run(4, *common, f"parallel={layout}", f"train.steps={step}", resumes=True)
    assert experiment.metrics("eval_loss")[-1:] == pytest.approx(
        experiment.metrics("eval_loss", plain), rel=1e-4
    )
    exports = [load_file(x / "model.safetensors") for x in (experiment.export, plain / "model")]
    torch.testing.assert_close(*exports, atol=2e-5, rtol=1e-4)


def test_verify_and_the_trace_of_each_scheduler(tmp_path):
    experiment, sends = sparse(tmp_path), {}
    assert "agree with plain" in experiment.run(2, TWO, verifies=True)
    for name in ("phases", "O0", "O1"):
        experiment.run(2, TWO, f"parallel.expert_scheduling={name}", "report.trace_steps=2")
        events = json.loads((tmp_path / "run/trace-step-2.json").read_text())["traceEvents"]
        sends[name] = any("alltoall" in each.get("name", "") for each in events)
    assert sends == {"phases": True, "O0": False, "O1": False}


@pytest.mark.parametrize(
    "family, ranks, overrides, complaint",
    [
        ("qwen3_moe", 3, [TWO], "does not divide parallel.shard = 3 ranks / 1 for the other axes"),
        ("qwen3_moe", 3, ["parallel.expert=3"], "4 experts / parallel.expert=3 = 1.333"),
        ("qwen3_moe", 1, ["train.balance_rate=0.1"], "has none that its files could keep"),
        ("deepseek_v3", 1, ["train.balance_rate=0.1", LORA], "an adapter cannot keep the biases"),
        ("llama", 2, [TWO], "LlamaForCausalLM has no block of Qwen3-MoE"),
    ],
)
def test_mistakes(tmp_path, family, ranks, overrides, complaint):
    experiment = sparse(tmp_path, family) if family in FAMILIES else Experiment(tmp_path)
    output = experiment.run(ranks, *overrides, status=2)
    assert output.count(complaint) == 1 and "Traceback" not in output
