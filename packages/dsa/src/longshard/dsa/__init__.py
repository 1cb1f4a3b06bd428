"""Context-parallel DeepSeek Sparse Attention (DSA): as one function, as styles, and as operators on DTensors.

In shapes, `B` is the batch size, `S` the number of queries on this rank, `T` the number of keys that it fetches, `N`
the number of heads, `G` of key heads, and `I` of indexer heads. `D` and `V` are the widths of a key and a value.
"""

from .cache import DSASequenceReplicateCache
from .operators import (
    dense_attention,
    dense_indexer_loss,
    indexer_softmax_stats,
    lightning_indexer,
    sparse_attention,
    sparse_indexer_loss,
)
from .patterns import KeyPattern, PatternPlans
from .pooling import CompressorSteps
from .queries import GroupedQueries, IndexOperands, LatentQueries, Queries, SoftmaxStats
from .refetch import Refetcher
from .schedule import AttentionResult, Observer, context_parallel_attention
from .steps import AttentionSteps
from .styles import (
    AsyncDSAIndexerContextParallel,
    AsyncDSAIndexerLossContextParallel,
    AsyncDSASparseAttentionContextParallel,
    DSAIndexerContextParallel,
    DSAIndexerLossContextParallel,
    DSASparseAttentionContextParallel,
)
from .visible import VisibleKeys, visible_keys
from .windowed import WindowedQueries

__all__ = [
    "AsyncDSAIndexerContextParallel",
    "AsyncDSAIndexerLossContextParallel",
    "AsyncDSASparseAttentionContextParallel",
    "AttentionResult",
    "AttentionSteps",
    "CompressorSteps",
    "DSAIndexerContextParallel",
    "DSAIndexerLossContextParallel",
    "DSASequenceReplicateCache",
    "DSASparseAttentionContextParallel",
    "GroupedQueries",
    "IndexOperands",
    "KeyPattern",
    "LatentQueries",
    "Observer",
    "PatternPlans",
    "Queries",
    "Refetcher",
    "SoftmaxStats",
    "VisibleKeys",
    "WindowedQueries",
    "context_parallel_attention",
    "dense_attention",
    "dense_indexer_loss",
    "indexer_softmax_stats",
    "lightning_indexer",
    "sparse_attention",
    "sparse_indexer_loss",
    "visible_keys",
]
