"""Context parallelism and the long-context families from a recipe, beside plain Transformers."""

import math

import pytest
import torch
import torch.nn.functional as F

import plait.kimi_k3  # noqa: F401
from training.harness import VOCABULARY, Experiment, load, on, ragged_rows, summed_loss
from training.plain_k3 import plain_k3
from training.plain_terms import PlainIndexing
from training.test_experts import LATENT, SIZES
from training.test_lora import LORA, assert_matches_peft

HYBRID = dict(layer_types=["linear_attention", "full_attention", "linear_attention"])
KIMI = LATENT | HYBRID | dict(linear_num_heads=4, linear_head_dim=6, num_local_experts=4)
FAMILIES = {
    "qwen3": dict(use_sliding_window=True, sliding_window=4, max_window_layers=2),
    "qwen3_moe": dict(num_experts=4),
    "qwen3_5_text": HYBRID
    | dict(linear_num_key_heads=4, linear_num_value_heads=8)
    | dict(linear_key_head_dim=16, linear_value_head_dim=12),
    "kimi_linear": KIMI | dict(v_head_dim=6),
    "plait_kimi_k3": KIMI
    | dict(q_lora_rank=8, routed_expert_hidden_size=20, attn_res_block_size=2)
    | dict(activation_situ_beta=0.8, activation_situ_linear_beta=1.5),
    "deepseek_v32": LATENT
    | dict(q_lora_rank=8, n_routed_experts=4, n_group=1, topk_group=1, first_k_dense_replace=1)
    | dict(index_topk=5, index_n_heads=24, index_head_dim=12),
    "mistral": dict(sliding_window=4),
    "gemma2": {},
}
LINEAR = ["qwen3_5_text", "kimi_linear", "plait_kimi_k3"]
NEW = [*LINEAR, "deepseek_v32"]
TWO = "parallel.context=2"
PACKED = "data.packing=true", "train.global_batch=4", "train.micro_batch=4", "train.steps=2"


def tiny(folder, family="qwen3", rows=None, **config):
    return Experiment(folder, family, rows, **SIZES | FAMILIES[family] | config)


@pytest.mark.parametrize(
    "ranks, overrides",
    [
        (2, "parallel={context:2,context_mode:ulysses} model.attention=sdpa"),
        (3, "parallel={context:3,context_mode:ulysses}"),
        (3, "parallel={context:3,context_mode:ring} memory.recompute=selective"),
        (2, "parallel={context:2,context_mode:colossal} model.attention=flex"),
        (2, "parallel={context:2,context_balance:false,context_async:false} backend=gloo"),
        (4, "parallel={context:4,context_mode:hybrid,hybrid_mode:ring} model.attention=sdpa"),
        (4, "parallel={context:2,context_mode:allgather} memory.recompute=selective"),
        (4, "parallel={context:2,replicate:2} memory.recompute=full memory.swap_activations=true"),
        (4, "parallel={context:2,tensor:2,context_mode:ring}"),
        (4, "parallel={context:2,pipeline:2,schedule:zero_bubble}"),
        (4, "parallel={context:2,tensor:2} model.fused=false memory.recompute=selective"),
        (1, "model.attention=sdpa model.fused=false"),
    ],
)
def test_layouts(tmp_path, device, ranks, overrides):
    experiment = tiny(tmp_path)
    spaced = [each.replace(":", ": ") for each in overrides.split()]
    experiment.run(ranks, *spaced, *on(device, ranks))
    experiment.assert_matches()


@pytest.mark.parametrize("family", NEW)
@pytest.mark.parametrize(
    "ranks, overrides",
    [
        (1, []),
        (3, ["parallel.context=3", "memory.recompute=selective"]),
        (4, [TWO, "parallel.tensor=2"]),
        (4, [TWO, "parallel.pipeline=2", "memory.recompute=full"]),
        (2, ["parallel.tensor=2", "model.fused=false"]),
    ],
)
def test_families(tmp_path, device, family, ranks, overrides):
    experiment = tiny(tmp_path, family)
    output = experiment.run(ranks, *overrides, *on(device, ranks))
    assert ("stock modules" in output) == ("model.fused=false" in overrides)
    experiment.assert_matches()


@pytest.mark.parametrize(
    "family, override",
    [
        *((x, f"parallel.linear_attention_mode={y}") for x in LINEAR for y in ("ulysses", "state")),
        *((x, "parallel.expert=2") for x in ("qwen3_moe", *NEW[1:])),
        ("mistral", "parallel.context_mode=ring"),
    ],
)
def test_packed_documents(tmp_path, device, family, override):
    experiment = tiny(tmp_path, family, ragged_rows(11, longest=10))
    experiment.run(2, TWO, override, *PACKED, *on(device, 2))
    experiment.assert_matches([experiment.rows] * 2)


@pytest.mark.parametrize("family", NEW)
def test_bf16_stays_near(tmp_path, device, family):
    experiment = tiny(tmp_path, family)
    experiment.run(2, TWO, "train.precision=bf16", "train.steps=1", *on(device, 2))
    rows, model = experiment.rows[:6], load(experiment.start)
    loss = sum(summed_loss(model, row) for row in rows) / experiment.metrics("targets")[0]
    loss.backward()
    norm = torch.nn.utils.get_total_norm([x.grad for x in model.parameters() if x.grad is not None])
    assert experiment.metrics("loss") == pytest.approx([loss.item()], rel=2e-2)
    assert experiment.metrics("grad_norm") == pytest.approx([norm.item()], rel=0.2)


@pytest.mark.parametrize(
    "family, ranks, config, overrides",
    [
        ("kimi_linear", 2, dict(n_shared_experts=0), [TWO]),
        ("qwen3_5_text", 3, {}, ["parallel.tensor=3"]),
        ("kimi_linear", 3, {}, ["parallel.tensor=3"]),
        ("deepseek_v32", 2, {}, [TWO, "parallel.expert=2", "parallel.overlap=true"]),
    ],
)
def test_odd_combinations(tmp_path, family, ranks, config, overrides):
    experiment = tiny(tmp_path, family, **config)
    experiment.run(ranks, *overrides)
    experiment.assert_matches()


def test_fp16(tmp_path):
    experiment = tiny(tmp_path)
    experiment.run(
        2, TWO, "parallel.context_mode=ring", "train.precision=fp16", "train.loss_scale=64"
    )
    experiment.assert_matches(tolerance=1e-2)


def test_k3_is_what_its_description_says(tmp_path):
    def plain_loss(model, row):
        weights = model.state_dict(keep_vars=True)
        logits = plain_k3(model.config, weights, torch.tensor(row["input_ids"]))
        return F.cross_entropy(logits[:-1], torch.tensor(row["labels"][1:]), reduction="sum")

    experiment = tiny(tmp_path, "plait_kimi_k3")
    experiment.run(2, TWO, "parallel.linear_attention_mode=state")
    experiment.summed_loss = plain_loss
    experiment.assert_matches()


@pytest.mark.parametrize(
    "ranks, overrides",
    [
        (1, []),
        (4, [TWO, "parallel.tensor=2", "memory.recompute=selective"]),
        (4, [TWO, "parallel.pipeline=2", "parallel.context_async=false", "memory.recompute=full"]),
    ],
)
def test_indexer_loss(tmp_path, ranks, overrides):
    experiment = tiny(tmp_path, "deepseek_v32")
    experiment.run(ranks, "train.indexer_loss=0.7", *overrides)
    experiment.assert_matches(terms=[PlainIndexing(0.7)])


def test_the_balance_loss_is_of_whole_sequences(tmp_path):
    experiment, found = tiny(tmp_path, "kimi_linear"), []
    for ranks in (1, 3):
        experiment.run(ranks, f"parallel.context={ranks}", "train.balance_loss=0.5")
        found.append([*experiment.metrics("balance_loss"), *experiment.metrics("grad_norm")])
    assert found[1] == pytest.approx(found[0], rel=1e-5)


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v32"])
def test_lora(tmp_path, family):
    experiment = tiny(tmp_path, family)
    targets = ["in_proj_qkv", "out_proj"] if family in LINEAR else ["kv_b_proj", "q_a_proj"]
    experiment.run(4, LORA, f"model.lora.targets={targets}", TWO, "parallel.tensor=2")
    assert_matches_peft(experiment, targets)


@pytest.mark.parametrize("mode", ["allgather", "ring"])
def test_no_target_is_lost_at_a_cut_and_none_counts_twice(tmp_path, mode):
    rows = [dict(input_ids=(ids := [*range(n, n + 8)]), labels=ids) for n in range(18)]
    experiment = tiny(tmp_path, rows=rows)
    model = load(experiment.start)
    model.lm_head.weight.data.zero_()
    model.save_pretrained(experiment.start)
    experiment.run(2, TWO, f"parallel.context_mode={mode}")
    assert experiment.metrics("targets") == [6 * 7] * 3
    assert experiment.metrics("tokens") == [6 * 8] * 3
    assert experiment.metrics("loss")[0] == pytest.approx(math.log(VOCABULARY))
    experiment.assert_matches()


@pytest.mark.parametrize("family", ["qwen3", "kimi_linear", "deepseek_v32", "mistral"])
def test_slices_of_padding_or_without_targets(tmp_path, family):
    rows = ragged_rows(18, longest=3)
    rows[0] = dict(input_ids=[*range(20)], labels=[-100] * 19 + [19])
    experiment = tiny(tmp_path, family, rows)
    experiment.run(4, "parallel.context=4", "parallel.linear_attention_mode=state")
    experiment.assert_matches()


@pytest.mark.parametrize("family", ["qwen3_5_text", "mistral"])
def test_evaluation_and_resuming_in_another_layout(tmp_path, family):
    experiment, found = tiny(tmp_path, family), []
    overrides = f"eval.path={tmp_path / 'rows.jsonl'}", "eval.samples=2", "eval.sample_tokens=3"
    for ranks in (1, 3):
        output = experiment.run(ranks, f"parallel.context={ranks}", *overrides, "train.steps=2")
        found.append(
            (experiment.metrics("eval_loss"), [x for x in output.split("\n") if " -> " in x])
        )
    assert found[1][0] == pytest.approx(found[0][0], rel=1e-5) and found[1][1] == found[0][1] != []
    experiment.run(2, "parallel.tensor=2", resumes=True)
    experiment.assert_matches()


@pytest.mark.parametrize(
    "family, ranks, overrides, message",
    [
        ("qwen3", 5, ["parallel.context_mode=ulysses"], "among 5 ranks. Use the mode allgather or"),
        ("qwen3", 2, ["parallel.context_mode=hybrid"], "Use the mode allgather or ring."),
        ("qwen3", 2, ["parallel.ulysses_degree=2"], "ulysses_degree needs context_mode=hybrid"),
        ("qwen3", 2, ["train.indexer_loss=1"], "needs DeepSeek-V3.2's sparse attention"),
        ("kimi_linear", 5, ["parallel.linear_attention_mode=ulysses"], "Use the mode state."),
        ("kimi_linear", 2, ["model.fused=false"], "which is off since model.fused is false"),
        ("deepseek_v32", 2, ["parallel.context_mode=ring"], "any key. Use allgather."),
        ("deepseek_v32", 2, ["model.attention=sdpa"], "Use model.attention=plait."),
        ("gemma2", 2, [], "its attention caps the scores. Use parallel.context=1."),
    ],
)
def test_refusals(tmp_path, family, ranks, overrides, message):
    experiment = tiny(tmp_path, family)
    output = experiment.run(ranks, f"parallel.context={ranks}", *overrides, status=2)
    assert output.count(message) == 1 and "Traceback" not in output
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


@pytest.mark.parametrize("family", ["mamba", "rwkv"])
def test_a_recurrent_model_is_refused(tmp_path, family):
    assert "cannot run on Plait's attention" in Experiment(tmp_path, family).run(2, TWO, status=2)
