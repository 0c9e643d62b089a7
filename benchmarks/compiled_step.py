"""Times a CPU's training step with and without train.compile.

Speed is the median step after the warm-up. The last step is traced, and its time outside GEMMs and
attention is what the step would have left if both sides had the same kernels for those. Use an
otherwise idle machine.
"""

import argparse
import json
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import step
import torch

# As in pretraining, without dropout, whose masks come from torch's one serial generator.
step.MODELS["gpt2"] = dict(model_type="gpt2", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
step.MODELS["pythia"] = dict(  # Pythia-160M
    model_type="gpt_neox",
    vocab_size=50304,
    hidden_size=768,
    intermediate_size=3072,
    num_hidden_layers=12,
    num_attention_heads=12,
)
step.MODELS["gemma3"] = dict(  # Gemma 3 270M
    model_type="gemma3_text",
    vocab_size=262144,
    hidden_size=640,
    intermediate_size=2048,
    num_hidden_layers=18,
    num_attention_heads=4,
    num_key_value_heads=1,
    head_dim=256,
    sliding_window=512,
)
LIBRARY = re.compile(r"::(mm|addmm|bmm|baddbmm)$|flash_attention")
PASSES = ("forward", "backward")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="changes to the recipe of both sides")
    add(
        "--model",
        action="append",
        help=f"{', '.join(step.MODELS)} or a config.json; may repeat; by default four",
    )
    add("--precision", choices=step.DTYPES, default="fp32")
    add("--ranks", type=step.positive, default=1)
    add("--seq-len", type=step.positive, default=1024)
    add("--micro-batch", type=step.positive, default=1, help="a rank's rows in a step")
    add("--steps", type=step.positive, default=3, help="timed steps")
    add("--top", type=int, default=0, help="lists this many of the costliest operators")
    parser.set_defaults(device="cpu", tensor=1, lora=None)
    options = parser.parse_intermixed_args()
    for model in options.model or ():
        if model not in step.MODELS and not Path(model).is_file():
            parser.error(f"--model {model} is neither {', '.join(step.MODELS)} nor a file")
    return options


def milliseconds_by_name(trace: Path) -> Counter[str]:
    """Rank 0's. An event counts without those inside it, but a library call counts whole."""
    events = [x for x in json.loads(trace.read_text())["traceEvents"] if x["ph"] == "X"]
    main = next((x["pid"], x["tid"]) for x in events if x["name"] == "forward")
    times: Counter[str] = Counter()
    running: list[dict[str, Any]] = []
    for event in sorted(events, key=lambda each: (each["ts"], -each["dur"])):
        if (event["pid"], event["tid"]) != main:
            continue
        running = [x for x in running if x["ts"] + x["dur"] > event["ts"] + event["dur"] / 2]
        if not running and event["name"] not in (*PASSES, "optimizer"):
            continue
        if running and (running[0]["name"] == "optimizer" or LIBRARY.search(running[-1]["name"])):
            continue
        if running:
            times[running[-1]["name"]] -= event["dur"] / 1000
        times[event["name"]] += event["dur"] / 1000
        running.append(event)
    return times


def measure(folder: Path, options: argparse.Namespace, compiles: bool) -> tuple[float, ...]:
    """Tokens a second and, unless the model is fused, the milliseconds outside the library calls:
    of the passes, and of the whole step."""
    own = [f"train.compile={compiles}", f"report.trace_steps={step.WARM_UP_STEPS + options.steps}"]
    settings = argparse.Namespace(**vars(options) | {"overrides": [*options.overrides, *own]})
    result = step.measure("compile" if compiles else "eager", folder, settings, options.precision)
    (trace,) = folder.glob("*/trace-step-*.json")
    times = milliseconds_by_name(trace)
    trace.unlink()
    if "linear_cross_entropy" in times:  # Its GEMMs lie inside other operators.
        return (result.tokens_per_second,)
    inside = sum(time for name, time in times.items() if LIBRARY.search(name))
    optimizer = times.pop("optimizer")
    rest = times.total() - inside
    print(
        f"    {inside:,.0f} ms in GEMMs and attention, {rest:,.0f} in the rest of the "
        f"passes, {optimizer:,.0f} in the optimizer"
    )
    for name, time in times.most_common(options.top):
        print(f"    {time:8,.1f} ms  {name}")
    return result.tokens_per_second, rest, rest + optimizer


def compare(options: argparse.Namespace) -> None:
    print(
        f"{options.model} in {options.precision} on {options.ranks} x {torch.get_num_threads()} "
        f"threads, {options.micro_batch} x {options.seq_len} tokens a rank"
    )
    with tempfile.TemporaryDirectory(prefix="plait-bench-") as folder:
        step.write_inputs(Path(folder), options)
        eager, compiled = (measure(Path(folder), options, each) for each in (False, True))
    speed, *outside = (after / before for after, before in zip(compiled, eager, strict=True))
    print(f"  Compiling gives {speed:.2f} times the speed")
    if outside:
        print(
            f"  Outside GEMMs and attention it leaves {outside[0]:.2f} of the passes' time, "
            f"and {outside[1]:.2f} with the optimizer"
        )


def main() -> None:
    options = parse_options()
    step.share_cores(options.ranks)
    for model in options.model or ["gpt2", "gemma3", "pythia", "smol"]:
        compare(argparse.Namespace(**vars(options) | {"model": model}))


if __name__ == "__main__":
    main()
