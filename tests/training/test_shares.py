"""Ranks that take unequal parts of each batch learn what plain Transformers learns."""

import shutil

import pytest
import torch

from plait import shares
from plait.models.passes import Passes
from training.harness import Experiment, on, ragged_rows
from training.test_experts import sparse
from training.test_layouts import FOUR_HEADS

patches_ranks = pytest.mark.skipif(torch.cuda.is_available(), reason="Fresh ranks see no patch.")


@pytest.mark.parametrize(
    "family, ranks, layout, split",
    [
        ("llama", 3, "shares=[1,0,5]", "1 + 0 + 5"),
        ("gpt2", 2, "shares=[1,2] replicate=2", "2 + 4"),
        ("qwen3", 4, "shares=[2,1] tensor=2 reshard_after_forward=true", "4 + 2"),
        ("llama", 4, "shares=[2,1] replicate=2 context=2", "4 + 2"),
        ("llama", 4, "shares=[5,1] replicate=2 pipeline=2 schedule=zero_bubble", "5 + 1"),
        ("qwen3", 4, "shares=[3,1,1,1] replicate=2", "3 + 1 + 1 + 1"),
        ("llama", 4, "shares=[1,5] pipeline=2", "1 + 5"),
    ],
)
def test_layouts(tmp_path, device, family, ranks, layout, split):
    experiment = Experiment(tmp_path, family, **FOUR_HEADS if family != "gpt2" else {})
    overrides = [f"parallel.{each}" for each in layout.split()]
    output = experiment.run(ranks, "train.micro_batch=2", *overrides, *on(device, ranks))
    assert f"shares: {split} sequences" in output
    experiment.assert_matches()


def test_experts(tmp_path):
    experiment = sparse(tmp_path)
    output = experiment.run(2, "parallel.shares=[2,1]", "parallel.expert=2")
    assert "train.micro_batch=1 is too small" in output
    experiment.assert_matches()


def test_two_clusters_and_a_short_last_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CLUSTERS", "0,0,1")
    experiment = Experiment(tmp_path, "ernie4_5", rows := ragged_rows(13))
    output = experiment.run(3, "parallel.shares=[2,2,1]", "train.global_batch=5")
    assert "shares: 2 + 2 + 1 sequences" in output
    experiment.assert_matches([rows[:5], rows[5:10], rows[10:]])


@patches_ranks
def test_each_rank_computes_its_share_and_evaluation_counts_each_row(tmp_path, monkeypatch):
    def counting(self, forwards, **options):
        with open(tmp_path / f"passes-{torch.distributed.get_rank()}", "a") as file:
            print(len(forwards), file=file)
        return train(self, forwards, **options)

    experiment, train = Experiment(tmp_path), Passes.train
    recipe = ["parallel.replicate=2", f"eval.path={tmp_path / 'rows.jsonl'}"]
    experiment.run(2, *recipe)
    wanted = experiment.metrics("eval_loss")
    monkeypatch.setattr(Passes, "train", counting)
    experiment.run(2, *recipe, "parallel.shares=[1,2]")
    passes = [(tmp_path / f"passes-{rank}").read_text().split() for rank in range(2)]
    assert passes == [["2"] * 3, ["4"] * 3]
    assert experiment.metrics("eval_loss") == pytest.approx(wanted, rel=1e-5)


@patches_ranks
def test_measured_speeds_are_kept_until_the_ranks_change(tmp_path, monkeypatch):
    def pretend(*speeds):
        monkeypatch.setattr(shares, "_flops", lambda job, dtype: speeds[job.rank])

    experiment = Experiment(tmp_path, "gpt2", resid_pdrop=0.2)
    recipe = ["parallel.shares=measure", "train.micro_batch=2", "checkpoint.every=1"]
    pretend(2e9, 1e9)
    assert "4 + 2 sequences a step, for the measured speeds 1.00 : 0.50" in experiment.run(
        2, *recipe
    )
    shutil.copytree(tmp_path / "run", tmp_path / "unbroken")
    shutil.rmtree(tmp_path / "run/checkpoints/step-3")
    pretend(1e9, 1e9, 1e9)
    assert "4 + 2 sequences a step, for the kept" in experiment.run(2, *recipe, resumes=True)
    experiment.assert_identical_to(tmp_path / "unbroken")
    output = experiment.run(3, *recipe, "train.steps=4", resumes=True)
    assert "2 + 2 + 2 sequences a step, for the measured" in output


def test_a_real_measurement(tmp_path):
    experiment = Experiment(tmp_path)
    assert "for the measured speeds" in experiment.run(2, "parallel.shares=measure")
    experiment.assert_matches()


@pytest.mark.parametrize("value", ["measure", "[50,1]"])
def test_verify_gives_every_rank_rows_and_some_more(tmp_path, value):
    output = Experiment(tmp_path).run(2, f"parallel.shares={value}", verifies=True)
    assert "agree with plain Transformers" in output and "shares: 2 + 1 sequences" in output


@pytest.mark.parametrize(
    "value, complaint",
    [
        ("[1,2,3]", "parallel.shares has 3 numbers, but ranks = 2"),
        ("[0,0]", "gives no rank any rows"),
        ("[1,-1]", "greater than or equal to 0"),
        ("fast", "is not valid. Use measure, or a list such as [2, 1]"),
    ],
)
def test_wrong_shares_are_refused(tmp_path, value, complaint):
    output = Experiment(tmp_path).run(2, f"parallel.shares={value}", status=2)
    assert output.count(complaint) == 1 and "Traceback" not in output
