"""Clip a parallelized model's gradients."""

from collections.abc import Iterable
from typing import NamedTuple, cast

from torch import Tensor, nn
from transformers import PreTrainedConfig

from longshard.fully_shard import clip_grad_norm_
from longshard.models import is_indexer
from longshard.models.internal import has_added_indexers

from .stages import Stage
from .state import parallel_state


class GradientNorms(NamedTuple):
    """The norms of the gradients before clipping, as scalar tensors that are equal on all ranks.

    Attributes:
        model: The norm of all gradients that `indexers` does not cover.
        indexers: The norm of the added indexers' gradients in stage `sparse`, and otherwise `None`.
    """

    model: Tensor
    indexers: Tensor | None = None


def clip_gradients(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, *, parameters: Iterable[Tensor] | None = None
) -> GradientNorms:
    """Scale the gradients in place, so that their norm is at most `max_norm`. Every rank calls this.

    In stage `sparse`, the indexers that `convert` has added are clipped apart. They learn from a loss of their own,
    and their gradient is many times as large as the model's, which one clip would therefore scale down with it.

    Args:
        model: A parallelized model.
        max_norm: The largest norm to allow. With `math.inf`, the norms are only measured.
        norm_type: The order of the norm.
        parameters: The parameters whose gradients to clip. By default they are all of the model's.

    Returns:
        The norms before clipping.
    """
    chosen = list(model.parameters() if parameters is None else parameters)
    if parallel_state(model).stage is not Stage.SPARSE or not has_added_indexers(cast(PreTrainedConfig, model.config)):
        return GradientNorms(clip_grad_norm_(chosen, max_norm, norm_type))
    of_indexers = {parameter for name, parameter in model.named_parameters() if is_indexer(name)}
    others, indexers = [p for p in chosen if p not in of_indexers], [p for p in chosen if p in of_indexers]
    return GradientNorms(clip_grad_norm_(others, max_norm, norm_type), clip_grad_norm_(indexers, max_norm, norm_type))
