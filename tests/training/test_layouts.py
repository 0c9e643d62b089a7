"""Tensor parallelism and replicas learn what plain Transformers learns in one process."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from ranks import NETS
from training.harness import Experiment, on, ragged_rows

NINE_HEADS = dict(num_attention_heads=9, num_key_value_heads=3, hidden_size=36, head_dim=8)
FOUR_HEADS = dict(num_attention_heads=4, num_key_value_heads=2, hidden_size=32)
BIASES = dict(attention_bias=True, mlp_bias=True, pad_token_id=40)


@pytest.mark.parametrize("fused", ["true", "false"])
@pytest.mark.parametrize(
    "family, config, ranks, layout",
    [
        ("llama", NINE_HEADS, 2, "tensor=2"),
        ("llama", NINE_HEADS | BIASES, 3, "tensor=3"),
        ("llama", BIASES, 4, "tensor=2 mc2=false"),
        ("qwen3", NINE_HEADS, 4, "tensor=4"),
        ("qwen3", FOUR_HEADS, 4, "tensor=2 reshard_after_forward=true"),
        ("qwen3", {}, 4, "replicate=2 tensor=2"),
        ("llama", {}, 6, "replicate=2"),
    ],
)
def test_layouts(tmp_path, device, family, config, ranks, layout, fused):
    experiment = Experiment(tmp_path, family, **config)
    overrides = [f"parallel.{each}" for each in layout.split()]
    output = experiment.run(ranks, *overrides, f"model.fused={fused}", *on(device, ranks))
    assert ("stock modules" in output) == (fused == "false")
    experiment.assert_matches()


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe", "phi3", "olmo2", "gpt_neox"])
def test_a_stock_family_follows_its_own_plan(tmp_path, family):
    experiment = Experiment(tmp_path, family, **FOUR_HEADS | dict(head_dim=8))
    experiment.run(2, "parallel.tensor=2")
    experiment.assert_matches()


@pytest.mark.parametrize("net", [*NETS, "gloo"])
def test_long_packed_rows_on_every_kind_of_link(tmp_path, monkeypatch, net):
    """They are long enough for MC2 to cut them into pieces."""
    for name, value in NETS.get(net, {}).items():
        monkeypatch.setenv(name, value)
    experiment = Experiment(tmp_path, rows=ragged_rows(13, longest=200), **NINE_HEADS)
    overrides = ["data.packing=true", "data.seq_len=2000", "train.global_batch=2", "train.steps=2"]
    experiment.run(3, "parallel.tensor=3", *overrides, *["backend=gloo"] * (net == "gloo"))
    experiment.assert_matches([experiment.rows] * 2)


@pytest.mark.parametrize("fused", ["true", "false"])
def test_bf16_follows_fp32(tmp_path, device, fused):
    experiment = Experiment(tmp_path, "qwen3")
    overrides = ["parallel.tensor=2", "train.precision=bf16", f"model.fused={fused}"]
    experiment.run(2, *overrides, *on(device, 2))
    experiment.assert_matches(tolerance=2e-2)


@pytest.mark.parametrize("layout", ["shard=2", "tensor=2", "replicate=2"])
def test_ranks_that_share_a_batch_count_it_once(tmp_path, layout):
    experiment = Experiment(tmp_path, "qwen3", [dict(input_ids=[3, 32, 5])] * 6)
    weights = load_file(file := experiment.start / "model.safetensors")
    save_file(weights | {"lm_head.weight": torch.zeros(67, 30)}, file)
    experiment.run(2, "train.steps=1", f"parallel.{layout}")
    assert experiment.metrics("loss") == pytest.approx([math.log(67)])
    assert (experiment.metrics("tokens"), experiment.metrics("targets")) == ([18], [12])


def test_random_weights_are_the_same_in_every_layout(tmp_path):
    experiment, exports = Experiment(tmp_path, **NINE_HEADS), []
    for ranks, layout in [(1, "shard=1"), (4, "tensor=2"), (4, "replicate=2")]:
        experiment.run(ranks, "model.init=random", "train.global_batch=4", f"parallel.{layout}")
        exports.append(load_file(experiment.export / "model.safetensors"))
    torch.testing.assert_close(exports[1:], exports[:1] * 2)


def test_dropout_on_shared_activations_agrees_across_the_team(tmp_path):
    """So with no dropout inside attention, the team learns what one rank with that seed does."""
    experiment, losses = Experiment(tmp_path, "phi3", resid_pdrop=0.5), []
    for ranks, tensor in [(1, 1), (2, 2), (2, 1)]:
        experiment.run(ranks, f"parallel.tensor={tensor}")
        losses.append(experiment.metrics("loss"))
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert losses[2] != pytest.approx(losses[0], rel=1e-3)


def test_dropout_on_a_rank_s_own_heads_has_masks_of_its_own(tmp_path, monkeypatch):
    attend = torch.nn.functional.scaled_dot_product_attention

    def watched(*args, **kwargs):
        if kwargs.get("dropout_p"):
            state = torch.get_rng_state().numpy().tobytes()
            (tmp_path / f"generator-{torch.distributed.get_rank()}").write_bytes(state)
        return attend(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    Experiment(tmp_path, "phi", attention_dropout=0.5).run(2, "parallel.tensor=2", "train.steps=1")
    assert (tmp_path / "generator-0").read_bytes() != (tmp_path / "generator-1").read_bytes()


@pytest.mark.parametrize(
    "family, ranks, layout, complaint",
    [
        ("llama", 3, "tensor=2", "= 1 x 1 x 2 = 2 does not equal the number of ranks, 3"),
        ("llama", 4, "tensor=4", "parallel.tensor=4 is more than the model's 3 attention heads"),
        ("doge", 2, "tensor=2", "DogeForCausalLM fails when its base_model_tp_plan splits it"),
        ("gpt2", 2, "tensor=2", "GPT2LMHeadModel has no base_model_tp_plan"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(tmp_path, family, ranks, layout, complaint):
    output = Experiment(tmp_path, family, **FOUR_HEADS if family == "doge" else {}).run(
        ranks, f"parallel.{layout}", status=2
    )
    assert output.count(complaint) == 1 and "Traceback" not in output
