"""Context-parallel DeepSeek Sparse Attention (DSA): as one function, as styles, and as operators on DTensors.

It also has the linear attention that hybrid models put between such layers.

In shapes, `B` is the batch size, `S` the number of queries on this rank, `T` the number of keys that it fetches, `N`
the number of heads, `G` of key heads, and `I` of indexer heads. `D` and `V` are the widths of a key and a value.
"""

from .attention.blocks import BlockQueries, BlockSelector
from .attention.function import AttentionResult, context_parallel_attention
from .attention.mixer import Observer
from .attention.patterns import KeyPattern, PatternPlans, Pools, SlidingWindow
from .attention.pools import PooledQueries, PoolSelector
from .attention.queries import GroupedQueries, IndexOperands, LatentQueries, Queries, SoftmaxStats
from .attention.refetch import Refetcher
from .attention.selectors import Selection, Selector
from .attention.steps import AttentionSteps, CompressorSteps
from .attention.visible import VisibleKeys, visible_keys
from .attention.windowed import WindowedQueries
from .recurrence.convolution import start_convolution
from .recurrence.delta_rule import start_delta_rule
from .recurrence.mixer import LinearSteps
from .styles.cache import DSASequenceReplicateCache
from .styles.operators import (
    dense_attention,
    dense_indexer_loss,
    indexer_softmax_stats,
    lightning_indexer,
    sparse_attention,
    sparse_indexer_loss,
)
from .styles.styles import (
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
    "AttentionResult",
    "AttentionSteps",
    "BlockQueries",
    "BlockSelector",
    "CompressorSteps",
    "DSAIndexerContextParallel",
    "DSAIndexerLossContextParallel",
    "DSASequenceReplicateCache",
    "DSASparseAttentionContextParallel",
    "GroupedQueries",
    "IndexOperands",
    "KeyPattern",
    "LatentQueries",
    "LinearSteps",
    "Observer",
    "PatternPlans",
    "PoolSelector",
    "PooledQueries",
    "Pools",
    "Queries",
    "Refetcher",
    "Selection",
    "Selector",
    "SlidingWindow",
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
    "start_convolution",
    "start_delta_rule",
    "visible_keys",
]
