"""The DeepSeek Sparse Attention operators on one device."""

from .choice import Choice, backend_choices
from .cpu_products import fast_cpu_products
from .latent_operators import latent_attention, latent_indexer_loss
from .operators import (
    dense_attention,
    dense_indexer_loss,
    indexer_softmax_stats,
    lightning_indexer,
    sparse_attention,
    sparse_indexer_loss,
)

__all__ = [
    "Choice",
    "backend_choices",
    "dense_attention",
    "dense_indexer_loss",
    "fast_cpu_products",
    "indexer_softmax_stats",
    "latent_attention",
    "latent_indexer_loss",
    "lightning_indexer",
    "sparse_attention",
    "sparse_indexer_loss",
]
