"""The `torch` backend: plain torch calls on one tile at a time, on any device, tuned for a CPU.

Half-precision inputs are widened a tile at a time, so every product and sum is in fp32 or wider.
"""

from ..custom_ops.operators import CustomOperators
from ..latent.problem import Kernels
from . import dense, losses, sparse
from .scores import scored_tiles

OPERATORS = CustomOperators(
    "",
    scored_tiles,
    Kernels(sparse.forward, sparse.backward, losses.sparse_loss, keep_results=False),
    Kernels(dense.forward, dense.backward, losses.dense_loss),
)
