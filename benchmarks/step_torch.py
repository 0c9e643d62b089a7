"""The peer of step.py: `step_torch.py RECIPE RANKS [compile]` trains with tuned PyTorch.

It uses FSDP2 and, if the recipe says so, PEFT or tensor parallelism with a parallel vocabulary.
It writes the metrics that step.py reads, measured over the same span as Plait's.
"""

import json
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, parallel
from transformers import AutoConfig, AutoModelForCausalLM


def split_layers(model: Any, mesh: Any) -> None:
    styles = {"colwise": parallel.ColwiseParallel, "rowwise": parallel.RowwiseParallel}
    stock = model.config.base_model_tp_plan.items()
    plan = {f"model.{name}": styles[style]() for name, style in stock if style in styles}
    plan["model.embed_tokens"] = parallel.RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = parallel.ColwiseParallel(use_local_output=False)
    parallel.parallelize_module(model, mesh, plan)
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight


def sharded_model(recipe: dict[str, Any], device: torch.device, compiles: bool) -> Any:
    config = AutoConfig.from_pretrained(recipe["model"]["path"])
    dtype = torch.bfloat16 if recipe["train"]["precision"] == "bf16" else torch.float32
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if lora := recipe["model"]["lora"]:
        import peft

        adapters = peft.LoraConfig(
            r=lora["rank"], lora_alpha=lora["alpha"], target_modules="all-linear"
        )
        model = peft.get_peft_model(model, adapters).get_base_model()
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    blocks = [each for each in model.modules() if type(each).__name__ in model._no_split_modules]
    if compiles:
        model.loss_function = torch.compile(model.loss_function)
        for block in blocks:
            block.compile()
    tensor = recipe["parallel"]["tensor"]
    shape = (distributed.get_world_size() // tensor, tensor)
    mesh = distributed.device_mesh.init_device_mesh(device.type, shape, mesh_dim_names=("dp", "tp"))
    if tensor > 1:
        split_layers(model, mesh["tp"])
        if shape[0] == 1 and dtype == torch.float32:  # FSDP2 would only copy.
            return model.train()
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh["dp"], mp_policy=policy, reshard_after_forward=False)
    return model.train()


def backward(model: Any, ids: Tensor, is_split: bool) -> Tensor:
    """Returns the loss."""
    if not is_split:
        (loss := model(input_ids=ids, labels=ids, use_cache=False).loss).backward()
        return loss.detach()
    logits = model(input_ids=ids, use_cache=False).logits.float().flatten(0, 1)
    targets = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100).flatten()
    with parallel.loss_parallel():
        (loss := torch.nn.functional.cross_entropy(logits, targets)).backward()
    return whole(loss.detach())


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def by_mesh(model: Any) -> list[list[Tensor]]:
    """PyTorch's operators on lists take tensors of one mesh."""
    groups: dict[Any, list[Tensor]] = {}
    for parameter in (each for each in model.parameters() if each.requires_grad):
        groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return list(groups.values())


def clip(groups: list[list[Any]], limit: float) -> None:
    norms = [torch.nn.utils.get_total_norm([each.grad for each in group]) for group in groups]
    norm = torch.stack([whole(each) for each in norms]).norm()
    for group in groups:
        torch.nn.utils.clip_grads_with_norm_(group, limit, norm)


def train(rank: int, ranks: int, recipe: dict[str, Any], compiles: bool) -> None:
    settings, output = recipe["train"], Path(recipe["output"])
    on_gpu = settings["device"] == "cuda"
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    else:  # Gloo's threads otherwise preempt each other and stall for milliseconds.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    store = distributed.FileStore(str(output / "store"), ranks)
    backend = "nccl" if on_gpu else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)

    torch.manual_seed(0)
    model = sharded_model(recipe, device, compiles)
    groups, tensor = by_mesh(model), recipe["parallel"]["tensor"]
    optimizer = torch.optim.AdamW(
        [{"params": each} for each in groups], **recipe["optimizer"], fused=True
    )
    lines = Path(recipe["data"]["path"]).read_text().splitlines()
    rows = torch.tensor([json.loads(line)["input_ids"] for line in lines], device=device)
    metrics = []
    for batch in rows.split(settings["global_batch"]):
        started = time.perf_counter()
        total = backward(model, batch.chunk(ranks // tensor)[rank // tensor], tensor > 1)
        clip(groups, settings["max_grad_norm"])
        optimizer.step()
        optimizer.zero_grad()
        distributed.all_reduce(total)
        mean = total.item() / ranks  # Waits for the device.
        seconds = time.perf_counter() - started
        metrics.append({"loss": mean, "tokens": batch.numel(), "seconds": seconds})

    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.tensor(torch.cuda.max_memory_allocated() if on_gpu else host_bytes, device=device)
    distributed.all_reduce(peak, distributed.ReduceOp.MAX)
    metrics[-1]["peak_memory_bytes"] = peak.item()
    if rank == 0:
        (output / "metrics.jsonl").write_text("".join(f"{json.dumps(m)}\n" for m in metrics))
    distributed.destroy_process_group()


if __name__ == "__main__":
    count = int(sys.argv[2])
    given = json.loads(Path(sys.argv[1]).read_text())
    torch.multiprocessing.spawn(train, (count, given, sys.argv[3:] == ["compile"]), count)
