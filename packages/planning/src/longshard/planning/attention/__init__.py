"""Estimate what one layer's attention holds, sends and computes. Each kind has a subclass of `AttentionCost`."""

from ..job import Job, LayerInfo
from .base import AttentionCost
from .compressed import CompressedCost
from .grouped import GroupedCost
from .latent import LatentCost

__all__ = ["AttentionCost", "attention_of"]


def attention_of(job: Job, layer: LayerInfo) -> AttentionCost:
    """Return the cost model for the layer's kind of attention."""
    if layer.pattern is not None:
        return CompressedCost(job, layer)
    return (LatentCost if job.sizes.latent else GroupedCost)(job, layer)
