"""Estimate what attention's kernels and fetches hold, send and compute. Each form of `Queries` has a class."""

from longshard.dsa import KeyPattern

from ..job import Job, LayerInfo
from .base import AttentionCost, Workspace
from .blocks import BlockCost
from .compressed import CompressedCost
from .grouped import GroupedCost
from .latent import LatentCost
from .linear import LinearCost

__all__ = ["AttentionCost", "Workspace", "attention_of"]


def attention_of(job: Job, layer: LayerInfo) -> AttentionCost:
    """Return the cost model for the layer's kind of attention."""
    if layer.is_linear:
        return LinearCost(job, layer)
    if isinstance(layer.pattern, KeyPattern):
        return CompressedCost(job, layer)
    if job.sizes.block_size and job.selects(layer):
        return BlockCost(job, layer)
    return (LatentCost if job.sizes.latent else GroupedCost)(job, layer)
