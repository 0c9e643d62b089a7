"""Runs a combination, and judges it by plain Transformers, PEFT and the manual's refusals."""

import re
from pathlib import Path

import peft
import pytest
import torch

from data.harness import write
from training import test_vision
from training.combinations import STEPS, overrides_of
from training.harness import ADAMW, Experiment, ragged_rows
from training.plain_terms import PlainBalance, PlainIndexing
from training.test_experts import with_selection_biases
from training.test_lora import with_peft
from training.test_optimizer import muon_and_adamw
from training.test_watching import held_out

_MANUAL = Path(__file__).parents[2] / "docs/models.md"
_TOLERANCES = dict(fp32=1e-4, fp16=1e-2, bf16=2e-2)
_HEADING = re.compile(r" on \d+ x cpu")


def listed_refusals():
    """What their messages say."""
    table = _MANUAL.read_text().partition("## What a recipe cannot combine")[2].partition("\n#")[0]
    return re.findall(r'"([^"|]+)" \|$', table, re.MULTILINE)


def refusal_of(combination, folder):
    """Nothing if it agrees. If it is wrong, this raises an exception."""
    keys, experiment = combination.keys, _experiment(combination, folder)
    held, path = held_out(experiment, 5)
    if combination.family in test_vision.FAMILIES:
        write(folder / "held.jsonl", held := experiment.rows[:5])
    common = overrides_of(keys)
    common += [path, "eval.samples=1", "eval.sample_tokens=2"] if keys["eval.every"] else []
    for number, leg in enumerate(combination.legs):
        status = experiment.attempt(leg.ranks, *common, *overrides_of(leg.keys), resumes=True)
        output = experiment.output()
        assert status in (0, 2) and "Traceback" not in output, output
        if status == 2:
            assert not _HEADING.search(output), f"Refused late:\n{output}"
            reason = next((each for each in listed_refusals() if each in output), None)
            assert reason, f"{_MANUAL.name} lacks this refusal:\n{output}"
            return reason
        assert _HEADING.search(output) and ("Resuming after" in output) == (number > 0), output
        assert "could not be compiled" not in output, output

    tolerance = _TOLERANCES[keys.get("train.precision", "fp32")]
    is_adapter = "model.lora" in keys and not keys["model.lora"]["merge"]
    steps = _steps(experiment, keys)
    model = experiment.assert_matches(
        [[row for sequence in step for row in sequence] for step in steps],
        tolerance,
        prepare=lambda model: _prepared(model, keys),
        trained=peft.PeftModel.from_pretrained(experiment.load(experiment.start), experiment.export)
        if is_adapter
        else None,
        optimizers=_OPTIMIZERS[keys["optimizer.name"]],
        merges="model.lora" in keys and not is_adapter,
        terms=[*_terms(keys, steps)],
    )
    if keys["eval.every"]:
        with torch.no_grad():
            total = sum(experiment.summed_loss(model.eval(), row) for row in held).item()
        wanted = total / sum(label != -100 for row in held for label in row["labels"][1:])
        assert experiment.metrics("eval_loss")[-1] == pytest.approx(wanted, rel=tolerance)
    return None


_OPTIMIZERS = dict(
    adamw=None,
    adam=lambda model: [torch.optim.Adam(model.parameters(), **ADAMW)],
    muon=muon_and_adamw,
)


def _experiment(combination, folder):
    """An epoch ends in the second or the third step, which is mostly short."""
    keys, seed, sees = (
        combination.keys,
        combination.seed,
        combination.family in test_vision.FAMILIES,
    )
    count = keys["train.global_batch"] + 1 + seed % (2 * keys["train.global_batch"])
    longest = keys["data.seq_len"] - test_vision.MOST_ADDED_TOKENS * sees
    rows = ragged_rows(count * 3 // 2 if keys["data.packing"] else count, longest, seed)
    kind = test_vision.Seeing if sees else Experiment
    experiment = kind(folder, combination.family, rows, **combination.config)
    return with_selection_biases(experiment, _remember_longer)


def _terms(keys, steps):
    balance = [keys.get(f"train.balance_{name}", 0) for name in ("loss", "rate")]
    if any(balance):
        yield PlainBalance(*balance, [[*map(len, step)] for step in steps])
    if coefficient := keys.get("train.indexer_loss"):
        yield PlainIndexing(coefficient)


def _remember_longer(model):
    """In half of Qwen3.5's heads. They start by forgetting at once, so no state crosses a cut."""
    for name, each in model.named_parameters():
        if name.endswith("linear_attn.A_log"):
            each[::2] -= 3


def _prepared(model, keys):
    for name, each in model.named_parameters():
        if any(f".{pattern}." in f".{name}" for pattern in keys.get("model.freeze", ())):
            each.requires_grad_(False)
    if "model.lora" not in keys:
        return model
    linears = [x for x, y in model.named_modules() if type(y).__name__ in ("Linear", "Conv1D")]
    return with_peft(model, [x for x in linears if not x.endswith(("lm_head", "mixer.out_proj"))])


def _steps(experiment, keys):
    """The sequences of each, as lists of rows."""
    rows, batch = experiment.rows, keys["train.global_batch"]
    sequences = [[row] for row in rows]
    if keys["data.packing"]:
        sequences = _packed(rows, [*map(experiment.length_of, rows)], keys["data.seq_len"])
    epoch = [sequences[first : first + batch] for first in range(0, len(sequences), batch)]
    return (epoch * STEPS)[:STEPS]


def _packed(rows, lengths, room):
    """By best fit, longest first. The sequences come in the order of their first rows."""
    sequences = []

    def used(sequence):
        return sum(lengths[number] for number in sequence)

    for number in sorted(range(len(rows)), key=lambda number: -lengths[number]):
        if fitting := [each for each in sequences if used(each) + lengths[number] <= room]:
            max(fitting, key=used).append(number)
        else:
            sequences.append([number])
    return [[rows[number] for number in each] for each in sorted(sequences, key=min)]
