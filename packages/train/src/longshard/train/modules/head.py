"""The language-model head, which gives its targets' log-probabilities without holding all the logits.

It goes through the vocabulary a slice at a time, and backward computes each slice again. So every row of the weight's
gradient is written once, and only the hidden states' gradient is a running sum.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, once_differentiable

from longshard.kernels import fast_cpu_products
from longshard.kernels.backend import without_autocast
from longshard.kernels.internal import matmul_dtype
from longshard.models.internal import in_token_blocks

from ..batches.documents import IGNORED_LABEL
from ..lora.token_rows import effective_weight
from .logit_statistics import LogitStatistics
from .upcast_matmuls import linear

_CPU_LOGITS, _ACCELERATOR_LOGITS = 2**22, 2**27
"""How many logits one slice may hold."""


class ParallelHead:
    """The `forward` of the head. The module itself is still called, because its hooks gather the weight."""

    def __init__(self, module: nn.Linear) -> None:
        self._module = module

    def __call__(self, hidden: Tensor, targets: Tensor | None = None, statistics: bool = False) -> Tensor:
        """Compute the logits, or only what a loss needs of them.

        Args:
            hidden: The last hidden states, `[1, n, hidden]`.
            targets: The token that each position predicts, `[1, n]`.
            statistics: Whether to compute the `STATISTICS` of the logits too.

        Returns:
            Without targets, the logits, `[1, n, vocabulary]`. Otherwise `[1, n, 1]` in fp32 or wider: the
            log-probability of each target, and 0 where there is none. The statistics are further columns.
        """
        weight, device = effective_weight(self._module), hidden.device.type
        hidden = hidden.to(weight.dtype)  # a type may keep its head in fp32
        if targets is None:
            return linear(hidden, weight)
        if torch.is_autocast_enabled(device):
            hidden, weight = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (hidden, weight))
        return in_token_blocks(partial(_log_probabilities, statistics=statistics), weight, hidden, targets)


def _log_probabilities(weight: Tensor, hidden: Tensor, targets: Tensor, statistics: bool) -> Tensor:
    found: Tensor = _LogProbabilities.apply(hidden.flatten(0, -2), weight, targets.flatten(), statistics)  # type: ignore[no-untyped-call]
    return found.view(
        *targets.shape, found.shape[1]
    ).clone()  # FSDP2 loses its hook on a view that the caller writes to


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]


class _LogProbabilities(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, hidden: Tensor, weight: Tensor, targets: Tensor, statistics: bool) -> Tensor:
        chosen = hidden.new_zeros(len(hidden), 1, dtype=_accumulation_dtype(hidden))
        lse = torch.full_like(chosen, -torch.inf)
        sums = LogitStatistics(torch.zeros_like(chosen)) if statistics else None
        for _, logits, columns, inside in _slices(hidden, weight, targets):
            chosen += logits.gather(1, columns) * inside
            if sums:
                sums.add(logits)
            else:
                lse = torch.logaddexp(lse, logits.logsumexp(1, keepdim=True))
        lse = sums.lse if sums else lse
        ctx.save_for_backward(hidden, weight, targets, lse)
        found = torch.cat([chosen - lse, sums.result(targets)], 1) if sums else chosen - lse
        return found.masked_fill(targets[:, None] == IGNORED_LABEL, 0)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        hidden, weight, targets, lse = ctx.saved_tensors
        d_hidden = torch.zeros_like(hidden, dtype=_accumulation_dtype(hidden)) if ctx.needs_input_grad[0] else None
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        factor = gradient[:, 0].masked_fill(targets == IGNORED_LABEL, 0)[:, None]  # the statistics have no gradient
        hidden = hidden.to(matmul_dtype(hidden))
        with fast_cpu_products(hidden.device.type):
            for rows, logits, columns, inside in _slices(hidden, weight, targets):
                d_logits = logits.sub_(lse).exp_().mul_(-factor).scatter_add_(1, columns, factor * inside)
                d_logits = d_logits.to(hidden.dtype)
                if d_hidden is not None:
                    d_hidden += d_logits @ weight[rows].to(hidden.dtype)
                if d_weight is not None and d_weight.dtype == hidden.dtype:
                    torch.mm(d_logits.T, hidden, out=d_weight[rows])
                elif d_weight is not None:
                    d_weight[rows] = d_logits.T @ hidden
        return d_hidden, d_weight, None, None


def vocabulary_slice_size(tokens: int, *, on_cpu: bool) -> int:
    """How many token ids one slice covers, for a rank with `tokens` tokens."""
    return max(256, (_CPU_LOGITS if on_cpu else _ACCELERATOR_LOGITS) // max(1, tokens) // 256 * 256)


def _slices(hidden: Tensor, weight: Tensor, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Yield a slice's rows of the weight, its logits, each target's column, and whether the target is in the slice."""
    step = vocabulary_slice_size(len(hidden), on_cpu=hidden.is_cpu)
    hidden = hidden.to(matmul_dtype(hidden))
    for first in range(0, len(weight), step):
        rows = slice(first, first + step)
        with without_autocast(hidden.device):
            logits = (hidden @ weight[rows].to(hidden.dtype).T).to(_accumulation_dtype(hidden))
        columns = targets[:, None] - first
        within = columns.clamp(0, logits.shape[1] - 1)
        yield rows, logits, within, within == columns


def _accumulation_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
