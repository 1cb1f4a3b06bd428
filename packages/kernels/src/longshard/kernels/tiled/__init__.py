"""The `torch` backend: plain torch calls on one tile at a time, on any device, tuned for a CPU.

Half-precision inputs are widened a tile at a time, so every product and sum is in fp32 or wider.
"""

from ..custom_ops import CustomOperators
from ..custom_ops.attention import register_attention
from ..custom_ops.losses import register_loss
from ..custom_ops.selection import register_selection, register_stats
from . import dense, losses, sparse
from .scores import scored_tiles

OPERATORS = CustomOperators(
    register_selection("lightning_indexer", scored_tiles),
    register_stats("indexer_softmax_stats", scored_tiles),
    register_attention("sparse_attention", sparse.forward, sparse.backward, keep_results=False),
    register_attention("dense_attention", dense.forward, dense.backward, keep_results=True),
    register_loss("sparse_indexer_loss", losses.sparse_loss),
    register_loss("dense_indexer_loss", losses.dense_loss),
)
