"""What a recipe changes in the stock model: the user's own code, adapters, frozen parameters."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from plait.errors import UsageError, gist
from plait.models import lora
from plait.models.patterns import abridged, matching
from plait.models.sharding import owners, set_tensor
from plait.recipe import Model, Recipe, Replacement

# From logits [tokens, vocabulary] and targets [tokens] to their summed loss.
SummedLoss = Callable[[Tensor, Tensor], Tensor]

_ATTENTION = "attention"


@dataclass
class Changes:
    lines: list[str] = field(default_factory=list)  # For the user.
    modules: set[nn.Module] = field(default_factory=set)  # Replaced, and all within them.
    loss: SummedLoss | None = None


def change(model: PreTrainedModel, recipe: Recipe) -> Changes:
    changes = replace(model, recipe.model)
    if name := recipe.train.loss:
        changes.loss = summed(name)
        changes.lines.append(f"replaced: the loss by {name}")
    if settings := recipe.model.lora:
        lora.add_adapters(model, settings)
        changes.lines.append(
            f"LoRA of rank {settings.rank}: {abridged(lora.adapted_layers(model))}"
        )
    if frozen := freeze(dict(model.named_parameters(remove_duplicate=False)), recipe.model.freeze):
        changes.lines.append(f"frozen: {abridged(frozen)}")
    return changes


def freeze(parameters: dict[str, nn.Parameter], patterns: list[str]) -> list[str]:
    frozen = matching("model.freeze", patterns, parameters, "parameter", inside=True)
    for name in frozen:
        parameters[name].requires_grad_(False)
    if not any(each.requires_grad for each in parameters.values()):
        raise UsageError("[model] model.freeze leaves nothing to train. Remove a pattern.")
    return frozen


def replace(model: PreTrainedModel, settings: Model) -> Changes:
    changes = Changes()
    for each in settings.replace:
        theirs = _imported("model.replace", each.by)
        if each.module is None:
            names = _replace_operators(model, each, theirs)
        else:
            names = _replace_modules(model, each, theirs)
            changes.modules.update(x for name in names for x in model.get_submodule(name).modules())
        changes.lines.append(f"replaced: {abridged(names)} by {each.by}")
    return changes


def summed(name: str) -> SummedLoss:
    """The user's function gives a loss for each target, so that no layout can change the mean."""
    function = _imported("train.loss", name)

    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        wanted = targets != -100
        try:
            losses = function(logits[wanted].float(), targets := targets[wanted])
        except TypeError as error:
            raise UsageError(
                f"[model] train.loss={name} fails on (logits, targets): {gist(error)}."
            ) from None
        if getattr(losses, "shape", None) != targets.shape:
            raise UsageError(
                f"[model] train.loss={name} must return one loss for each target, as "
                'cross_entropy(logits, targets, reduction="none") does.'
            )
        if logits.requires_grad and not losses.requires_grad:
            raise UsageError(f"[model] train.loss={name} has no gradient, so nothing would train.")
        return losses.sum()

    return loss


def _imported(key: str, name: str) -> Any:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:  # The user's module may raise anything.
        raise UsageError(
            f"[model] {key} has {name}, which cannot be imported: {gist(error)}. Write "
            "module:name, for a module that is installed or in the working directory."
        ) from None
    if not callable(found):
        raise UsageError(f"[model] {key} has {name}, which is neither a class nor a function.")
    return found


def _replace_modules(model: PreTrainedModel, wish: Replacement, make: Any) -> list[str]:
    modules = {name: module for name, module in model.named_modules() if name}
    found = matching("model.replace", [wish.module or ""], modules, "module")
    outermost = [name for name in found if set(owners(name)).isdisjoint(found)]
    for name in outermost:
        form = _form(stock := modules[name])
        try:
            new = make(stock)
        except Exception as error:
            raise UsageError(
                f"[model] {wish.by} fails when it is given the stock {name}: {gist(error)}."
            ) from None
        if not isinstance(new, nn.Module) or _form(new) != form:
            raise UsageError(
                f"[model] {wish.by} must make a module with the weights of {name}, so that they "
                f"can be loaded and exported: {abridged(form) or 'none'}."
            )
        for key, parameter in stock.named_parameters(remove_duplicate=False):  # Ties stay.
            set_tensor(new, key, parameter)
        model.set_submodule(name, new)
        if type(stock).__name__ in (blocks := model._no_split_modules or ()):
            model._no_split_modules = {*blocks, type(new).__name__}
    return outermost


def _form(module: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in module.state_dict().items()}


def _replace_operators(model: PreTrainedModel, wish: Replacement, function: Any) -> list[str]:
    """An operator is a function of the file that defines the model, or its attention."""
    home = sys.modules[type(model).__module__]
    operators = [
        name
        for name, each in vars(home).items()
        if callable(each) and not isinstance(each, type) and _is_called(name, model)
    ]
    found = matching("model.replace", [wish.operator or ""], [*operators, _ATTENTION], "operator")
    for name in found:
        if name != _ATTENTION:
            setattr(home, name, function)
            continue
        AttentionInterface.register("replaced", function)
        AttentionMaskInterface.register("replaced", eager_mask)
        model.set_attn_implementation("replaced")
        if model.config._attn_implementation != "replaced":
            raise UsageError(
                f"[model] {type(model).__name__} takes no other attention. Replace its module."
            )
    return found


def _is_called(name: str, model: PreTrainedModel) -> bool:
    """By a method of one of its modules. With SDPA the eager attention is named, but unused."""
    if name == "eager_attention_forward":
        return False
    methods = (
        inspect.unwrap(x)
        for kind in {*map(type, model.modules())}
        for x in vars(kind).values()
        if inspect.isfunction(x)
    )
    return any(name in getattr(getattr(each, "__code__", None), "co_names", ()) for each in methods)
