import copy
import itertools
import math
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

from plait import (
    ColwiseParallel,
    PeerLost,
    PlaitError,
    RowwiseParallel,
    Timeout,
    UsageError,
    parallelize_module,
)
from plait._native import core
from plait.models.stock_tensor import OwnRandomness, split_stock_modules
from plait.models.tensor_plan import TensorPlan
from plait.serving import CacheReceiver, CacheSender, receiver
from plait.transfer import Engine
from ranks import run_ranks

SIZES = dict(vocab_size=97, hidden_size=48, intermediate_size=24, num_hidden_layers=3, head_dim=8)
SIZES |= dict(num_attention_heads=6, num_key_value_heads=2, initializer_range=0.3)
SIZES |= dict(pad_token_id=0, bos_token_id=None, eos_token_id=None)
LATENT = dict(kv_lora_rank=16, q_lora_rank=16, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8)
LATENT |= dict(num_key_value_heads=6, first_k_dense_replace=3)
KINDS = {
    "llama": {},
    "gemma2": dict(sliding_window=4),
    "deepseek_v3": LATENT,
    "qwen3_5_text": dict(
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        **{f"linear_{each}_head_dim": 8 for each in ("key", "value")},
        **{f"linear_num_{each}_heads": 4 for each in ("key", "value")},
    ),
    "falcon_h1": dict(mamba_d_ssm=48, mamba_n_heads=6, mamba_d_state=8, mamba_chunk_size=4),
}
NEW = 6

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def tiny(kind="llama", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | KINDS.get(kind, {}) | changes)
    return AutoModelForCausalLM.from_config(config).eval()


def prompts_of(seed):
    """Three rows, padded on the left."""
    ids = torch.randint(1, 97, (3, 9), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(9) >= torch.tensor([[0], [4], [7]])).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def generate(model, count=NEW, **inputs):
    """The tokens, and the logits of the last."""
    out = model.generate(
        **inputs, max_new_tokens=count, output_logits=True, return_dict_in_generate=True
    )
    return out.sequences, out.logits[-1]


def prefill(sender, model, address, seed=0, cache=None):
    prompts = prompts_of(seed)
    with sender.ship(f"r{seed}", address, cache) as shipment:
        tokens, _ = generate(model, 1, **prompts, past_key_values=shipment.cache)
        mask = torch.nn.functional.pad(prompts["attention_mask"], (0, 1), value=1)
        shipment.attach(input_ids=tokens, attention_mask=mask)
    return shipment


def check_decoding(model, arrival, whole=None, tolerance=0):
    got = generate(model, NEW - 1, **arrival.tensors, past_key_values=arrival.cache)
    expected = generate(whole or model, **prompts_of(int(arrival.request[1:])))
    torch.testing.assert_close(got, expected, rtol=0, atol=tolerance)


@pytest.fixture
def trio():
    model = tiny()
    with CacheSender(model, name="prefill") as sender, CacheReceiver(model, name="decode") as other:
        yield model, sender, other


@pytest.mark.parametrize(
    "kind, dtype", [*((each, torch.float32) for each in KINDS), ("llama", torch.bfloat16)]
)
def test_decoding_gives_the_bits_of_one_process(kind, dtype):
    model = tiny(kind).to(dtype)
    with CacheSender(model) as sender, CacheReceiver(model) as decoder:
        prefill(sender, model, decoder.address).wait()
        check_decoding(model, decoder.receive())


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_layers_arrive_while_prefill_goes_on(kind, monkeypatch):
    model, arrived, seen = tiny(kind), threading.Semaphore(0), []
    read_layer = receiver._Assembly._read_layer

    def read_and_tell(self, origin, message):
        read_layer(self, origin, message)
        self._await_reads()
        seen.append(f"arrived {message['index']}")
        arrived.release()

    def before_the_last_layer(*_):
        assert arrived.acquire(timeout=30) and arrived.acquire(timeout=30)
        seen.append("begins 2")

    monkeypatch.setattr(receiver._Assembly, "_read_layer", read_and_tell)
    with CacheSender(model) as sender, CacheReceiver(model) as decoder:
        model.model.layers[2].register_forward_pre_hook(before_the_last_layer)
        prefill(sender, model, decoder.address).wait()
    assert seen == ["arrived 0", "arrived 1", "begins 2", "arrived 2"]


def test_the_model_may_go_on_with_a_cache_that_is_on_its_way():
    model = tiny("qwen3_5_text")
    with CacheSender(model, timeout=math.inf) as sender, CacheReceiver(model) as decoder:
        with decoder._changed:  # It reads nothing meanwhile.
            shipment = prefill(sender, model, decoder.address)
            with torch.no_grad():
                model(torch.ones(3, 1, dtype=torch.long), past_key_values=shipment.cache)
        shipment.wait()
        check_decoding(model, decoder.receive())


def test_several_workers_ship_several_requests_at_once(trio):
    model, sender, decoder = trio
    with CacheSender(model) as second, ThreadPoolExecutor(4) as pool:
        senders = [sender, second] * 4
        for each in pool.map(lambda i: prefill(senders[i], model, decoder.address, i), range(8)):
            each.wait()
    arrivals = [decoder.receive("r5"), *(decoder.receive() for _ in range(7))]
    assert arrivals[0].request == "r5" and len({each.request for each in arrivals}) == 8
    for arrival in arrivals:
        check_decoding(model, arrival)
    assert decoder.receive(timeout=0) is None


def test_a_prompt_may_be_prefilled_in_chunks(trio):
    model, sender, decoder = trio
    prompts = prompts_of(0)
    cache = model.generate(
        **{name: each[:, :8] for name, each in prompts.items()},
        max_new_tokens=1,
        return_dict_in_generate=True,
    ).past_key_values
    prefill(sender, model, decoder.address, cache=cache).wait()
    check_decoding(model, decoder.receive(), tolerance=1e-4)


def test_every_head_comes_from_a_rank_that_has_it():
    for heads, key_heads in [(8, 8), (8, 2), (9, 3), (6, 1), (12, 4)]:
        for sources, targets in itertools.product(range(1, heads + 1), repeat=2):
            held = [core.cached_heads(heads, key_heads, sources, rank) for rank in range(sources)]
            for target in range(targets):
                routes, filled = core.route_cache(heads, key_heads, sources, targets, target), []
                for source, first, to, count in routes:
                    assert to == len(filled)
                    filled += held[source][first : first + count]
                assert filled == core.cached_heads(heads, key_heads, targets, target)
                assert sources != targets or routes == [[target, 0, 0, len(filled)]]


def split(whole, group):
    """By Plait's own tensor plan. Each rank keeps only its share of the weights."""
    model = copy.deepcopy(whole)
    with patch.object(core, "TensorCut", lambda dim, unit, _=(): (dim, unit)):
        plan = TensorPlan(model, core.Team(group, False))
    for weight, (dim, unit) in plan.cuts.items():
        share = plan.share_of(weight.shape[dim] // unit)
        weight.data = weight.narrow(dim, share.offset * unit, share.size * unit).clone()
    split_stock_modules(plan, OwnRandomness(torch.device("cpu"), group.rank()))
    return model


def split_by_styles(whole, group):
    model, mesh = copy.deepcopy(whole), DeviceMesh.from_group(group, "cpu")
    styles = {f"model.layers.*.self_attn.{each}_proj": ColwiseParallel() for each in "qkv"}
    parallelize_module(model, mesh, styles | {"model.layers.*.self_attn.o_proj": RowwiseParallel()})
    return model


def serve_at_degrees(wholes, sources):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    teams = [dist.new_group(each) for each in (range(sources), range(sources, ranks))]
    team, addresses = teams[rank >= sources], [None] * ranks
    place = {"rank": team.rank(), "ranks": team.size()}
    cases = [(each, split) for each in wholes] + [(wholes[0], split_by_styles)] * (ranks == 3)
    for whole, way in cases:
        model = way(whole, team)
        with (CacheSender if rank < sources else CacheReceiver)(model, **place) as station:
            dist.all_gather_object(addresses, getattr(station, "address", None))
            if rank < sources:
                prefill(station, model, addresses[sources:]).wait()
            else:
                check_decoding(model, station.receive("r0"), whole, tolerance=1e-4)


# Of 6 heads in 2 groups, 4 ranks share key heads. In 3 groups, 2 ranks copy them for each query.
@pytest.mark.parametrize("sources, targets", [(1, 2), (2, 3), (4, 1)])
def test_the_two_sides_may_have_different_degrees(sources, targets):
    wholes = [tiny(), tiny("gemma2", num_key_value_heads=3), tiny("deepseek_v3")]
    run_ranks(sources + targets, serve_at_degrees, [*wholes, tiny("qwen3_5_text")], sources)


def tuned():
    model = tiny()
    model.model.norm.weight.data[5] += 1e-3
    return model


@pytest.mark.parametrize(
    "other, words",
    [
        (lambda: tiny("gemma2"), "model type is gemma2 in prefill and llama in decode"),
        (lambda: tiny().bfloat16(), "dtype is bfloat16 in prefill and float32 in decode"),
        (lambda: tiny(num_hidden_layers=2), "config.num_hidden_layers is 2 in prefill and 3 in"),
        (tuned, "the digest of the last norm's weights is"),
    ],
)
def test_another_model_is_one_error_on_both_sides(trio, other, words):
    model, decoder = other(), trio[2]
    words = rf"^\[cache\] Request 'r0' failed. 'odd' and 'decode' have different models: {words}"
    with CacheSender(model, name="odd") as sender:
        for wait in (prefill(sender, model, decoder.address).wait, decoder.receive):
            with pytest.raises(UsageError, match=words):
                wait()


def test_a_distributed_norm_has_the_digest_of_a_plain_one(trio):
    model, decoder = tiny(), trio[2]
    model.model.norm.weight.to_local = model.model.norm.weight.detach
    with CacheSender(model) as sender:
        prefill(sender, model, decoder.address).wait()


def test_what_cannot_be_shipped_is_refused_by_name(trio):
    model, sender, decoder = trio
    with pytest.raises(UsageError, match="Cannot ship the StaticCache of this LlamaForCausalLM"):
        sender.ship("r", decoder.address, StaticCache(model.config, max_cache_len=9))
    with pytest.raises(UsageError, match=r"Cannot ship layer 0 of this .*, which is a Dynamic\w+"):
        CacheSender(tiny("deepseek_v32", **LATENT, index_head_dim=8, index_n_heads=2))
    with pytest.raises(UsageError, match="Layer 0 caches 2 heads, but rank 1 of 2 should have 1"):
        CacheReceiver(model, rank=1, ranks=2)


def test_a_mistake_fails_its_own_request(trio):
    model, sender, decoder = trio
    for words, work in [
        ("Layer 0 was not filled", lambda _: generate(model, 1, **prompts_of(0))),
        ("Layer 0 changed after", lambda x: generate(model, 2, **prompts_of(0), past_key_values=x)),
        ("division by zero", lambda _: 1 / 0),
    ]:
        with pytest.raises(Exception, match=words), sender.ship("r", decoder.address) as shipment:
            work(shipment.cache)
        with pytest.raises(PlaitError, match=f"Request 'r' failed. .*{words}"):
            decoder.receive()
    with pytest.raises(UsageError, match="An address comes twice"):
        sender.ship("r", [decoder.address] * 2)
    with CacheReceiver(model) as spare:
        prefill(sender, model, [decoder.address, spare.address], 1)
        with pytest.raises(UsageError, match="to rank 0 of 2, but 'decode' is rank 0 of 1"):
            decoder.receive()
    prefill(sender, model, decoder.address).wait()
    with pytest.raises(UsageError, match="'decode' already has a request 'r0'"):
        prefill(sender, model, decoder.address).wait()
    check_decoding(model, decoder.receive())


def test_a_decoder_outlasts_nonsense_and_limits_its_requests(trio, monkeypatch):
    model, sender, decoder = trio
    with Engine() as stranger:
        for notice in (b"\xff", b"[]", b'{"kind": "open", "serial": 0}'):
            stranger.notify(peer := stranger.connect(decoder.address), notice)
            assert stranger.receive(30) == (peer, b"")
    monkeypatch.setattr(receiver, "MOST_REQUESTS", 1)
    prefill(sender, model, decoder.address).wait()
    with pytest.raises(PlaitError, match="'decode' holds 1 that it has yet to receive"):
        prefill(sender, model, decoder.address, 1).wait()
    check_decoding(model, decoder.receive())


def test_failures_that_nobody_receives_keep_no_request_out(trio, monkeypatch):
    model, sender, decoder = trio
    monkeypatch.setattr(receiver, "MOST_REQUESTS", 1)
    with CacheSender(tuned()) as odd, pytest.raises(UsageError, match="different models"):
        prefill(odd, model, decoder.address, 1).wait()
    prefill(sender, model, decoder.address).wait()
    check_decoding(model, decoder.receive())


def serve_with_casualties(model):
    """Ranks 0 and 1 die and freeze within prefill. Ranks 2 and 3 are decoders that do so."""
    rank, addresses = dist.get_rank(), [None] * 5
    name, fate = [("dying", signal.SIGKILL), ("frozen", signal.SIGSTOP)][rank % 2]
    sender = CacheSender(model, name=name if rank < 4 else "sound")
    decoder, hasty = (CacheReceiver(model, name=name if rank < 4 else "sound") for _ in range(2))
    hasty._timeout = 1  # Not its engine's, so that only a wait for the frozen can time out.
    dist.all_gather_object(addresses, (decoder.address, hasty.address))
    if rank < 2:
        with sender.ship(name, addresses[4][0]), sender.ship(name, addresses[4][1]):
            for address in addresses[4]:
                sender._say(sender._connect(address), "heard?", -1).wait()
            os.kill(os.getpid(), fate)
    elif rank < 4:
        decoder._hear = lambda *_: os.kill(os.getpid(), fate)
        dist.send(torch.zeros(1), 4)
        decoder.receive(timeout=60)
    else:
        dist.recv(torch.zeros(1), 2), dist.recv(torch.zeros(1), 3)
        to_dying, to_frozen, sound = (prefill(sender, model, each) for each, _ in addresses[2:])
        sound.wait()
        check_decoding(model, decoder.receive("r0"))
        with pytest.raises(PeerLost, match=r"Request 'dying' failed. Lost 'dying' at"):
            decoder.receive("dying", 60)
        with pytest.raises(Timeout, match="Waited 1 s for prefill rank 0 of 1, 'frozen'"):
            hasty.receive("frozen", 60)
        with pytest.raises(PeerLost, match=r"Request 'r0' failed. Lost 'dying' at"):
            to_dying.wait()
        assert not to_frozen.is_done() and decoder.receive("frozen", 0) is None
        sender._timeout = 0.1
        with pytest.raises(Timeout, match=r"Request 'r1' failed. Waited 0.1 s .*for 'frozen' at"):
            prefill(sender, model, addresses[3][0], 1).wait()


def test_a_workers_death_or_freeze_fails_only_its_own_requests():
    run_ranks(5, serve_with_casualties, tiny(), casualties=range(4))
