"""What one layer's attention holds, sends and computes. Each kind of attention is a subclass of `Attention`."""

from ..job import Job, Layer
from .base import Attention
from .compressed import Compressed
from .grouped import Grouped
from .latent import Latent

__all__ = ["Attention", "attention_of"]


def attention_of(job: Job, layer: Layer) -> Attention:
    """Choose the layer's kind."""
    if layer.pattern is not None:
        return Compressed(job, layer)
    return (Latent if job.sizes.latent else Grouped)(job, layer)
