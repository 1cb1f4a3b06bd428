"""What the other layers use beyond the public names. It may change in any release."""

from . import flash
from .arguments import require
from .convolution import causal_convolution
from .cpu_matmuls import matmul_dtype
from .custom_ops.replay import Kept, keeping
from .grouped_matmul import Groups, grouped_linear, has_ascend_kernel
from .latent.absorbed import queries_per_piece
from .latent.expanded import heads_per_piece, values_per_piece
from .npu import indices_for_dense_loss
from .packing import Packing, pack_parameter, packings_of
from .pooled_loss import pool_ranges, pooled_target
from .segmented.dense import CALL_VALUES
from .short_documents import MAX_MASKED_QUERIES
from .unpacking import unpacked

__all__ = [
    "CALL_VALUES",
    "MAX_MASKED_QUERIES",
    "Groups",
    "Kept",
    "Packing",
    "causal_convolution",
    "flash",
    "grouped_linear",
    "has_ascend_kernel",
    "heads_per_piece",
    "indices_for_dense_loss",
    "keeping",
    "matmul_dtype",
    "pack_parameter",
    "packings_of",
    "pool_ranges",
    "pooled_target",
    "queries_per_piece",
    "require",
    "unpacked",
    "values_per_piece",
]
