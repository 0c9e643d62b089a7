"""Runs a stock model once on the meta device, and each kind of its blocks only once."""

import inspect
from collections.abc import Callable, Mapping, Set
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from plait.models.sharding import blocks_of
from plait.models.stock import summed_cross_entropy
from plait.planning import fused_layers
from plait.planning.operators import Kind, form_of
from plait.planning.recording import Recorder, Tape
from plait.planning.rough_layers import window_of
from plait.trees import tensors_in

FRONT, BACK = "the front", "the back"


class Trace:
    """Works on copies of the modules, which share only the weights with the model. `found` has the
    operators of the blocks that ran, even after a failure. Equal blocks share one list."""

    def __init__(
        self, model: Any, recorder: Recorder, styles: Mapping[Any, str], mixtures: Set[nn.Module]
    ) -> None:
        self._model, self._recorder = model, recorder
        self._styles, self._mixtures = styles, mixtures
        self._names = {model.get_submodule(name): name for name in blocks_of(model)}
        self._twins: dict[tuple[Any, ...], tuple[list[Any], Any]] = {}
        self._later, self._tokens = Tape(1), 1
        self.found: dict[str, list[Any]] = {}

    def run_text(self, length: int, is_packed: bool) -> None:
        """A packed row has two documents."""
        ids = torch.zeros(1, length, dtype=torch.long)
        inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False}
        if "position_ids" in inspect.signature(self._model.forward).parameters:
            inputs["position_ids"] = torch.arange(length)[None] % (length - is_packed)
        if getattr(self._model.config, "output_router_logits", False):
            inputs["output_router_logits"] = False
        model, recorder = self._copy(self._model), self._recorder
        front, self._later = Tape(length), Tape(length)
        recorder.tape, self._tokens = front, length
        logits = model(**inputs).logits
        recorder.tape = self._later
        loss = summed_cross_entropy(logits.flatten(0, 1), ids.flatten())
        self.found |= {FRONT: recorder.operators(front), BACK: recorder.operators(self._later)}
        del loss

    def run_encoder(self, name: str, tokens: int, share: float) -> None:
        """On an image of so many `tokens`, where images are this `share` of the text."""
        encoder, recorder = self._copy(self._model.get_submodule(name)), self._recorder
        side, weight = encoder.spatial_merge_size, encoder.patch_embed.proj.weight
        recorder.tape = self._later = outside = Tape(tokens / share)
        self._tokens = tokens * side**2
        pixels = weight.new_empty(self._tokens, weight.shape[1:].numel())
        features = encoder(pixels, torch.tensor([[1, side, side * tokens]]))
        self.found[name] = recorder.operators(outside)
        del features

    def _copy(self, module: Any, is_lazy: bool = True) -> Any:
        """A lazy copy's blocks are copied only if they must run."""
        copy: Any = object.__new__(type(module))
        own = vars(copy)
        own |= {k: x.copy() if isinstance(x, dict) else x for k, x in vars(module).items()}
        own |= {"training": True, "layerdrop": 0}
        self._recorder.add_weights([*module._parameters.values(), *module._buffers.values()])
        if is_lazy and module in self._names:
            own["forward"] = partial(self._run_block, module)
            return copy
        for name, child in module._modules.items():
            copy._modules[name] = None if child is None else self._copy(child, is_lazy)
        if module in self._mixtures:
            own["forward"] = partial(self._run_mixture, copy)
        if style := self._styles.get(module):
            copy.register_forward_hook(partial(self._share_or_join, style))
        return copy

    def _run_block(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        recorder, given = self._recorder, tensors_in([*args, *kwargs.values()])
        key = form_of(block), *((each.shape, each.requires_grad) for each in given)
        if key not in self._twins:
            # All blocks have the same masks and tables.
            others = {each.untyped_storage() for each in given[1:]} - {given[0].untyped_storage()}
            tape = recorder.tape = Tape(self._tokens, window_of(block), others)
            result = self._copy(block, is_lazy=False).forward(*args, **kwargs)
            self._twins[key] = recorder.operators(tape), result
        recorder.tape = self._later
        (operators, result), name = self._twins[key], self._names[block]
        self.found[name] = self.found[name] + operators if name in self.found else operators
        return result

    def _run_mixture(self, block: Any, hidden: Tensor) -> Tensor:
        recorder = self._recorder
        recorder.tape.priced[hidden.untyped_storage()] = hidden.nbytes
        output = recorder.stand_in(fused_layers.experts(block), hidden)
        recorder.join(Kind.sum, output)
        shared: Callable[[Tensor], Tensor] | None = getattr(block, "shared_experts", None)
        return output if shared is None else output + shared(hidden)

    def _share_or_join(self, style: str, _module: object, _inputs: object, output: Tensor) -> None:
        if style == "colwise":
            self._recorder.share(output)
        else:
            self._recorder.join(Kind.gather if style.startswith("colwise") else Kind.sum, output)
