"""Every layout learns what plain Transformers learns in one process."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from training.harness import Experiment, load, on, ragged_rows


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_ranks(tmp_path, device, family, ranks):
    experiment = Experiment(tmp_path, family)
    output = experiment.run(ranks, *on(device, ranks))
    assert ("stock modules" if family == "gpt2" else "fused") in output
    experiment.assert_matches()


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.micro_batch=3"],
        ["model.fused=false", "train.micro_batch=3", "parallel.reshard_after_forward=true"],
        ["backend=gloo", "parallel.reshard_after_forward=true"],
    ],
    ids=" ".join,
)
def test_options(tmp_path, overrides):
    experiment = Experiment(tmp_path, "qwen3")
    assert ("stock modules" in experiment.run(2, *overrides)) == ("model.fused=false" in overrides)
    experiment.assert_matches()


@pytest.mark.parametrize("fused", ["true", "false"])
def test_bf16_follows_fp32(tmp_path, device, fused):
    experiment = Experiment(tmp_path)
    output = experiment.run(2, "train.precision=bf16", f"model.fused={fused}", *on(device, 2))
    assert "in bf16" in output
    experiment.assert_matches(tolerance=2e-2)


def test_automatic_precision_trains(tmp_path):
    experiment = Experiment(tmp_path)
    output = experiment.run(2, "train.precision=auto")
    experiment.assert_matches(tolerance=1e-4 if "in fp32" in output else 2e-2)


@pytest.mark.parametrize(
    "family, config, path",
    [
        ("llama", dict(attention_bias=True, mlp_bias=True, pad_token_id=5), "fused"),
        ("llama", dict(rope_parameters=dict(rope_type="yarn", factor=4.0)), "fused"),
        ("llama", dict(hidden_act="gelu"), "hidden_act is gelu"),
        (
            "qwen3",
            dict(use_sliding_window=True, sliding_window=4, max_window_layers=1),
            "fused",
        ),
        ("qwen2", dict(use_sliding_window=True, sliding_window=4, max_window_layers=1), "kernels"),
        ("gemma2", {}, "no fused path"),
        ("qwen3_moe", {}, "fused routers and experts"),
    ],
)
def test_model_options(tmp_path, family, config, path):
    experiment = Experiment(tmp_path, family, **config)
    assert path in experiment.run(2)
    experiment.assert_matches()


@pytest.mark.parametrize(
    "family, fused, apart",
    [
        ("llama", "true", False),
        ("llama", "false", False),
        ("gpt2", "true", False),
        ("gemma2", "true", False),
        ("qwen3_moe", "true", False),
        ("mamba", "true", True),
        ("rwkv", "true", True),
        ("lfm2", "true", True),
    ],
)
def test_packed_documents_never_see_each_other(tmp_path, device, family, fused, apart):
    experiment = Experiment(tmp_path, family, ragged_rows(11, longest=10))
    overrides = ["data.packing=true", "data.shuffle=true", "train.global_batch=4", "train.steps=2"]
    output = experiment.run(
        2, *overrides, "train.micro_batch=2", f"model.fused={fused}", *on(device, 2)
    )
    assert device != "cpu" or ("one document to a row" in output) == apart
    experiment.assert_matches([experiment.rows] * 2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_loss_is_a_mean_over_targets_even_in_a_short_last_step(tmp_path, ranks):
    experiment = Experiment(tmp_path, rows=(rows := ragged_rows(5)))
    experiment.run(ranks, "train.global_batch=4")
    experiment.assert_matches([rows[:4], rows[4:], rows[:4]])


@pytest.mark.parametrize("fused", ["true", "false"])
def test_a_rank_without_targets(tmp_path, fused):
    rows = ragged_rows(6)
    for row in rows[1::2]:
        row["labels"] = [-100] * len(row["labels"])
    experiment = Experiment(tmp_path, rows=rows)
    experiment.run(2, "train.global_batch=2", f"model.fused={fused}")
    experiment.assert_matches([[row] for row in rows[::2]])


def test_a_step_without_targets_changes_nothing(tmp_path):
    rows = [dict(input_ids=[4, 5, 6], labels=[-100] * 3)] * 2 + ragged_rows(2)
    experiment = Experiment(tmp_path, rows=rows)
    output = experiment.run(2, "train.global_batch=2", "train.steps=1")
    assert output.count("step 1 has no targets") == 1
    assert experiment.metrics("targets") == [0]
    torch.testing.assert_close(
        *(load(each).state_dict() for each in (experiment.export, experiment.start))
    )


@pytest.mark.parametrize("fused", ["true", "false"])
def test_the_end_token_is_learnt_when_it_is_also_the_padding(tmp_path, fused):
    padded = dict(input_ids=[7, 8, 2, 2, 2], attention_mask=[1, 1, 1, 0, 0])
    longer = dict(input_ids=[9, 8, 7, 6], labels=[-100, -100, -100, 6])
    experiment = Experiment(tmp_path, rows=[padded, longer], pad_token_id=2)
    experiment.run(1, "train.steps=1", "train.micro_batch=2", f"model.fused={fused}")
    assert experiment.metrics("targets") == [2 + 1]
    experiment.assert_matches([[dict(input_ids=[7, 8, 2], labels=[7, 8, 2]), longer]])


@pytest.mark.parametrize("family", ["gemma2", "qwen3"])
def test_equal_logits_capped_or_not_give_the_log_of_the_vocabulary(tmp_path, family):
    rows = [dict(input_ids=[3, 32, 5])]
    experiment = Experiment(tmp_path, family, rows, vocab_size=33, tie_word_embeddings=False)
    weights = load_file(file := experiment.start / "model.safetensors")
    save_file(weights | {"lm_head.weight": torch.zeros(33, 30)}, file)
    experiment.run(2, "train.steps=1")
    assert experiment.metrics("loss") == pytest.approx([math.log(33)])


def test_the_schedule_sets_each_rate(tmp_path):
    experiment = Experiment(tmp_path)
    experiment.run(1, "optimizer.schedule=linear", "optimizer.warmup_steps=2", "train.steps=4")
    assert experiment.metrics("lr") == pytest.approx([0.15, 0.3, 0.3, 0.15])
