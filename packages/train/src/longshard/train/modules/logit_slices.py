"""Compute the logits one slice of the vocabulary at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from longshard.kernels.backend import without_autocast
from longshard.kernels.internal import matmul_dtype

_CPU_LOGITS, _ACCELERATOR_LOGITS = 2**22, 2**27
"""How many logits one slice may hold."""
_BESIDE_A_TEACHER = 2**24
"""A divergence has several tensors of that size at once."""


def vocabulary_slice_size(tokens: int, *, on_cpu: bool, with_teacher: bool = False) -> int:
    """How many token ids one slice covers, for a rank with `tokens` tokens."""
    logits = _CPU_LOGITS if on_cpu else _BESIDE_A_TEACHER if with_teacher else _ACCELERATOR_LOGITS
    return max(256, logits // max(1, tokens) // 256 * 256)


def logit_slices(hidden: Tensor, weight: Tensor, step: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield `step` rows of the weight at a time, with their logits `[tokens, rows]` in fp32 or wider."""
    hidden = hidden.to(matmul_dtype(hidden))
    for first in range(0, len(weight), step):
        rows = slice(first, first + step)
        with without_autocast(hidden.device):
            logits = (hidden @ weight[rows].to(hidden.dtype).T).to(accumulation_dtype(hidden))
        yield rows, logits


def accumulation_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which a tensor's logits are summed."""
    return torch.promote_types(tensor.dtype, torch.float32)
