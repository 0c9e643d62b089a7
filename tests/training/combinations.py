"""Draws a model, a recipe and one or two layouts from a seed.

It keeps to the arithmetic that a recipe must obey, and knows nothing of what Plait supports.
"""

import json
import math
import random
from dataclasses import dataclass, field

from training import test_context, test_experts, test_vision

STEPS = 3
_CONFIGS = test_experts.FAMILIES | test_context.FAMILIES
_CONFIGS["qwen3_moe"] = test_experts.FAMILIES["qwen3_moe"]
_CONFIGS["qwen3_5_moe_text"] = _CONFIGS["qwen3_5_text"] | dict(
    num_experts_per_tok=2, shared_expert_intermediate_size=9
)
_FUSED = ["llama", "qwen3", "qwen3_moe", "mixtral", *test_context.NEW]
_STOCK = ["ernie4_5_moe", "qwen3_5_moe_text", "mistral", "gemma2", "phi3"]
_STOCK += ["gpt_neox", "gpt2", "mamba", "lfm2", *test_vision.FAMILIES]
# The key for the number of experts, of the families whose experts are Plait's.
_EXPERTS = dict(qwen3_moe="num_experts", ernie4_5_moe="moe_num_experts")
_EXPERTS |= dict.fromkeys(["mixtral", "kimi_linear", "plait_kimi_k3"], "num_local_experts")
_EXPERTS |= dict.fromkeys(["deepseek_v3", "deepseek_v32"], "n_routed_experts")
# By the heads, which must divide them. Transformers' experts need rows of whole 16 bytes.
_WIDTHS = {3: 36, 4: 28, 5: 20, 6: 36}
_AXES = ["replicate", "shard", "shard", "tensor", "context", "pipeline"]
_FACTORS = {1: [], 2: [2], 3: [3], 4: [2, 2], 6: [2, 3], 8: [2, 2, 2]}


@dataclass
class Leg:
    """One command, which trains up to its `train.steps`."""

    ranks: int
    keys: dict


@dataclass
class Combination:
    """`keys` are those that all legs share. `choices` has what was drawn for each leg."""

    seed: int
    family: str
    config: dict
    keys: dict
    legs: list[Leg]
    choices: list[dict]

    def description(self):
        legs = [f"--nproc {leg.ranks} {overrides_of(self.keys | leg.keys)}" for leg in self.legs]
        return "\n".join([str(self.config), *legs])

    def values(self):
        return {each for leg in self.choices for each in leg.items()}

    def pairs(self):
        return {(x, y) for leg in self.choices for x in leg.items() for y in leg.items() if x < y}


@dataclass
class _Dice:
    """Notes each choice under its name. An option that is listed twice is twice as likely."""

    chance: random.Random
    choices: dict = field(default_factory=dict)

    def __call__(self, name, *options):
        self.choices[name] = str(chosen := self.chance.choice(options))
        return chosen

    def one_in(self, name, count):
        return self(name, True, *[False] * (count - 1))

    def keys(self, **options):
        return {name: self(name, *each) for name, each in options.items()}


def overrides_of(keys):
    return [f"{name}={json.dumps(each)}" for name, each in keys.items()]


def draw(seed):
    dice = _Dice(random.Random(seed))
    family = dice("family", *_FUSED * 3, "deepseek_v3", *_STOCK, *test_vision.FAMILIES)
    config, keys = _config(dice, family), _recipe(dice, family)
    stop = dice.chance.randrange(1, STEPS) if dice.one_in("resumes", 2) else None
    legs, choices = [], []
    for steps in filter(None, [stop, STEPS]):
        leg = None
        while not leg:
            own = _Dice(dice.chance, dict(dice.choices))
            leg = _leg(own, family, config, keys["train.global_batch"])
        leg.keys["train.steps"] = steps
        legs.append(leg)
        choices.append(own.choices)
    return Combination(seed, family, config, keys, legs, choices)


def _config(dice, family):
    config = dict(_CONFIGS.get(family, {}), num_hidden_layers=(layers := dice("layers", 3, 4, 5)))
    if family == "mamba":
        return config
    heads, key_heads = dice("heads", (3, 1), (4, 2), (4, 4), (5, 1), (6, 2), (6, 3))
    config |= dict(num_attention_heads=heads, tie_word_embeddings=dice.one_in("tied", 3))
    if family in ("gpt2", "gpt_neox"):
        return config | dict(hidden_size=8 * heads, head_dim=8)
    config |= dict(hidden_size=_WIDTHS[heads], head_dim=8, moe_intermediate_size=20)
    config["num_key_value_heads"] = heads if "kv_lora_rank" in config else key_heads
    if family in ("llama", "qwen3"):
        config["attention_bias"] = dice.one_in("biases", 2)
    if family in _EXPERTS or "moe" in family:
        config[_EXPERTS.get(family, "num_experts")] = dice("experts", 4, 6, 12)
    if "layer_types" in config:  # A head's output can be near 0, and its norm magnifies rounding.
        config["rms_norm_eps"] = 0.01
    if "layer_types" in config or family == "lfm2":
        other = "conv" if family == "lfm2" else "linear_attention"
        config["layer_types"] = [(other, "full_attention")[n % 2] for n in range(layers)]
    return config


def _recipe(dice, family):
    keys = {
        "optimizer.name": dice("optimizer", "adamw", "adam", "muon"),
        "data.packing": dice.one_in("packing", 2),
        "data.seq_len": dice.chance.choice([17, 23, 24]),
        "train.global_batch": dice("global_batch", 4, 6, 6, 8, 12),
        "eval.every": dice("evaluation", None, None, 2),
    }
    if keys["optimizer.name"] == "muon":
        keys["optimizer.lr"] = 0.01
    elif family in ("llama", "qwen3", "mistral"):  # Routers and Muon would magnify the rounding.
        keys["train.precision"] = dice("precision", "fp32", "bf16", "bf16", "fp16")
        keys["train.loss_scale"] = 256
    if (trained := dice("trained", "all", "all", "all", "some", "lora", "merged lora")) == "some":
        keys["model.freeze"] = ["h.0" if family == "gpt2" else "layers.0"]
    elif trained != "all":
        keys["model.lora"] = dict(rank=3, alpha=5, merge=trained == "merged lora")
    if (
        family in test_vision.FAMILIES
        and trained in ("all", "some")
        and dice.one_in("frozen encoder", 3)
    ):
        keys["model.freeze"] = [*keys.get("model.freeze", ()), "visual"]
    if family in _EXPERTS:
        keys["train.balance_loss"] = dice("balance_loss", 0, 0.5)
    if family in _EXPERTS and family not in ("qwen3_moe", "mixtral"):  # Those have no such bias.
        keys["train.balance_rate"] = dice("balance_rate", 0, 0, 0.02)
    if family == "deepseek_v32":
        keys["train.indexer_loss"] = dice("indexer_loss", 0, 0.7, 0.7)
    return keys


def _leg(dice, family, config, batch):
    """Nothing if the numbers do not fit."""
    ranks = dice("ranks", 1, *[2] * 4, *[3] * 2, *[4] * 7, *[6] * 2, 8)
    degrees = dict.fromkeys(_AXES, 1)
    for factor in _FACTORS[ranks]:
        degrees[dice.chance.choice(_AXES)] *= factor
    dice.choices |= {axis: str(min(size, 3)) for axis, size in degrees.items()}
    layout = degrees | dice.keys(reshard_after_forward=[None, True, False])
    if degrees["tensor"] > 1:
        layout |= dice.keys(mc2=[True, False])
    if degrees["pipeline"] > 1 and family in test_vision.FAMILIES:
        layout |= dice.keys(mpipe=[True, False])
    if family in _EXPERTS:
        most = math.gcd(degrees["shard"] * degrees["context"], config[_EXPERTS[family]])
        layout["expert"] = dice.chance.choice([most, *(n for n in range(1, 9) if most % n == 0)])
        dice.choices["expert"] = str(min(layout["expert"], 3))
        layout |= dice.keys(expert_scheduling=["auto", "phases", "O0", "O1"], overlap=[True, False])
    readers, micro = degrees["replicate"] * degrees["shard"], dice("micro_batch", 1, 1, 2, 3)
    if readers > 1 and dice.one_in("shares", 3):
        layout["shares"] = dice.chance.sample([0, 1, 1, 2, 2, 3, 3, 5], readers)
    heads = config.get("num_attention_heads", ranks) // degrees["tensor"]
    layers = config["num_hidden_layers"]
    stages = _stages(dice, layout, layers)
    context = _context(dice, degrees["context"], heads, config)
    if None in (stages, context) or not heads:
        return None
    if "shares" not in layout and batch % (readers * micro):
        return None
    keys = {f"parallel.{name}": x for name, x in (layout | stages | context).items()}
    keys |= {f"memory.{name}": x for name, x in _memory(dice).items()}
    keys["train.micro_batch"] = micro
    keys["backend"] = dice("backend", "plait", "plait", "gloo")
    keys["model.fused"] = not dice.one_in("stock", 4)
    keys["model.attention"] = dice("attention", *["auto"] * 10, "sdpa", "flex")
    # Each rank traces for itself, for some seconds.
    keys["train.compile"] = ranks <= 4 and dice.one_in("compile", 3 * ranks + 2)
    if keys["train.compile"] and (family in _STOCK or not keys["model.fused"]):
        dice.choices["compile"], keys["train.timeout"] = "stock modules", 200
    return Leg(ranks, keys)


def _stages(dice, layout, layers):
    overlaps = layout.get("overlap")
    if layout["pipeline"] == 1 and not overlaps:
        return {}
    keys = dice.keys(schedule=["1f1b", "interleaved", "zero_bubble", *["gpipe"] * (not overlaps)])
    stages = layout["pipeline"] * (2 if keys["schedule"] == "interleaved" else 1)
    if stages > layers or (overlaps and layout["reshard_after_forward"]):
        return None
    if dice.one_in("stage_layers", 2):
        ends = [*sorted(dice.chance.sample(range(1, layers), stages - 1)), layers]
        keys["stage_layers"] = [y - x for x, y in zip([0, *ends], ends, strict=False)]
    return keys


def _context(dice, ranks, heads, config):
    if ranks == 1:
        return {}
    modes = ["auto", "ulysses", "allgather", "ring", *["hybrid"] * 6 * (ranks > 3)]
    keys = dice.keys(context_mode=modes, context_balance=[True, False], context_async=[True, False])
    if keys["context_mode"] == "hybrid":
        keys |= dice.keys(ulysses_degree=[2], hybrid_mode=["auto", "allgather", "ring"])
    if heads < dict(ulysses=ranks, hybrid=2).get(keys["context_mode"], 1):
        return None
    if "linear_attention" in config.get("layer_types", ()):
        keys |= dice.keys(linear_attention_mode=["auto", "state", *["ulysses"] * (heads >= ranks)])
    return keys


def _memory(dice):
    keys = dice.keys(recompute=["none", "selective", "full"], full_layers=[[], [], [], "[12]"])
    if recomputes := keys["recompute"] != "none":
        keys |= dice.keys(recompute_layers=["*", "*", "[02]"])
    if (recomputes or keys["full_layers"]) and dice.one_in("policy", 3):
        keys["policy"] = {"*attention*": "swap", "*linear*": "save", "*mm": "swap"}
    swaps = "swap_activations", "swap_optimizer", "swap_master_weights"
    return keys | {name: dice.one_in(name, 3) for name in swaps}
