"""What the layers of a Transformers cache hold, and whether two models' caches are alike."""

import hashlib
import json
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from plait._native import core
from plait.errors import UsageError

# These are complete as soon as they have their keys and values.
ATTENTION_KINDS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_KINDS = (
    *ATTENTION_KINDS,
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "DummyLayer",
)
BY_HEAD = ("keys", "values")  # Their dims are batch, head, token and width.
_OF_PLACE = ("device", "dtype")  # A layer may gain these two with its first tensor.
# The keys of a configuration that change nothing in a cache begin or end with these.
_IDLE_STARTS = ("_", "output_", "transformers_", "architectures", "use_cache", "return_dict")
_IDLE_ENDS = ("_token_id", "dtype", "_dropout", "_pdrop", "initializer_range", "2id", "2label")


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"torch has no dtype {name}")
    return dtype


def take_apart(layer: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Its plain values and its tensors, by paths such as "keys" and "conv_states.0"."""
    state: dict[str, Any] = {}
    for name, value in vars(layer).items():
        if isinstance(value, dict):
            state |= {f"{name}.{index}": each for index, each in value.items()}
        elif name not in _OF_PLACE:
            state[name] = value
    tensors = {path: each for path, each in state.items() if isinstance(each, Tensor)}
    return {path: each for path, each in state.items() if path not in tensors}, tensors


def put_together(layer: Any, values: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    for path, value in (values | tensors).items():
        name, _, index = path.partition(".")
        if index:
            getattr(layer, name)[int(index)] = value
        else:
            setattr(layer, name, value)
    if (first := next((each for each in tensors.values() if each.dim()), None)) is not None:
        layer.device, layer.dtype = first.device, first.dtype


class CacheForm:
    """The cache of one rank's model, learnt by running that on two tokens."""

    def __init__(self, model: PreTrainedModel, rank: int, ranks: int) -> None:
        if not 0 <= rank < ranks:
            raise UsageError(f"[cache] There is no rank {rank} among {ranks}. Count from 0.")
        self.model, self.rank, self.ranks = model, rank, ranks
        self._config = model.config.get_text_config(decoder=True)
        with torch.no_grad():
            tokens = torch.zeros(1, 2, dtype=torch.long, device=model.device)
            output = model(input_ids=tokens, use_cache=True)
        cache = next((each for each in output.values() if hasattr(each, "layers")), None)
        self.check(cache)
        self.layers = [take_apart(layer) for layer in cache.layers]  # type: ignore[union-attr]
        self._heads = [self._heads_of(index) for index in range(len(self.layers))]
        # What both sides must agree on, with the likeliest difference first.
        facts = {"model type": model.config.model_type, "dtype": name_of(model.dtype)}
        for key, value in sorted(self._config.to_dict().items()):
            if not key.startswith(_IDLE_STARTS) and not key.endswith(_IDLE_ENDS):
                facts[f"config.{key}"] = value
        for index, (values, tensors) in enumerate(self.layers):
            facts[f"the state of layer {index}"] = sorted(values | tensors)
            for path, tensor in tensors.items():
                facts[f"{path} of layer {index}"] = self._describe(index, path, tensor)
        facts["the digest of the last norm's weights"] = self._digest()
        self.facts = json.loads(json.dumps(facts, default=str))

    def check(self, cache: Any) -> None:
        name = type(self.model).__name__
        if type(cache) is not DynamicCache or cache.offloading:
            kind = "offloaded cache" if type(cache) is DynamicCache else type(cache).__name__
            raise UsageError(
                f"[cache] Cannot ship the {kind} of this {name}. Use a decoder in evaluation mode "
                "with a plain DynamicCache."
            )
        for index, layer in enumerate(cache.layers):
            if (kind := type(layer).__name__) not in _KINDS:
                raise UsageError(
                    f"[cache] Cannot ship layer {index} of this {name}, which is a {kind}. Use a "
                    "model with full, sliding, latent or linear attention."
                )

    def new_cache(self) -> DynamicCache:
        return DynamicCache(config=self.model.config)

    def difference(self, facts: dict[str, Any]) -> str | None:
        """Another release of Transformers may have other keys in the same configuration."""
        for name, own in self.facts.items():
            if (theirs := facts.get(name, own if name.startswith("config.") else None)) != own:
                return f"{name} is {theirs} in prefill and {own} in decode"
        return None

    def routes(self, index: int, path: str, sources: int) -> list[list[int]] | None:
        """[source, its first head, this rank's, count], or None if each rank has all the tensor."""
        heads = self._heads[index] if path in BY_HEAD else None
        return heads and core.route_cache(*heads, sources, self.ranks, self.rank)

    def _heads_of(self, index: int) -> tuple[int, int] | None:
        """The whole model's query and key heads, if ranks share this layer out."""
        if (keys := self.layers[index][1].get("keys")) is None:
            return None
        if keys.shape[1] == 1 and keys.shape[3] == getattr(self._config, "kv_lora_rank", None):
            return None  # The latents, from which every head makes its keys.
        config = getattr(self._config, "per_layer_config", {index: self._config})[index]
        heads = config.num_attention_heads
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        if self.ranks == 1:  # Some models keep other heads than their configuration says.
            return max(heads, keys.shape[1]), keys.shape[1]
        if keys.shape[1] != (
            due := len(core.cached_heads(heads, key_heads, self.ranks, self.rank))
        ):
            raise UsageError(
                f"[cache] Layer {index} caches {keys.shape[1]} heads, but rank {self.rank} of "
                f"{self.ranks} should have {due} of the model's {key_heads}. Give the rank and the "
                "degree with which the model's attention is split."
            )
        return heads, key_heads

    def _describe(self, index: int, path: str, tensor: Tensor) -> str:
        shape: list[object] = ["batch", *tensor.shape[1:]][: tensor.dim()]
        if path in BY_HEAD:
            heads = self._heads[index]
            shape[1:3] = heads[1] if heads else shape[1], "tokens"
        return f"{name_of(tensor.dtype)} [{', '.join(map(str, shape))}]"

    def _digest(self) -> str:
        """No split cuts this weight, and nearly all training changes it."""
        width = (self._config.hidden_size,)
        weights = self.model.named_parameters()
        norms = [each for name, each in weights if name.endswith("weight") and each.shape == width]
        values = [each.to_local() if hasattr(each, "to_local") else each for each in norms[-1:]]
        return hashlib.sha256(str([each.tolist() for each in values]).encode()).hexdigest()[:12]
