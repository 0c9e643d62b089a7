"""Adam, AdamW and Muon, with torch.optim's arguments and state dicts. The core does the work."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from plait._native import core
from plait.errors import UsageError
from plait.memory import swap_options

Group = dict[str, Any]
Folder = str | os.PathLike[str]


def update_rule(algorithm: str, **settings: Any) -> Any:
    rule = core.UpdateRule()
    rule.algorithm = getattr(core.Algorithm, algorithm)
    for key, value in settings.items():
        setattr(rule, key, value)
    rule.check()
    return rule


def _named_parameters(groups: Iterable[Group]) -> Iterator[tuple[str, Tensor, int]]:
    """With the numbers of their groups."""
    for number, group in enumerate(groups):
        names = group.get("param_names")
        for index, each in enumerate(group["params"]):
            yield names[index] if names else f"Parameter {index} of group {number}", each, number


def check_distinct(groups: Iterable[Group]) -> None:
    seen: dict[Tensor, tuple[str, int]] = {}
    for name, parameter, number in _named_parameters(groups):
        if parameter in seen:
            name, first = seen[parameter]
            place = f"groups {first} and {number}" if first < number else f"group {first} twice"
            raise UsageError(f"[optimizer] {name} is in {place}. Give it once.")
        seen[parameter] = name, number


class NativeOptimizer(Optimizer):
    """`state` shows the core's own tensors. If anyone changes its entries or the groups'
    parameters, the next step hands them all to a new core."""

    def __init__(
        self, params: Any, defaults: Group, swap: bool, swap_folder: Folder, master_weights: bool
    ) -> None:
        self._settings = os.path.abspath(swap_folder) if swap else None, master_weights
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        given = param_group["params"]
        if not isinstance(given, set):  # Which torch refuses.
            param_group["params"] = given = [given] if isinstance(given, Tensor) else list(given)
            pairs = [each if isinstance(each, tuple) else ("", each) for each in given]
            names = [name for name, _ in pairs if name]
            new = {"params": [each for _, each in pairs], "param_names": names}
            check_distinct([*self.param_groups, new])
        self._rule(self.defaults | param_group)
        super().add_param_group(param_group)

    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self.update(1.0)
        return loss

    def update(self, multiplier: float) -> None:
        """A step in which the gradients count `multiplier` times."""
        if getattr(self, "_seen", None) != self._identities():
            self._rebuild()
        try:
            self._native.step(self._rules(), multiplier)
        finally:
            self._show_state()

    def load_state_dict(self, state_dict: Group) -> None:
        earlier = self.state, self.param_groups
        # torch would round the state to its parameters' types.
        super().load_state_dict(state_dict | {"state": {}})
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        for number, (_, each, _) in zip(numbers, _named_parameters(self.param_groups), strict=True):
            if stored := state_dict["state"].get(number):
                self.state[each] = stored
        try:
            self._rebuild()
        except BaseException:
            self.state, self.param_groups = earlier
            raise

    def __getstate__(self) -> Group:
        return super().__getstate__() | {"_settings": self._settings}

    def _rule(self, group: Group) -> Any:
        raise NotImplementedError

    def _rules(self) -> list[Any]:
        return [self._rule(self.defaults | group) for group in self.param_groups]

    def _identities(self) -> list[Any]:
        return [
            [id(x) for each in group["params"] for x in (each, *self.state.get(each, {}).values())]
            for group in self.param_groups
        ]

    def _rebuild(self) -> None:
        (folder, master_weights), rules = self._settings, self._rules()
        native = core.Optimizer(folder and swap_options(folder), master_weights)
        members = list(_named_parameters(self.param_groups))
        for name, each, number in members:
            fused = (self.defaults | self.param_groups[number]).get("fused_matrices") or ()
            native.add(name, each, number, core.FusedMatrices(*fused))
        for index, (_, each, number) in enumerate(members):
            if state := self.state.get(each):
                tensors = {key: torch.as_tensor(value) for key, value in state.items()}
                native.load_state(index, rules[number].algorithm, tensors)
        self._native, self.state = native, defaultdict(dict)
        self._show_state()

    def _show_state(self) -> None:
        for index, (_, each, _) in enumerate(_named_parameters(self.param_groups)):
            shown = self.state.get(each, {})
            has_master = self._settings[1] and each.dtype != torch.float32
            is_whole = shown and (not has_master or "master" in shown)
            if not is_whole and (state := self._native.state(index)):
                self.state[each] = state
        self._seen = self._identities()


class Adam(NativeOptimizer):
    """With `swap`, the state lives in pinned memory or, for a CPU, in a file in `swap_folder`.
    `master_weights` adds to it an fp32 copy of each narrower parameter."""

    _algorithm, _usual_decay = "adam", 0.0

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        *,
        swap: bool = False,
        swap_folder: Folder = ".",
        master_weights: bool = False,
    ) -> None:
        decay = self._usual_decay if weight_decay is None else weight_decay
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": decay}
        super().__init__(params, defaults, swap, swap_folder, master_weights)

    def _rule(self, group: Group) -> Any:
        if group.get("amsgrad") or group.get("maximize"):
            raise UsageError("[optimizer] amsgrad and maximize are torch.optim's alone.")
        settings = {key: float(group[key]) for key in ("lr", "eps", "weight_decay")}
        algorithm = "adamw" if group.get("decoupled_weight_decay") else self._algorithm
        return update_rule(algorithm, betas=[*map(float, group["betas"])], **settings)


class AdamW(Adam):
    """Decays the weights themselves, by 0.01 unless told."""

    _algorithm, _usual_decay = "adamw", 0.01


class Muon(NativeOptimizer):
    """Takes matrices, and stacks of them along the first dim.

    `ns_coefficients` may also list one triple for each step. `fused_matrices=(dim, sizes)` says
    that each weight of a group holds several matrices, of these sizes along dim -2 or -1.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[Any] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: torch.dtype = torch.bfloat16,
        fused_matrices: tuple[int, Sequence[int]] | None = None,
        swap: bool = False,
        swap_folder: Folder = ".",
        master_weights: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "ns_dtype": str(ns_dtype),  # As text, which any checkpoint can hold.
            "fused_matrices": fused_matrices,
        }
        super().__init__(params, defaults, swap, swap_folder, master_weights)

    def _rule(self, group: Group) -> Any:
        triples, adjustment = group["ns_coefficients"], group["adjust_lr_fn"]
        if not all(isinstance(each, Sequence) for each in triples):
            triples = [triples] * group["ns_steps"]
        if not 0 < len(triples) < 100 or any(len(each) != 3 for each in triples):
            raise UsageError("[muon] It takes 1 to 99 steps, each with three coefficients.")
        if adjustment not in (None, "original", "match_rms_adamw"):
            raise UsageError(
                f"[muon] adjust_lr_fn={adjustment!r}. Use original or match_rms_adamw."
            )
        dtype = getattr(torch, str(group["ns_dtype"]).removeprefix("torch."), None)
        if not isinstance(dtype, torch.dtype):
            raise UsageError(f"[muon] ns_dtype={group['ns_dtype']}. Use torch.bfloat16 or float32.")
        return update_rule(
            "muon",
            coefficients=triples,
            nesterov=group["nesterov"],
            matches_adamw=adjustment == "match_rms_adamw",
            orthogonalise_in=dtype,
            **{key: float(group[key]) for key in ("lr", "eps", "weight_decay", "momentum")},
        )
