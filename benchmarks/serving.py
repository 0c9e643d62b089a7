"""Times a KV cache from prefill in one network namespace to decode in another, on a limited link.

The time runs from the start of prefill until both sides know that the cache has arrived. The model
has a large cache for its arithmetic, so that the link is the limit. Use an otherwise idle machine.
"""

import argparse
import sys

import torch
import transformers
from torch import distributed
from transformers import LlamaConfig, LlamaModel
from wired import limit_link, race, run_wired

from plait.serving import CacheReceiver, CacheSender
from plait.transfer import Engine

LAYERS, HEADS, WIDTH, TOKENS = 16, 4, 128, 16  # A prompt's cache has 1 MiB.


@torch.no_grad()
def measure(options: argparse.Namespace) -> list[str]:
    transformers.logging.set_verbosity_error()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "head_dim": WIDTH}
    config = LlamaConfig.from_dict(
        sizes | {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
    )
    model, prompts = LlamaModel(config).eval(), torch.randint(64, (options.mebibytes, TOKENS))
    cache = model(prompts).past_key_values
    plain = torch.zeros(sum(2 * layer.keys.nbytes for layer in cache.layers), dtype=torch.uint8)
    is_prefill = distributed.get_rank() == 0
    with (
        CacheSender(model) as sender,
        CacheReceiver(model, reach="network") as receiver,
        Engine(reach="network") as engine,
    ):
        offer = [receiver.address, engine.address, engine.register(plain)]
        distributed.broadcast_object_list(offer, src=1)
        peer, requests = engine.connect(offer[1]), map(str, range(sys.maxsize))

        def prefill() -> None:
            if is_prefill:
                model(prompts)

        def ship() -> None:
            if is_prefill:
                with sender.ship(next(requests), offer[0]) as shipment:
                    model(prompts, past_key_values=shipment.cache)
                shipment.wait()
            elif receiver.receive() is None:
                sys.exit("No cache arrived.")

        def write() -> None:
            if is_prefill:
                engine.write(peer, [(plain, offer[2], 0)], b"landed").wait()
            else:
                engine.receive(120)

        limit_link(rate := options.megabits * 1e6)
        alone, shipped, written = race([prefill, ship, write], options.rounds)
    ideal = 8 * plain.nbytes / rate
    return [
        f"Prefill and its cache of {plain.nbytes >> 20} MiB: {ideal / shipped:.1%} of the link's "
        f"rate, {(alone + written) / shipped:.2f} times as fast as prefill and then one write",
        f"One write of as many bytes: {ideal / written:.1%} of the link's rate",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=float, default=1000, help="a second")
    parser.add_argument("--mebibytes", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    sys.exit(run_wired(parser, measure))
