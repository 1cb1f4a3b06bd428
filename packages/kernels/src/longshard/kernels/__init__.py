"""The DeepSeek Sparse Attention operators on one device."""

from .operators import (
    dense_attention,
    dense_indexer_loss,
    indexer_softmax_stats,
    lightning_indexer,
    sparse_attention,
    sparse_indexer_loss,
)

__all__ = [
    "dense_attention",
    "dense_indexer_loss",
    "indexer_softmax_stats",
    "lightning_indexer",
    "sparse_attention",
    "sparse_indexer_loss",
]
