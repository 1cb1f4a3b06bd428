"""The `torch` backend, which runs plain torch calls on one tile at a time, on any device.

Half-precision inputs are upcast a tile at a time, so every matmul and sum is in fp32 or wider.
"""

from functools import partial

from ..block_problems import BlockKernels
from ..custom_ops.operators import CustomOperators
from ..pooled_loss import PoolKernels
from ..problems import Kernels
from . import blocks, delta, dense, losses, selection, sparse

BLOCK_KERNELS = BlockKernels(
    blocks.select,
    blocks.forward,
    blocks.backward,
    blocks.loss,
    linear_stats=partial(selection.softmax_stats, relu=False),
    linear_loss=partial(losses.dense_loss, relu=False),
)
OPERATORS = CustomOperators(
    "",
    selection.select,
    selection.softmax_stats,
    Kernels(sparse.forward, sparse.backward, losses.sparse_loss),
    Kernels(dense.forward, dense.backward, losses.dense_loss),
    blocks=BLOCK_KERNELS,
    pools=PoolKernels(losses.dense_target, losses.dense_loss),
    delta_rule=delta.delta_rule,
)
