"""Trains a tiny model with `plait train`, and the same model with plain Transformers."""

import filecmp
import json
import os
import random
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import plait.verification  # noqa: F401 (loaded once, for every run)
from plait.launch import launch
from ranks import process_context

VOCABULARY = 67
DENSE = dict(
    vocab_size=VOCABULARY,
    hidden_size=30,
    intermediate_size=43,
    num_hidden_layers=3,
    num_attention_heads=3,
    num_key_value_heads=1,
    head_dim=16,
    initializer_range=0.15,
    pad_token_id=None,
    bos_token_id=1,
    eos_token_id=2,
)
NO_DROPOUT = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
MODELS = {
    "llama": DENSE | dict(tie_word_embeddings=True),
    "qwen3": DENSE,
    "gpt2": dict(vocab_size=VOCABULARY, n_embd=18, n_layer=2, n_head=3, n_positions=24)
    | NO_DROPOUT,
    "gemma2": DENSE | dict(final_logit_softcapping=1.0, sliding_window=4),
    "qwen3_moe": DENSE
    | dict(hidden_size=48, num_experts=5, num_experts_per_tok=2, moe_intermediate_size=8),
    "mamba": dict(vocab_size=VOCABULARY, hidden_size=14, state_size=3, num_hidden_layers=2),
    "rwkv": dict(vocab_size=VOCABULARY, hidden_size=14, num_hidden_layers=3, rescale_every=1),
    "lfm2": DENSE | dict(hidden_size=48, layer_types=["conv", "full_attention", "conv"]),
}
# A large eps makes the update follow the gradient's size, so a wrong scale shows.
ADAMW = dict(lr=0.3, betas=[0.9, 0.95], eps=0.5, weight_decay=0.01)


def ragged_rows(count, longest=24, seed=None):
    draw, rows = random.Random(count if seed is None else seed), []
    for _ in range(count):
        ids = draw.choices(range(VOCABULARY), k=draw.randint(2, longest))
        prompt = draw.randrange(len(ids) - 1)
        rows.append(dict(input_ids=ids, labels=[-100] * prompt + ids[prompt:]))
    return rows


def load(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def summed_loss(model, row):
    logits = model(torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1]
    labels = torch.tensor(row["labels"][1:])
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum")


def eventually(condition, explain=str):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.002)


def children_of(process):
    with suppress(OSError):
        return [*map(int, Path(f"/proc/{process}/task/{process}/children").read_text().split())]
    return []


def _launch(log, settings, *args):
    os.environ.update(settings)
    with open(log, "w") as sys.stdout:
        sys.stderr = sys.stdout
        os.dup2(sys.stdout.fileno(), 2)
        status = launch(*args)
    os._exit(status)


class Experiment:
    """A folder with a starting model, rows and a recipe. `model` makes one of no family."""

    load, summed_loss = staticmethod(load), staticmethod(summed_loss)

    def __init__(
        self, folder, family="llama", rows=None, dtype=torch.float32, model=None, **config
    ):
        self.folder, self.start, self.export = folder, folder / "start", folder / "run" / "model"
        self.rows = rows or ragged_rows(18)
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **MODELS.get(family, DENSE) | config)
        model = model() if model else AutoModelForCausalLM.from_config(config, dtype=dtype)
        for parameter in model.parameters():  # No norm or bias may hide behind its ones or zeros.
            parameter.data += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(self.start)
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, self.rows)))
        recipe = dict(
            model=dict(path=str(self.start)),
            data=dict(path=str(folder / "rows.jsonl"), seq_len=24, packing=False, shuffle=False),
            train=dict(steps=3, global_batch=6, precision="fp32", device="cpu", timeout=60),
            optimizer=dict(schedule="constant", **ADAMW),
            report=dict(tensorboard=False, curves=False, peak_flops=1e9),
            output=str(folder / "run"),
        )
        (folder / "recipe.yaml").write_text(json.dumps(recipe))

    def length_of(self, row):
        return len(row["input_ids"])

    def start_job(self, ranks, *overrides, verifies=False):
        (log := self.folder / "log").write_text("")
        arguments = (log, dict(os.environ), self.folder / "recipe.yaml", overrides, ranks, verifies)
        job = process_context(torch.cuda.is_available()).Process(target=_launch, args=arguments)
        job.start()
        return job

    def attempt(self, ranks, *overrides, resumes=False, verifies=False):
        """Returns the command's exit status."""
        if not resumes:
            shutil.rmtree(self.folder / "run" / "checkpoints", ignore_errors=True)
        job = self.start_job(ranks, *overrides, verifies=verifies)
        job.join(240)
        job.kill()
        return job.exitcode

    def run(self, ranks, *overrides, status=0, **options):
        """Returns what the command printed."""
        assert self.attempt(ranks, *overrides, **options) == status, self.output()
        return self.output()

    def output(self):
        return (self.folder / "log").read_text()

    def metrics(self, key, run=None):
        lines = ((run or self.folder / "run") / "metrics.jsonl").read_text().splitlines()
        return [
            x[key] for x in map(json.loads, lines) if ("eval_loss" in x) == key.startswith("eval")
        ]

    def assert_identical_to(self, run):
        for key in ("step", "loss", "grad_norm", "lr", "tokens"):
            assert self.metrics(key) == self.metrics(key, run), key
        ours, theirs = (each / "model.safetensors" for each in (self.export, run / "model"))
        assert filecmp.cmp(ours, theirs, shallow=False)

    def assert_matches(
        self,
        steps=None,
        tolerance=1e-4,
        prepare=None,
        trained=None,
        optimizers=None,
        merges=False,
        terms=(),
    ):
        """Compares the run with plain Transformers, which takes each step's rows one at a time.

        `prepare` changes its model first, and `trained` stands in for the exported one.
        `optimizers` makes those of its model. With `merges`, its adapters are merged at the end.
        `terms` are those of plain_terms.py that the recipe adds.
        """
        steps = steps or [self.rows[first : first + 6] for first in (0, 6, 12)]
        model = (prepare or (lambda stock: stock))(self.load(self.start)).train()
        start = {name: each.clone() for name, each in model.state_dict().items()}
        chain = (
            optimizers(model) if optimizers else [torch.optim.AdamW(model.parameters(), **ADAMW)]
        )
        losses, norms = [], []
        for term in terms:
            term.watch(model)
        for number, rows in enumerate(steps):
            targets = sum(label != -100 for row in rows for label in row["labels"][1:])
            loss = sum(self.summed_loss(model, row) for row in rows) / targets
            losses.append(loss.item())
            for added, metrics in [term.of_step() for term in terms]:
                loss = loss + added
                for key, wanted in metrics.items():
                    found = self.metrics(key)[number]
                    assert found == pytest.approx(wanted, rel=tolerance), (key, found, wanted)
            loss.backward()
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
            for optimizer in chain:
                optimizer.step()
                optimizer.zero_grad()
        for key, wanted in (("loss", losses), ("grad_norm", norms)):
            found = self.metrics(key)
            assert found == pytest.approx(wanted, rel=tolerance), (key, found, wanted)
        if merges:
            model, start = model.merge_and_unload(), self.load(self.start).state_dict()
        trained = (trained or self.load(self.export)).state_dict()
        for name, want in model.state_dict().items():
            update = (want - start[name]).norm() + 1e-3 * want.norm()
            error = (trained[name] - want).norm()
            assert error <= 5 * tolerance * update, (name, error / update)
        return model


def on(device, ranks):
    """Overrides for `device`. Gloo lets ranks share a GPU."""
    shared = device == "cuda" and ranks > torch.cuda.device_count()
    return [f"train.device={device}", *["backend=gloo"] * shared]
