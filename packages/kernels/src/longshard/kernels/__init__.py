"""The DeepSeek Sparse Attention operators on one device."""

from .choice import Choice, backend_choices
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
    "indexer_softmax_stats",
    "lightning_indexer",
    "sparse_attention",
    "sparse_indexer_loss",
]
