"""Context-parallel styles for DeepSeek Sparse Attention modules, and the DSA operators on DTensors."""

from .cache import DSASequenceReplicateCache
from .operators import (
    dense_attention,
    dense_indexer_loss,
    indexer_softmax_stats,
    lightning_indexer,
    sparse_attention,
    sparse_indexer_loss,
)
from .styles import (
    AsyncDSAIndexerContextParallel,
    AsyncDSAIndexerLossContextParallel,
    AsyncDSASparseAttentionContextParallel,
    DSAIndexerContextParallel,
    DSAIndexerLossContextParallel,
    DSASparseAttentionContextParallel,
)

__all__ = [
    "AsyncDSAIndexerContextParallel",
    "AsyncDSAIndexerLossContextParallel",
    "AsyncDSASparseAttentionContextParallel",
    "DSAIndexerContextParallel",
    "DSAIndexerLossContextParallel",
    "DSASequenceReplicateCache",
    "DSASparseAttentionContextParallel",
    "dense_attention",
    "dense_indexer_loss",
    "indexer_softmax_stats",
    "lightning_indexer",
    "sparse_attention",
    "sparse_indexer_loss",
]
