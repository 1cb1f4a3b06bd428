"""The `torch` backend, which runs plain torch calls on one tile at a time, on any device.

Half-precision inputs are upcast a tile at a time, so every matmul and sum is in fp32 or wider.
"""

from ..custom_ops.operators import CustomOperators
from ..problems import Kernels
from . import dense, losses, selection, sparse

OPERATORS = CustomOperators(
    "",
    selection.select,
    selection.softmax_stats,
    Kernels(sparse.forward, sparse.backward, losses.sparse_loss),
    Kernels(dense.forward, dense.backward, losses.dense_loss),
)
