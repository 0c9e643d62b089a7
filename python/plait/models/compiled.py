"""Compiles a model's stock modules in place. Their parameters and names do not change."""

import io
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import config as aot_config
from transformers import PreTrainedModel

from plait import compiler
from plait.job import Job
from plait.models import vision
from plait.models.fused import FusedLoss
from plait.models.graph_breaks import eagerly, looping_classes, mark_tokens
from plait.models.mixture import Mixture
from plait.models.patterns import abridged
from plait.models.sharding import ShardedModel, owners
from plait.models.stock import StockLoss
from plait.parallel.pipeline import plain_linears, postponing_forward
from plait.recipe import Recipe
from plait.reporting import Reporter

_REPORT = "compiler-report.txt"
# Kinds of layer multiply with one row or more, a mask or none, and frozen inputs. What is past the
# limit, like what cannot be traced, runs eagerly.
_TRACING = {"recompile_limit": 64, "suppress_errors": True}
# Once a compiled forward has run, its backward could no longer run eagerly.
_BOTH_AT_ONCE = {"force_non_lazy_backward_lowering": True}


class Compilation:
    """Comes after the probes, and before recomputation and swap wrap the layers. The sharding hooks
    and a pipeline's gates stay outside the graphs, so equal layers share theirs."""

    def __init__(
        self,
        recipe: Recipe,
        sharded: ShardedModel,
        loss: FusedLoss | StockLoss,
        mixture: Mixture,
        splits_backward: bool,
    ) -> None:
        self._path, self._is_on = recipe.output / _REPORT, False
        self._complaints, self._has_warned = io.StringIO(), False
        self.lines: list[str] = []
        if not recipe.train.compile:
            return
        if isinstance(loss, FusedLoss):
            self.lines = ["compiled: nothing, since the fused kernels leave nothing to gain"]
            return
        self._is_on, model, blocks = True, sharded.model, sharded.blocks
        # Recomputation must meet the graph that its first run did, so the oldest that fits wins.
        torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
        _prepare(model, splits_backward)
        left = _left_eager(model, mixture, recipe.data.seq_len)
        # These make the masks and call the layers. Unless the model does so itself, its own
        # forward is left with the head.
        bodies = {owner for name in blocks for owner in owners(name)} - {""}
        norms = [
            name
            for name, module in model.named_modules()
            if "Norm" in type(module).__name__ and name.rpartition(".")[0] in bodies
        ]
        parts = [name for name in [*blocks, *norms] if name not in left]
        has_head = any(name.count(".") > 1 for name in blocks) and "" not in left
        for name in {*left, *bodies}:
            _wrap_forward(model.get_submodule(name), eagerly)
        for name in parts + [""] * has_head:
            _wrap_forward(model.get_submodule(name), _compiled)
        if not recipe.train.loss:
            loss.summed = _compiled(_SummedCrossEntropy.of)
        named = [abridged(parts), "the head" * has_head, "the loss" * (not recipe.train.loss)]
        line = f"compiled: {', '.join(filter(None, named)) or 'nothing'}"
        inside = [name for name in left if name and name not in bodies]
        self.lines = [line + f"; but not {abridged(inside)}" * bool(inside)]

    @contextmanager
    def reporting(self, report: Reporter) -> Iterator[None]:
        """Leaves the report however the run ends. Torch's complaints go there, not to the user."""
        logger, handler = (
            logging.getLogger("torch._dynamo"),
            logging.StreamHandler(self._complaints),
        )
        handler.setLevel(logging.WARNING)
        before = logger.handlers
        if self._is_on and not os.environ.get("TORCH_LOGS"):
            logger.handlers = [handler]
        try:
            yield
        finally:
            logger.handlers = before
            self._leave_report(report)

    def after_first_step(self, job: Job, report: Reporter) -> None:
        """Other stages compile other code than rank 0, and other hosts for other processors."""
        if self._is_on:
            for rank, text in enumerate(job.to_first_rank(self._complaints.getvalue())):
                if text not in self._complaints.getvalue():
                    self._complaints.write(f"Rank {rank}\n{text}")
            self._leave_report(report)

    def _leave_report(self, report: Reporter) -> None:
        if not self._is_on:
            return
        complaints = self._complaints.getvalue()
        report.leave(self._path, compiler.report() + complaints)
        if complaints and not self._has_warned:
            self._has_warned = True
            report.warn(f"some code could not be compiled, and runs eagerly. See {self._path}.")


def _left_eager(model: PreTrainedModel, mixture: Mixture, seq_len: int) -> list[str]:
    """Plait's experts, and what loops over tokens or, as an encoder's attention does, images."""
    loops, encoder = looping_classes(model.config, seq_len), vision.encoder_of(model)
    return [
        name
        for name, module in model.named_modules()
        if type(module) in loops
        or module in mixture.blocks
        or (encoder in owners(name) and type(module).__name__.endswith("Attention"))
    ]


def _prepare(model: nn.Module, splits_backward: bool) -> None:
    """A graph's backward is one piece, so the products that a schedule puts off stay outside."""
    for layer in plain_linears(model) if splits_backward else ():
        vars(layer)["forward"] = eagerly(partial(postponing_forward, layer))
    for module in model.modules():
        if isinstance(module.forward, partial) or type(module) is nn.Linear:
            _wrap_forward(module, _as_function)


def _as_function(forward: Any) -> Callable[..., Any]:
    """Torch would tie a graph to each partial's identity. And after a graph has ended, it starts no
    new one in a forward of its own."""
    if isinstance(forward, FunctionType):
        return forward

    def call(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    return call


def _wrap_forward(module: nn.Module, wrap: Callable[[Any], Callable[..., Any]]) -> None:
    module.forward = wrap(module.forward)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Evaluation is too rare to repay graphs of its own."""
    graphs = torch.compile(function, backend="plait")

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        mark_tokens((args, kwargs))
        # For this thread.
        with torch._dynamo.config.patch(_TRACING), aot_config.patch(_BOTH_AT_ONCE):
            return graphs(*args, **kwargs)

    return update_wrapper(call, function)


class _SummedCrossEntropy(torch.autograd.Function):
    """Keeps the logits as they came, and makes their gradient in one pass, with no scatter."""

    @staticmethod
    def of(logits: Tensor, targets: Tensor) -> Tensor:
        return _SummedCrossEntropy.apply(logits, targets[:, None])

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor) -> Tensor:
        counts, wide = targets != -100, logits.float()
        top = wide.amax(1, keepdim=True)
        log_sums = (wide - top).exp().sum(1, keepdim=True).log() + top
        context.save_for_backward(logits, targets, log_sums)
        picked = logits.gather(1, torch.where(counts, targets, 0)).float()
        return torch.where(counts, log_sums - picked, 0).sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        logits, targets, log_sums = context.saved_tensors
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets
        errors = (logits.float() - log_sums).exp() - is_target.float()
        return (errors * torch.where(targets != -100, gradient, 0)).to(logits.dtype), None
