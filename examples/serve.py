"""Prefills a pretrained model in one process, and decodes in another.

With no role, it runs both on this host and compares the answers with those of one process. On two
machines, start `serve.py decode FILE`, copy the FILE that it writes to the other, and run
`serve.py prefill FILE` there. `serve.py alone` prints what to expect.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from plait import PlaitError
from plait.serving import CacheReceiver, CacheSender

QUESTIONS = ["The capital of France is", "Here is a short list of things that a good teacher does:"]
PATIENCE = 600  # Seconds.


def prefill(model: Any, prompts: Any, file: Path) -> None:
    end = time.monotonic() + PATIENCE
    while not file.exists() and time.monotonic() < end:
        time.sleep(0.1)
    with CacheSender(model, name="prefill") as sender:
        with sender.ship("questions", file.read_text()) as shipment:
            tokens = model.generate(**prompts, past_key_values=shipment.cache, max_new_tokens=1)
            mask = torch.nn.functional.pad(prompts["attention_mask"], (0, 1), value=1)
            shipment.attach(input_ids=tokens, attention_mask=mask)
        shipment.wait()


def decode(model: Any, file: Path, reach: str, count: int) -> torch.Tensor:
    with CacheReceiver(model, name="decode", reach=reach) as receiver:
        descriptor, draft = tempfile.mkstemp(dir=file.parent)  # Private: the address has a secret.
        with open(descriptor, "w") as out:
            out.write(receiver.address)
        os.replace(draft, file)
        arrival = receiver.receive(timeout=PATIENCE)
        file.unlink()
    if arrival is None:
        sys.exit(f"No request came within {PATIENCE} s.")
    return model.generate(
        **arrival.tensors, past_key_values=arrival.cache, max_new_tokens=count - 1
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", nargs="?", choices=["prefill", "decode", "alone"])
    parser.add_argument("file", nargs="?", type=Path, default=Path("decoder.address"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=24, help="of each answer; at least 2")
    options = parser.parse_intermixed_args()

    warnings.filterwarnings("ignore", "`past_key_values`")  # Early 5.x has no other name for it.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.generation_config.update(do_sample=False, pad_token_id=tokenizer.pad_token_id)
    prompts = tokenizer(QUESTIONS, padding=True, return_tensors="pt")

    if options.role == "prefill":
        return prefill(model, prompts, options.file)
    if options.role == "decode":
        tokens = decode(model, options.file, "network", options.tokens)
    else:
        tokens = model.generate(**prompts, max_new_tokens=options.tokens)
    for row in tokens:
        print(repr(tokenizer.decode(row, skip_special_tokens=True)), row.tolist(), sep="\n  ")
    if options.role is None:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "address")
            other = [sys.executable, __file__, "prefill", str(file), f"--model={options.model}"]
            with subprocess.Popen(other):
                if not torch.equal(decode(model, file, "host", options.tokens), tokens):
                    sys.exit("Two processes gave other tokens than one.")
        print("Prefill and decode in two processes gave exactly these tokens of one.")


if __name__ == "__main__":
    try:
        main()
    except PlaitError as error:
        sys.exit(str(error))
