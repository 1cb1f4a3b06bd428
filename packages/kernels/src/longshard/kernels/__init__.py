"""The operators of DeepSeek Sparse Attention and of linear attention, on one device.

Shapes have the batch dimension `B` (the BSND layout). Leave it out of every tensor for the TND layout. `S` counts
queries, `T` keys, `N` heads, `G` key heads and `I` indexer heads. `D`, `R`, `V`, `E` and `C` are the widths of a key,
its rope part, a value, an index key and a latent.
"""

from .block_operators import block_attention, block_indexer, block_indexer_loss
from .choice import Choice, backend_choices, register_backend
from .cpu_matmuls import fast_cpu_products
from .delta_operator import delta_rule
from .latent_operators import latent_attention, latent_indexer_loss
from .operators import (
    dense_attention,
    dense_indexer_loss,
    indexer_softmax_stats,
    lightning_indexer,
    sparse_attention,
    sparse_indexer_loss,
)
from .pool_operator import pooled_indexer_loss

__all__ = [
    "Choice",
    "backend_choices",
    "block_attention",
    "block_indexer",
    "block_indexer_loss",
    "delta_rule",
    "dense_attention",
    "dense_indexer_loss",
    "fast_cpu_products",
    "indexer_softmax_stats",
    "latent_attention",
    "latent_indexer_loss",
    "lightning_indexer",
    "pooled_indexer_loss",
    "register_backend",
    "sparse_attention",
    "sparse_indexer_loss",
]
