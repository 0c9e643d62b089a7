"""A recipe's context parallelism: whether the model allows it, and each rank's slice of a pass."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, distributed
from transformers import PreTrainedModel

from plait._native import core
from plait.context import SplitSequence, kernel_named, options_of
from plait.errors import UsageError
from plait.job import Job
from plait.models.delta_layers import delta_shapes
from plait.models.family import family_of
from plait.models.sparse import is_sparse
from plait.models.stock_attention import take_over_attention
from plait.recipe import Recipe
from plait.recipe.layout import Parallel


@dataclass(frozen=True)
class Slice:
    """Its tensors are [1, tokens]. The targets were shifted before the stream was cut."""

    whole: Any
    sequence: SplitSequence
    input_ids: Tensor
    positions: Tensor
    targets: Tensor


class ContextPlan:
    """`obstacle` is why the model keeps its stock modules, if it does. With `has_attention`, they
    run as one stream too, and call Plait's attention."""

    def __init__(
        self, recipe: Recipe, job: Job, model: PreTrainedModel, obstacle: str | None
    ) -> None:
        settings, kernel = recipe.parallel, recipe.model.attention
        self.device, self._ranks, self._group = job.device, settings.context, job.context_group
        self.is_asynchronous = self._ranks > 1 and settings.context_async
        options = context_options(settings)
        linear_mode = getattr(core.LinearMode, settings.linear_attention_mode)
        self._native = core.Context(
            self._group, options, linear_mode, kernel_named(kernel, job.device.type)
        )
        self.has_attention = obstacle is None or self._ranks > 1 or kernel != "auto"
        if obstacle and self.has_attention:
            take_over_attention(model, remedy_for_stock(recipe, model, obstacle))
        if kernel in ("sdpa", "flex") and any(map(is_sparse, model.modules())):
            raise UsageError(
                f"[model] model.attention={kernel} has no sparse kernel, which "
                f"{type(model).__name__} needs. Use model.attention=plait."
            )
        self.lines = [f"attention: {kernel}"] * (kernel != "auto")
        if self._ranks > 1:
            self.lines.append(f"context: {'; '.join(self._modes(recipe, model))}")

    def slice_of(self, micro_batch: Any, multiple: int = 1) -> Slice:
        """Of a stream that is padded so that all slices have one length, a `multiple`."""
        micro_batch = micro_batch.padded_to(self._ranks * multiple)
        whole, documents = micro_batch.flat(), core.Documents(micro_batch.offsets, self.device)
        sequence = SplitSequence(self._native, core.Mask(documents))
        own = (sequence.share(x, 1) for x in (whole.input_ids, whole.positions, whole.targets))
        return Slice(whole, sequence, *own)

    def last_rows(self, rows: Tensor, micro_batch: Any) -> Tensor:
        """Of each document, on every rank, from the rows of the slices."""
        places = micro_batch.offsets[1:] - 1
        if self._group is None:
            return rows[places]
        is_own = core.upload(places // len(rows) == self._group.rank(), rows.device)
        found = rows[places % len(rows)].where(is_own[:, None], 0)
        distributed.all_reduce(found, group=self._group)
        return found

    def _modes(self, recipe: Recipe, model: PreTrainedModel) -> list[str]:
        """Every rank tries the heads of all its team, so that all refuse alike."""
        config, settings = model.config.get_text_config(), recipe.parallel
        if any(map(is_sparse, model.modules())):
            if settings.context_mode not in ("auto", "allgather", "colossal"):
                raise UsageError(
                    f"[context] parallel.context_mode={settings.context_mode} does not suit sparse "
                    "attention, whose queries may choose any key. Use allgather."
                )
            return ["allgather"]
        heads, modes = config.num_attention_heads, []
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        shapes = delta_shapes(model)
        tokens = recipe.data.seq_len * recipe.train.micro_batch
        for rank in range(settings.tensor):
            if len(shapes) < config.num_hidden_layers:
                own = core.HeadShare(heads, key_heads, settings.tensor, rank)
                keys = len(own.key_of_query) or own.keys.size
                modes.append(self._native.describe_attention(own.queries.size, keys, tokens))
            if shapes:
                keys = core.even_range(shapes[0].key_heads, settings.tensor, rank).size
                modes.append(f"linear attention by {self._native.linear_mode(keys).name}")
        return [*dict.fromkeys(modes)]


def context_options(settings: Parallel) -> Any:
    return options_of(
        settings.context_mode,
        settings.ulysses_degree,
        settings.hybrid_mode,
        settings.context_balance,
        settings.context_async,
    )


def remedy_for_stock(recipe: Recipe, model: PreTrainedModel, obstacle: str) -> str:
    """In case its modules cannot call Plait's attention. Refuses a recipe that has its own."""
    is_split = recipe.parallel.context > 1
    remedy = "Use parallel.context=1" if is_split else "Use model.attention=auto"
    if any(each.operator == "attention" for each in recipe.model.replace):
        raise UsageError(f"[context] model.replace already replaces the attention. {remedy}.")
    if family_of(model):
        remedy += f", or the fused path, which is off since {obstacle}"
    return remedy
