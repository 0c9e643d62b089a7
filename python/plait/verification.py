"""`plait verify`: trains a shrunken model in the recipe's layout and in plain Transformers."""

import json
import random
import tempfile
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.nn.functional import cross_entropy

from plait.console import PlainConsole
from plait.errors import PlaitError
from plait.job import Job
from plait.models import changes, lora, vision
from plait.models.hub_format import WeightFiles, write_small_files
from plait.models.sharding import persistent_buffers
from plait.models.shrinking import VOCABULARY, shrunken
from plait.models.source import Source, open_source
from plait.recipe import Model, Recipe
from plait.trainer import train

_TOLERANCE = 1e-3
_STEPS, _SEQ_LEN = 3, 24
# With this large eps an update follows its gradient's size, which would otherwise cancel out.
_ADAMW: dict[str, Any] = {"lr": 0.02, "eps": 0.1, "betas": (0.9, 0.95), "weight_decay": 0.01}


@dataclass
class Outcome:
    """By parameter, its trained value and its gradients' running mean, which frozen ones lack."""

    losses: list[float]
    norms: list[float]
    weights: dict[str, Tensor]
    gradients: dict[str, Tensor]


def verify(recipe: Recipe, job: Job) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="plait-verify-") as folder:
        with job.phase("shrinking the model"):
            trial, rows = _write_trial(recipe, job, Path(folder))
        ours = _in_layout(trial, job)
        verdict = None
        with job.phase("training in plain Transformers"):
            if job.rank == 0:
                verdict = _compare(ours, *_in_one_process(trial, rows))
                if recipe.optimizer.name != "adamw" or recipe.optimizer.groups:
                    PlainConsole().print("Both sides used plain AdamW, not the recipe's optimizer.")
    with job.phase("comparing"):
        if verdict:
            raise PlaitError(verdict)


def _write_trial(recipe: Recipe, job: Job, folder: Path) -> tuple[Recipe, list[dict[str, Any]]]:
    """Every rank writes the same. A step is a whole epoch, of up to two passes for each stage."""
    model = recipe.model
    patterns = [
        *model.freeze,
        *recipe.memory.recompute_layers,
        *recipe.memory.full_layers,
        *(x.module or "" for x in model.replace),
        *(model.lora.targets if model.lora else ()),
    ]
    numbered = recipe.parallel.has_stages or any(
        part[:1].isdecimal() or "[" in part for each in patterns for part in each.split(".")
    )
    config = open_source(Model(path=model.path, init="random")).config
    _save(small := shrunken(config, numbered, recipe.parallel.expert), folder / "start")
    passes = 2 * recipe.parallel.pipeline
    batch = min(recipe.train.global_batch, passes * recipe.train.micro_batch * job.readers)
    shares = recipe.parallel.shares
    if shares:  # So few rows could leave a rank none, or divide equally.
        given = [job.readers - x for x in range(job.readers)] if shares == "measure" else shares
        shares = [(1 + (each == max(given))) * (each > 0) for each in given]
        batch = int(sum(shares)) * recipe.parallel.pipeline
    draw, rows = random.Random(0), []
    for lengths in [(13, 18), (3, 6)][: 1 + recipe.data.packing] * batch:
        ids = draw.choices(range(VOCABULARY), k=draw.randint(*lengths))
        prompt = draw.randrange(len(ids) // 2)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    if vision.has_vision(config):
        _add_images(rows, small.config, folder)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trial = Recipe.model_validate(
        recipe.model_dump(include={"backend"})
        | {
            "parallel": recipe.parallel.model_dump() | {"shares": shares},
            "memory": recipe.memory.model_dump() | {"swap_folder": recipe.swap_folder()},
            "model": model.model_dump() | {"path": folder / "start", "init": "pretrained"},
            "data": {
                "path": folder / "rows.jsonl",
                "seq_len": _SEQ_LEN,
                "packing": recipe.data.packing,
            },
            "train": recipe.train.model_dump()
            | {
                "steps": _STEPS,
                "epochs": None,
                "global_batch": batch,
                "precision": "fp32",
                "max_grad_norm": None,
                "balance_loss": 0,
                "balance_rate": 0,
                "indexer_loss": 0,
            },
            "optimizer": {"schedule": "constant", **_ADAMW},
            "checkpoint": {"every": None},
            "report": {"tensorboard": False, "curves": False, "peak_flops": 1},
            "output": folder / "run",
        }
    )
    if model.lora:
        trial = trial.changed(model={"lora": model.lora.model_dump() | {"dropout": 0}})
    return trial, rows


def _add_images(rows: list[dict[str, Any]], config: Any, folder: Path) -> None:
    """Two rows in three start with one, of two or three tokens."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    encoder, token, draw = config.vision_config, config.image_token_id, random.Random(0)
    side = encoder.patch_size * encoder.spatial_merge_size
    Qwen2VLImageProcessorPil(
        size={"shortest_edge": side**2, "longest_edge": 3 * side**2},
        patch_size=encoder.patch_size,
        merge_size=encoder.spatial_merge_size,
        temporal_patch_size=encoder.temporal_patch_size,
    ).save_pretrained(folder / "start")
    for number, row in enumerate(rows):
        count = (2, 3, 0)[number % 3] * (len(row["input_ids"]) > 6)
        for key, filling in [("input_ids", token), ("labels", -100)]:
            row[key] = [filling] * count + [min(x, token - 1) for x in row[key][count:]]
        if count:
            row["image"] = str(folder / f"{number}.png")
            pixels = draw.randbytes(3 * count * side**2)
            Image.frombytes("RGB", (side, count * side), pixels).save(row["image"])


def _stock_inputs(row: dict[str, Any], source: Source) -> dict[str, Any]:
    ids = torch.tensor([row["input_ids"]])
    if "image" not in row:
        return {"input_ids": ids}
    with Image.open(row["image"]) as image:
        prepared = source.image_processor(images=[image], return_tensors="pt")
    kinds = (ids == source.config.image_token_id).int()
    return {"input_ids": ids, "mm_token_type_ids": kinds, **prepared}


def _save(model: Any, folder: Path) -> None:
    """`save_pretrained` would write only on the first rank."""
    write_small_files(folder, {"config.json": model.config.to_json_string().encode()})
    weights = {name: each.data for name, each in model.named_parameters()} | persistent_buffers(
        model
    )
    WeightFiles(folder, model, [weights]).write(weights)


def _in_layout(trial: Recipe, job: Job) -> Outcome:
    state = train(trial, job, is_trial=True)
    outcome, metrics = Outcome([], [], {}, {}), trial.output / "metrics.jsonl"
    for name, shard in state.sharded.shards.items():
        outcome.weights[name] = shard.gather(torch.float32).cpu()
    for moment in state.optimizer.moments():
        if moment.name.endswith(".exp_avg"):
            name = moment.name.removeprefix("optimizer.").removesuffix(".exp_avg")
            outcome.gradients[name] = moment.gather(torch.float32).cpu()
    for line in map(json.loads, metrics.read_text().splitlines() if job.rank == 0 else ()):
        outcome.losses.append(line["loss"])
        outcome.norms.append(line["grad_norm"])
    return outcome


def _in_one_process(trial: Recipe, rows: list[dict[str, Any]]) -> tuple[Outcome, dict[str, Tensor]]:
    """Takes one document at a time. Also returns the weights that it started from."""
    source = open_source(trial.model)
    model = vision.auto_class(source.config).from_pretrained(source.folder, dtype=torch.float32)
    model.train()
    changes.replace(model, trial.model)
    if trial.model.lora:
        _add_peft_adapters(model, trial)
    named = {_plain(name): each for name, each in model.named_parameters()}
    changes.freeze(
        {_plain(k): x for k, x in model.named_parameters(remove_duplicate=False)},
        trial.model.freeze,
    )
    start = {name: each.detach().clone() for name, each in named.items()}
    trained = [each for each in named.values() if each.requires_grad]
    optimizer, outcome = torch.optim.AdamW(trained, **_ADAMW), Outcome([], [], named, {})
    summed = (
        changes.summed(trial.train.loss)
        if trial.train.loss
        else partial(cross_entropy, reduction="sum")
    )
    targets = sum(label != -100 for row in rows for label in row["labels"][1:])
    for _ in range(_STEPS):
        outcome.losses.append(0)
        for row in rows:
            logits = model(**_stock_inputs(row, source), use_cache=False).logits[0, :-1]
            (loss := summed(logits, torch.tensor(row["labels"][1:])) / targets).backward()
            outcome.losses[-1] += loss.item()
        outcome.norms.append(
            torch.nn.utils.get_total_norm([x.grad for x in trained if x.grad is not None]).item()
        )
        optimizer.step()
        optimizer.zero_grad()
    outcome.gradients = {
        name: optimizer.state[x]["exp_avg"] for name, x in named.items() if x in optimizer.state
    }
    return outcome, start


def _plain(name: str) -> str:
    return name.replace(".base_layer.", ".").replace(".default.", ".")


def _add_peft_adapters(model: Any, trial: Recipe) -> None:
    import peft

    settings = trial.model.lora
    assert settings is not None
    targets = [*lora.targets_in(model, settings)]
    config = peft.LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=targets)
    with warnings.catch_warnings(action="ignore"):
        peft.inject_adapter_in_model(config, model)
    for name, each in model.named_parameters():
        if lora.is_adapter(_plain(name)):
            each.data = lora.initial_value(_plain(name), [*each.shape], trial.train.seed)


@torch.no_grad()
def _compare(ours: Outcome, theirs: Outcome, start: dict[str, Tensor]) -> str | None:
    """Prints each parameter's relative errors, and returns what is wrong."""
    typical = (
        torch.cat([each.flatten() for each in theirs.gradients.values()]).square().mean().sqrt()
    )
    console, errors = PlainConsole(), {}
    width = max(map(len, start))
    console.print(f"\n{'Relative error of':{width}}  gradient    update", soft_wrap=True)
    for name, weight in theirs.weights.items():
        gradient, own = (
            each.gradients.get(name, torch.zeros_like(weight)) for each in (theirs, ours)
        )
        # The floors are what rounding leaves of a gradient that is zero, and of a weight.
        pair = (
            _error(own, gradient, 1e-2 * typical * weight.numel() ** 0.5),
            _error(
                ours.weights[name] - start[name], weight - start[name], 1e-3 * weight.norm() + 1e-9
            ),
        )
        errors[name] = max(pair)
        mark = "  frozen" * (not weight.requires_grad) + "  WRONG" * (errors[name] > _TOLERANCE)
        console.print(f"{name:{width}}  {pair[0]:8.1e}  {pair[1]:8.1e}{mark}", soft_wrap=True)
    if wrong := [name for name, error in errors.items() if error > _TOLERANCE]:
        worst = max(wrong, key=errors.__getitem__)
        return (
            f"[verify] {len(wrong)} of {len(errors)} parameters differ from plain Transformers by "
            f"over {_TOLERANCE:g}. The worst is {worst}, by {errors[worst]:.2g}."
        )
    for label, got, wanted in [
        ("losses", ours.losses, theirs.losses),
        ("gradient norms", ours.norms, theirs.norms),
    ]:
        if _error(torch.tensor(got), torch.tensor(wanted), 0) > _TOLERANCE:
            return f"[verify] the {label} are {got}, but plain Transformers has {wanted}."
    console.print(
        f"All {len(errors)} parameters, the losses and the gradient norms agree with plain "
        f"Transformers over {_STEPS} steps. The largest error is {max(errors.values()):.1e}.",
        soft_wrap=True,
    )
    return None


def _error(got: Tensor, wanted: Tensor, floor: Tensor | float) -> float:
    return ((got - wanted).norm() / (wanted.norm() + floor)).nan_to_num(torch.inf).item()
