"""Times a training step of Plait beside tuned PyTorch, on one model and the same rows.

Speed is the median step after the warm-up. Memory is the fullest rank's peak: resident on a CPU,
allocated on a GPU. Use an otherwise idle machine.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from flops import best_gemm_flops, emulates_bf16, flops_per_token
from transformers import AutoConfig

from plait.recipe import Lora

MODELS: dict[str, dict[str, Any]] = {
    "smol": dict(  # SmolLM2-135M
        model_type="llama",
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    ),
    "qwen3": dict(  # Qwen3-1.7B
        model_type="qwen3",
        vocab_size=151936,
        hidden_size=2048,
        intermediate_size=6144,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
    ),
    "experts": dict(  # Four of Qwen3-30B-A3B's layers.
        model_type="qwen3_moe",
        vocab_size=151936,
        hidden_size=2048,
        num_hidden_layers=4,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
    "linear": dict(  # Qwen3.5's layers, of which three in four have linear attention.
        model_type="qwen3_5_text",
        vocab_size=151936,
        hidden_size=2048,
        intermediate_size=6144,
        num_hidden_layers=12,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    "tiny": dict(  # Only shows that the benchmark runs.
        model_type="llama",
        vocab_size=250,
        hidden_size=48,
        intermediate_size=80,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    ),
}
# PyTorch's tensor parallelism needs heads that the ranks divide.
MODELS["smol-even"] = MODELS["smol"] | dict(
    num_attention_heads=8, num_key_value_heads=4, head_dim=64
)
DEFAULTS: dict[str, dict[str, Any]] = {
    "cpu": dict(model="smol", seq_len=512, micro_batch=1, steps=5),
    "cuda": dict(model="qwen3", seq_len=2048, micro_batch=2, steps=20),
}
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
WARM_UP_STEPS = 2
DEADLINE_SECONDS = 3600
# malloc keeps its memory, in huge pages, instead of faulting it in again at every step.
TUNED_MALLOC = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}:glibc.malloc.hugetlb=1"


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    peak_bytes: int


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument

    def defaults(name: str) -> str:
        return f"{DEFAULTS['cpu'][name]} on a CPU and {DEFAULTS['cuda'][name]} on GPUs by default"

    add("overrides", nargs="*", metavar="KEY=VALUE", help="changes to Plait's recipe alone")
    add("--device", choices=DEFAULTS, help="cuda if there is a GPU")
    add("--model", help=f"{', '.join(MODELS)} or a config.json; {defaults('model')}")
    add("--precision", choices=DTYPES, action="append", help="may repeat; both on a CPU, else bf16")
    add("--ranks", type=positive, help="2 on a CPU, or one for each GPU")
    add("--tensor", type=positive, default=1, help="ranks that split each layer; try smol-even")
    add("--lora", type=positive, metavar="RANK", help="adapt all linear layers; the peer is PEFT")
    add("--compile-peer", action="store_true", help="give the peer's blocks and loss to Inductor")
    add("--seq-len", type=positive, help=defaults("seq_len"))
    add("--micro-batch", type=positive, help=f"a rank's rows in a step; {defaults('micro_batch')}")
    add("--steps", type=positive, help=f"timed steps; {defaults('steps')}")
    add("--peak-gflops", type=positive, help="of one rank; measured by default")
    options = parser.parse_intermixed_args()

    gpus = torch.cuda.device_count()
    options.device = options.device or ("cuda" if gpus else "cpu")
    ranks = max(gpus, 1) if options.device == "cuda" else 2
    for name, value in (DEFAULTS[options.device] | {"ranks": ranks}).items():
        setattr(options, name, getattr(options, name) or value)
    if options.device == "cuda" and options.ranks > gpus:
        parser.error(f"each rank needs a GPU, but torch sees {gpus} for {options.ranks}")
    if options.lora and options.tensor > 1:
        parser.error("PEFT has no tensor parallelism to compare --lora with")
    if options.ranks % options.tensor:
        parser.error(f"--tensor {options.tensor} does not divide {options.ranks} ranks")
    if options.model not in MODELS and not Path(options.model).is_file():
        parser.error(f"--model {options.model} is neither {', '.join(MODELS)} nor a file")
    if options.peak_gflops and len(options.precision or []) != 1:
        parser.error("--peak-gflops holds for one precision; name it with --precision")
    return options


def default_precisions(device: torch.device) -> list[str]:
    if emulates_bf16(device):
        print("Skipping bf16, which this CPU emulates slowly; --precision bf16 runs it anyway.")
        return ["fp32"]
    return ["bf16"] if device.type == "cuda" else ["bf16", "fp32"]


def lora_of(options: argparse.Namespace) -> dict[str, Any] | None:
    return {"rank": options.lora, "alpha": 2 * options.lora} if options.lora else None


def write_inputs(folder: Path, options: argparse.Namespace) -> None:
    known = MODELS.get(options.model)
    config = json.dumps(known) if known else Path(options.model).read_text()
    (folder / "config.json").write_text(config)
    vocabulary = range(AutoConfig.from_pretrained(folder).vocab_size)
    draw = random.Random(0)
    with (folder / "rows.jsonl").open("w") as rows:
        for _ in range((WARM_UP_STEPS + options.steps) * options.ranks * options.micro_batch):
            print(json.dumps({"input_ids": draw.choices(vocabulary, k=options.seq_len)}), file=rows)


def measure(name: str, folder: Path, options: argparse.Namespace, precision: str) -> Result:
    output = Path(tempfile.mkdtemp(dir=folder))
    recipe = {
        "model": {"path": str(folder), "init": "random", "lora": lora_of(options)},
        "data": {
            "path": str(folder / "rows.jsonl"),
            "seq_len": options.seq_len,
            "packing": False,
            "shuffle": False,
        },
        "train": {
            "steps": WARM_UP_STEPS + options.steps,
            "global_batch": options.ranks * options.micro_batch,
            "micro_batch": options.micro_batch * options.tensor,
            "precision": precision,
            "device": options.device,
            "max_grad_norm": 1.0,
        },
        "optimizer": {"lr": 0.0001, "betas": [0.9, 0.95], "weight_decay": 0.1},
        "parallel": {"tensor": options.tensor},
        "checkpoint": {"every": None},
        "report": {"curves": False},
        "output": str(output),
    }
    (path := output / "recipe.json").write_text(json.dumps(recipe))
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    if name != "PyTorch":
        command = ["-m", "plait", "train", path, "--nproc", options.ranks, *options.overrides]
    else:
        command = [Path(__file__).with_name("step_torch.py"), path, options.ranks]
        command += ["compile"] * options.compile_peer
        environment |= dict(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        environment |= dict(GLIBC_TUNABLES=TUNED_MALLOC)
    finished = subprocess.run(
        [sys.executable, *map(str, command)],
        env=environment,
        stdout=subprocess.DEVNULL,
        timeout=DEADLINE_SECONDS,
    )
    if finished.returncode:
        sys.exit(f"[bench] {name} ended with status {finished.returncode}; see above.")
    steps = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    speeds = [step["tokens"] / step["seconds"] for step in steps[WARM_UP_STEPS:]]
    result = Result(statistics.median(speeds), steps[-1]["peak_memory_bytes"])
    print(
        f"  {name:7}  {result.tokens_per_second:10,.0f} tokens/s  "
        f"{result.peak_bytes / 2**20:8,.0f} MiB  last loss {steps[-1]['loss']:.3f}"
    )
    return result


def compare(folder: Path, options: argparse.Namespace, precision: str) -> None:
    print(
        f"{options.model} in {precision} on {options.ranks} x {options.device}, "
        f"tensor={options.tensor}, {f'LoRA of rank {options.lora}, ' if options.lora else ''}"
        f"{options.micro_batch} x {options.seq_len} tokens a rank"
    )
    ours, theirs = (measure(name, folder, options, precision) for name in ("Plait", "PyTorch"))
    print(
        f"  Plait has {ours.tokens_per_second / theirs.tokens_per_second:.2f} times the speed "
        f"and {ours.peak_bytes / theirs.peak_bytes:.2f} times the memory"
    )
    if options.peak_gflops:
        peak, kind = options.peak_gflops * 1e9, "the given peak"
    else:
        peak = best_gemm_flops(torch.device(options.device), DTYPES[precision])
        kind = "the best large GEMM measured here"
        torch.cuda.empty_cache()
    adapters = Lora(rank=options.lora) if options.lora else None
    flops = (
        flops_per_token(folder, options.seq_len, adapters) * ours.tokens_per_second / options.ranks
    )
    print(
        f"  Each of its ranks does {flops / 1e9:,.1f} model GFLOP/s: "
        f"{flops / peak:.0%} of {kind}, {peak / 1e9:,.0f}"
    )


def share_cores(ranks: int) -> None:
    if not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))


def main() -> None:
    options = parse_options()
    share_cores(options.ranks)
    with tempfile.TemporaryDirectory(prefix="plait-bench-") as folder:
        write_inputs(Path(folder), options)
        for precision in options.precision or default_precisions(torch.device(options.device)):
            compare(Path(folder), options, precision)


if __name__ == "__main__":
    main()
