"""The `triton` backend, for CUDA. With `TRITON_INTERPRET=1` its kernels run on a CPU, slowly, in fp16 and fp32."""

from functools import partial

import torch
import triton
from torch import Tensor

from ..backend import CallKind
from ..block_problems import BlockKernels
from ..custom_ops.operators import CustomOperators
from ..pooled_loss import PoolKernels
from ..problems import Kernels
from . import block_attention, block_indexer, dense, dense_backward, indexer, masked, sparse
from .unpacking import unpack

__all__ = ["INTERPRETER_DTYPES", "OPERATORS", "unpack", "unsupported_keys_reason", "unsupported_reason"]

OPERATORS = CustomOperators(
    "triton_",
    indexer.select,
    indexer.softmax_stats,
    Kernels(sparse.forward, sparse.backward, indexer.sparse_loss, keeps_output=True),
    Kernels(dense.forward, dense_backward.backward, indexer.dense_loss),
    masked.passes,
    BlockKernels(
        block_indexer.select,
        block_attention.forward,
        block_attention.backward,
        block_indexer.loss,
        linear_stats=partial(indexer.softmax_stats, relu=False),
        linear_loss=partial(indexer.dense_loss, relu=False),
    ),
    PoolKernels(indexer.dense_target, indexer.given_dense_loss),
)
INTERPRETER_DTYPES = {torch.float16, torch.float32}
"""Triton's interpreter computes wrongly in bf16. The tests mend it, and then add that dtype."""


def unsupported_keys_reason(kind: CallKind, ranges: Tensor | None, indices: Tensor | None) -> None:
    """Accept any key ranges and indices."""


def unsupported_reason(kind: CallKind) -> str | None:
    """Check Triton's version, the device, and the call's dtypes and widths."""
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        return f"it needs Triton 3.6 or newer, not {triton.__version__}"
    if triton.knobs.runtime.interpret:
        dtypes = INTERPRETER_DTYPES
    elif kind.device.type == "cuda" and torch.cuda.get_device_capability(kind.device) >= (8, 0):
        dtypes = {torch.float16, torch.bfloat16}
    else:
        return "it needs a CUDA device of compute capability 8.0 or more"
    if not kind.dtypes <= dtypes:
        return f"it takes {' and '.join(sorted(map(str, dtypes)))}"
    if max(kind.width, kind.value or 0) > 512 or kind.rope > 128 or (kind.heads and not kind.width):
        return "it takes keys of width 1 to 512, values up to 512 and rope up to 128"
    if kind.index_heads > 128 or kind.index_width > 128:
        return "it takes up to 128 indexer heads of width up to 128"
    if kind.block_size and kind.heads > 128 * kind.key_heads:
        return "with blocks, it takes up to 128 heads for each key head"
    return None
