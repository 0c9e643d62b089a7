"""The terms that a recipe can add to the loss, from what plain Transformers' modules see.

A term `watch`es a model. After each step's rows have run one at a time, `of_step` gives what it
adds to the loss, and the metrics that a run must log.
"""

import math
from itertools import islice

import torch
import torch.nn.functional as F

from parallel.test_experts import plain_balance

_SOFTMAX_ROUTERS = ("qwen3_moe", "mixtral", "ernie4_5_moe")


def biases_of(model):
    return [each for name, each in model.state_dict().items() if name.endswith("correction_bias")]


class PlainBalance:
    """`sizes` says how many rows each sequence has, step after step. By default one."""

    def __init__(self, coefficient, rate=0, sizes=()):
        self._coefficient, self._rate, self._sizes = coefficient, rate, iter(sizes)

    def watch(self, model):
        self._biases, self._is_softmax = (
            biases_of(model),
            model.config.model_type in _SOFTMAX_ROUTERS,
        )
        self._routed = {x: [] for name, x in model.named_modules() if name.endswith(".mlp.gate")}
        for gate in self._routed:
            gate.register_forward_hook(self._note)

    def _note(self, gate, _inputs, output):
        logits, _, experts = output
        scores = logits.softmax(-1) if self._is_softmax else logits.sigmoid()
        self._routed[gate].append((scores, experts))

    def of_step(self):
        terms, counts, sizes = [], [], next(self._sizes, None)
        for routed in self._routed.values():
            rows = iter(routed)
            for size in sizes or [1] * len(routed):
                terms.append(plain_balance(*map(torch.cat, zip(*islice(rows, size), strict=True))))
            scores, experts = map(torch.cat, zip(*routed, strict=True))
            counts.append(experts.flatten().bincount(minlength=scores.shape[-1]).double())
            routed.clear()
        for bias, each in zip(self._biases, counts, strict=False):
            bias += self._rate * (each.mean() - each).sign()
        balance = torch.stack(terms).mean()
        metrics = dict(imbalance=[(each.max() / each.mean()).item() for each in counts])
        metrics |= dict(balance_loss=balance.item()) if self._coefficient else {}
        return self._coefficient * balance, metrics


class PlainIndexing:
    def __init__(self, coefficient):
        self._coefficient, self._sum, self._tokens = coefficient, 0, 0

    def watch(self, model):
        for module in model.modules():
            if hasattr(module, "indexer"):
                module.register_forward_pre_hook(self._note, with_kwargs=True)

    def _note(self, attention, _args, given):
        hidden = given["hidden_states"][0].detach()
        self._sum += _indexer_loss(attention, hidden, given["position_embeddings"])
        self._tokens += len(hidden)

    def of_step(self):
        mean, self._sum, self._tokens = self._sum / self._tokens, 0, 0
        return self._coefficient * mean, dict(indexer_loss=mean.item())


def _indexer_loss(attention, hidden, tables):
    """Summed over the tokens, from dense matrices."""
    indexer, (cos, sin) = attention.indexer, (each[0, :, None] for each in tables)
    turned, heads = attention.qk_rope_head_dim, attention.num_heads

    def rope(x, pairs=False):
        a, b = (x[..., 0::2], x[..., 1::2]) if pairs else x[..., :turned].chunk(2, -1)
        spun = torch.cat([a, b], -1) * cos + torch.cat([-b, a], -1) * sin
        return torch.cat([spun, x[..., turned:]], -1)

    with torch.no_grad():
        low = attention.q_a_layernorm(attention.q_a_proj(hidden))
        query = attention.q_b_proj(low).view(len(hidden), heads, -1)
        latent, shared = attention.kv_a_proj_with_mqa(hidden).tensor_split([-turned], -1)
        key = attention.kv_b_proj(attention.kv_a_layernorm(latent)).view(len(hidden), heads, -1)
        plain = attention.qk_nope_head_dim
        logits = torch.einsum("thc,shc->hts", query[..., :plain], key[..., :plain])
        logits += (
            rope(query[..., plain:], True).transpose(0, 1) @ rope(shared[:, None], True)[:, 0].T
        )
    query = rope(indexer.wq_b(low).view(len(hidden), indexer.n_heads, -1))
    key = rope(indexer.k_norm(indexer.wk(hidden))[:, None])[:, 0]
    weights = indexer.weights_proj(hidden) / math.sqrt(indexer.n_heads * indexer.head_dim)
    scores = ((query @ key.T).relu() * weights[..., None]).sum(1)
    sees = torch.ones_like(scores).tril().bool()
    best = scores.masked_fill(~sees, -math.inf).topk(min(indexer.index_topk, len(hidden))).indices
    sees &= torch.zeros_like(sees).scatter(1, best, True)
    targets = (logits * attention.scaling).masked_fill(~sees, -math.inf).softmax(-1).mean(0)
    return F.kl_div(scores.masked_fill(~sees, -1e9).log_softmax(-1), targets, reduction="sum")
