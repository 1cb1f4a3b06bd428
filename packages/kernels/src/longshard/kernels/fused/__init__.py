"""The `numba` backend: fused kernels for a CPU. They read half precision in place, and compute in fp32."""

import os
from functools import partial

import numba
from torch import Tensor

from ..backend import CallKind
from ..block_problems import BlockKernels
from ..custom_ops.delta import register_delta_rule
from ..custom_ops.operators import CustomOperators
from ..pooled_loss import PoolKernels
from ..problems import Kernels
from . import blocks, delta, delta_kernels, dense, selection, sparse
from .compiling import FEATURES
from .rows import DTYPES
from .unpacking import unpack

__all__ = ["OPERATORS", "unpack", "unsupported_keys_reason", "unsupported_reason"]

OPERATORS = CustomOperators(
    "numba_",
    selection.select,
    selection.softmax_stats,
    Kernels(sparse.forward, sparse.backward, sparse.loss),
    Kernels(dense.forward, dense.backward, dense.loss),
    blocks=BlockKernels(
        blocks.select,
        blocks.forward,
        blocks.backward,
        blocks.loss,
        linear_stats=blocks.linear_stats,
        linear_loss=partial(dense.loss, relu=False),
    ),
    pools=PoolKernels(dense.target, dense.loss),
    delta_rule=register_delta_rule("numba_delta_rule", delta.forward, delta.backward, delta_kernels.BLOCK),
)


def unsupported_keys_reason(kind: CallKind, ranges: Tensor | None, indices: Tensor | None) -> None:
    """Accept any key ranges and indices."""


def unsupported_reason(kind: CallKind) -> str | None:
    """Check Numba, the processor and the call's dtypes. Any shape is supported."""
    if numba.version_info.short < (0, 62):
        return f"it needs Numba 0.62 or newer, not {numba.__version__}"
    if numba.config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    if kind.device.type != "cpu" or os.name != "posix":
        return "it runs on a CPU, under Linux or macOS"
    if not ({"+avx2", "+fma", "+f16c"} <= FEATURES or "+neon" in FEATURES):
        return "it needs a processor with AVX2 or NEON"
    if not kind.dtypes <= set(DTYPES):
        return "it takes fp32, bf16 and fp16"
    return None
