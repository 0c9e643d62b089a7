"""Times all-reduce between two network namespaces, over one rate-limited link and over two.

Of two ranks, each sends the whole buffer once. Use an otherwise idle machine.
"""

import argparse
import sys
from functools import partial

import torch
from torch import distributed
from wired import LINKS, group_of, limit_link, race, run_wired

WAYS = {
    "TCP on one link": ("plait", "tcp", LINKS[0]),
    "TCP on two": ("plait", "tcp", ",".join(LINKS)),
    "UDP on one": ("plait", "udp", LINKS[0]),
    "UDP on two": ("plait", "udp", ",".join(LINKS)),
    "Gloo on one": ("gloo", "tcp", LINKS[0]),
}


def measure(options: argparse.Namespace) -> list[str]:
    groups = [group_of(backend, links, net=net) for backend, net, links in WAYS.values()]

    def seconds_of(elements: int, rounds: int) -> list[float]:
        values = torch.zeros(elements)
        return race([partial(distributed.all_reduce, values, group=x) for x in groups], rounds)

    latencies = seconds_of(1, 50 * options.rounds)
    limit_link(rate := options.megabits * 1e6)
    times, bits = seconds_of(options.mebibytes * 2**18, options.rounds), options.mebibytes * 2**23
    return [
        f"{way}: {bits / seconds / rate:.0%} of one link's rate, {times[0] / seconds:.2f} times "
        f"the first; {latency * 1e6:.0f} us for 4 bytes"
        for way, seconds, latency in zip(WAYS, times, latencies, strict=True)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=float, default=400, help="a second, of each link")
    parser.add_argument("--mebibytes", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    sys.exit(run_wired(parser, measure))
