"""The recipe's optimizers, groups and gradient scaling, against one process."""

import math
import re
from itertools import product

import pytest
import torch

from optim.harness import PlainMuon
from training.harness import ADAMW, Experiment, load, on

HEADS = dict(num_attention_heads=4, num_key_value_heads=2, hidden_size=32, head_dim=8)
MUON = ["optimizer.name=muon", "optimizer.lr=0.01"]


def halves(size):
    return slice(size // 2), slice(size // 2, size)


def matrices_of(config):
    """Where the stock modules' forwards find the matrices in their fused weights."""

    def query_key_value(weight):
        queries = config.num_attention_heads * config.head_dim
        return torch.arange(len(weight)).tensor_split([queries, (queries + len(weight)) // 2])

    def by_head(weight):
        rows = torch.arange(len(weight)).view(config.num_attention_heads, 3, -1)
        return rows.transpose(0, 1).flatten(1)

    return {
        r"qkv_proj(\.lora_B.*|\.weight)": query_key_value,
        r"gate_up_proj(\.lora_B.*|\.weight)": lambda weight: halves(len(weight)),
        r"query_key_value(\.lora_B.*|\.weight)": by_head,
        r"c_attn\.weight": lambda x: [(..., y) for y in torch.arange(x.shape[1]).chunk(3)],
        r"c_attn\.lora_B.*": lambda weight: torch.arange(len(weight)).chunk(3),
        r"\.experts\.gate_up_proj": lambda x: [*product(range(len(x)), halves(x.shape[1]))],
        r"\.experts\.down_proj": lambda weight: range(len(weight)),
    }


def muon_and_adamw(model):
    groups, rest, matrices = [], [], matrices_of(model.config)
    for name, each in model.named_parameters():
        found = [matrices[ending] for ending in matrices if re.search(f"{ending}$", name)]
        is_matrix = found or (each.ndim == 2 and name.endswith(".weight"))
        if is_matrix and re.search(r"\.(layers|h|visual)\.(?!pos_embed)", name):
            groups.append(dict(params=each) | ({"matrices": found[0]} if found else {}))
        else:
            rest.append(each)
    return [
        PlainMuon(groups, 0.01, ADAMW["weight_decay"]),
        torch.optim.AdamW(rest, **ADAMW | {"lr": 0.01}),
    ]


@pytest.mark.parametrize("ranks, tensor", [(1, 1), (2, 1), (3, 1), (2, 2), (4, 2)])
def test_muon(tmp_path, device, ranks, tensor):
    experiment = Experiment(tmp_path, **HEADS)
    output = experiment.run(ranks, *MUON, f"parallel.tensor={tensor}", *on(device, ranks))
    experiment.assert_matches(optimizers=muon_and_adamw)
    assert "muon at lr 0.01, decay 0.01: model.layers.*." in output


@pytest.mark.parametrize(
    "family, config",
    [("phi3", HEADS), ("gpt2", {}), ("gpt_neox", HEADS), ("qwen3_moe", {})],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_muon_separates_fused_weights_and_experts(tmp_path, family, config):
    experiment = Experiment(tmp_path, family, **config)
    experiment.run(3, *MUON)
    experiment.assert_matches(optimizers=muon_and_adamw)


def test_muon_resumes_in_other_layouts(tmp_path):
    experiment = Experiment(tmp_path, **HEADS)
    experiment.run(4, *MUON, "parallel.tensor=2", "train.steps=1", "memory.swap_optimizer=true")
    experiment.run(3, *MUON, "train.steps=2", resumes=True)
    assert "Resuming after step 2" in experiment.run(2, *MUON, "parallel.replicate=2", resumes=True)
    experiment.assert_matches(optimizers=muon_and_adamw)


def test_a_run_can_be_continued_with_another_algorithm(tmp_path):
    experiment = Experiment(tmp_path)
    experiment.run(1, "train.steps=2")
    assert "optimizer.name was adamw" in experiment.run(1, *MUON, resumes=True, status=2)
    output = experiment.run(1, *MUON, "checkpoint.on_change=continue", resumes=True)
    assert "Resuming after step 2" in output


def test_groups_and_a_constant_factor(tmp_path):
    def optimizers(model):
        named = dict(model.named_parameters())
        for each in named.values():
            each.register_hook(lambda gradient: gradient * 0.25)
        norms = [named.pop(name) for name in list(named) if "norm" in name]
        table = named.pop("model.embed_tokens.weight")
        return [
            torch.optim.AdamW(norms, **ADAMW | dict(lr=0.05, weight_decay=0)),
            torch.optim.Adam([table], **ADAMW),
            torch.optim.AdamW(named.values(), **ADAMW),
        ]

    groups = "[{match: '*norm', lr: 0.05, weight_decay: 0}, {match: lm_head, name: adam}]"
    experiment = Experiment(tmp_path)
    experiment.run(2, f"optimizer.groups={groups}", "optimizer.gradient_scale=0.25")
    experiment.assert_matches(optimizers=optimizers)


@pytest.mark.parametrize(
    "groups, message",
    [
        (
            "[{match: q_proj, lr: 1}, {match: layers.1, lr: 2}]",
            "model.layers.1.self_attn.q_proj.weight is in both optimizer.groups[0] and",
        ),
        ("[{match: norm, name: muon}]", "model.norm.weight has the shape [30]"),
        ("[{match: k_porj}]", "has k_porj, which matches no parameter that trains. Try k_proj"),
    ],
)
def test_mistakes_in_groups(tmp_path, groups, message):
    assert Experiment(tmp_path).run(2, f"optimizer.groups={groups}", status=2).count(message) == 1


def test_fp16_learns_what_fp32_does(tmp_path, device):
    experiment = Experiment(tmp_path, **HEADS)
    overrides = ["train.precision=fp16", "train.loss_scale=1024", "parallel.tensor=2"]
    overrides.append("report.peak_flops=null")  # So that it is measured.
    experiment.run(2, *overrides, *on(device, 2))
    experiment.assert_matches(tolerance=1e-2)
    assert experiment.metrics("loss_scale") == [1024] * 3


def test_fp16_skips_overflowed_steps_and_resumes_its_scale(tmp_path):
    experiment = Experiment(tmp_path)
    overrides = ["train.precision=fp16", f"train.loss_scale={2**24}"]
    assert "step 2 overflowed" in experiment.run(3, *overrides, "train.steps=2")
    trained, start = load(experiment.export).state_dict(), load(experiment.start).state_dict()
    assert all(torch.equal(trained[name], start[name]) for name in start)
    experiment.run(2, *overrides, "train.steps=14", resumes=True)
    scales, norms = experiment.metrics("loss_scale"), experiment.metrics("grad_norm")
    skipped = norms.count(None)
    assert scales[:3] == [2**24, 2**23, 2**22] and scales[-1] == 2 ** (24 - skipped)
    assert math.isfinite(norms[-1])
