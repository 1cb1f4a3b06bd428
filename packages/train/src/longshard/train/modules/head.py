"""The language-model head, which gives what losses need of the logits without holding them all.

It goes through the vocabulary a slice at a time, and backward computes each slice again. So every row of the weight's
gradient is written once, and only the hidden states' gradient is a running sum.
"""

from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, once_differentiable

from longshard.kernels import fast_cpu_products
from longshard.kernels.internal import matmul_dtype
from longshard.models.internal import in_token_blocks

from ..lora.token_rows import effective_weight
from .divergence import Divergence, DivergenceSums
from .logit_slices import accumulation_dtype, logit_slices, vocabulary_slice_size
from .logit_statistics import LogitStatistics
from .upcast_matmuls import linear


class HeadOptions(NamedTuple):
    """What the head computes besides the log-probabilities of the given ids."""

    statistics: bool = False
    top_k: int = 0
    teacher_weight: Tensor | None = None
    beta: float = 1.0


class HeadResults(NamedTuple):
    """Each is `[1, n, columns]`, and has no columns if it was not asked for. The numbers are in fp32 or wider."""

    log_probs: Tensor
    """Those of the given ids, with 0 for a negative one, and then those of `top_ids`."""
    entropy: Tensor
    divergence: Tensor
    top_ids: Tensor
    statistics: Tensor
    """The `STATISTICS`. Unlike the first three results, they have no gradient."""


class ParallelHead:
    """The `forward` of the head. The module itself is still called, because its hooks gather the weight."""

    def __init__(self, module: nn.Linear) -> None:
        self._module = module

    def __call__(
        self,
        hidden: Tensor,
        ids: Tensor | None = None,
        teacher_hidden: Tensor | None = None,
        options: HeadOptions = HeadOptions(),  # noqa: B008
    ) -> Tensor | HeadResults:
        """Compute the logits, `[1, n, vocabulary]`, or with `ids` only what a loss needs of them.

        Args:
            hidden: The last hidden states, `[1, n, hidden]`.
            ids: `[1, n, K]`: the tokens whose log-probabilities are wanted, the label first.
            teacher_hidden: The teacher's last hidden states, if the options have its weight.
            options: What else to compute.
        """
        weight, device = effective_weight(self._module), hidden.device.type
        hidden = hidden.to(weight.dtype)  # a type may keep its head in fp32
        if ids is None:
            return linear(hidden, weight)
        if torch.is_autocast_enabled(device):
            hidden, weight = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (hidden, weight))
        teacher_hidden = hidden.detach()[..., :0] if teacher_hidden is None else teacher_hidden
        return HeadResults(*in_token_blocks(partial(_scored, options), weight, hidden, ids, teacher_hidden))


def _scored(options: HeadOptions, weight: Tensor, *per_token: Tensor) -> list[Tensor]:
    found = _Scores.apply(weight, *(each[0] for each in per_token), options)  # type: ignore[no-untyped-call]
    return [each[None].clone() for each in found]  # FSDP2 loses its hook on a view that the caller writes to


class _Context(FunctionCtx):
    saved_tensors: tuple[Any, ...]
    needs_input_grad: tuple[bool, ...]
    beta: float


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, weight: Tensor, hidden: Tensor, ids: Tensor, teacher_hidden: Tensor, options: HeadOptions
    ) -> tuple[Tensor, ...]:
        slices = partial(_slices, hidden, weight, teacher_hidden, options.teacher_weight)
        zeros = hidden.new_zeros(len(hidden), 1, dtype=accumulation_dtype(hidden))
        chosen, lse, nothing = zeros.new_zeros(ids.shape), torch.full_like(zeros, -torch.inf), zeros[:, :0]
        best, top_ids = nothing, ids[:, :0].clone()
        statistics = LogitStatistics(zeros) if options.statistics else None
        sums = None if options.teacher_weight is None else DivergenceSums(zeros, options.beta)
        for rows, logits, teacher_logits in slices():
            columns, inside = _columns(ids, rows, logits)
            chosen += logits.gather(1, columns) * inside
            if options.top_k:
                best, top_ids = _merged(best, top_ids, logits, rows.start, options.top_k)
            if sums:
                sums.add(logits, teacher_logits)
            if statistics:
                statistics.add(logits)
            else:
                lse = torch.logaddexp(lse, logits.logsumexp(1, keepdim=True))
        lse, described = (statistics.lse, statistics.result(ids[:, 0])) if statistics else (lse, nothing.clone())
        divergence = sums.result(lse, (each[1:] for each in slices())) if sums else Divergence(*[nothing.clone()] * 3)
        entropy, ids = described[:, :1].clone(), torch.cat([ids, top_ids], 1)
        ctx.beta = options.beta
        ctx.save_for_backward(hidden, weight, teacher_hidden, options.teacher_weight, ids, lse, entropy, *divergence)  # type: ignore[arg-type]
        ctx.mark_non_differentiable(top_ids, described)
        ctx.set_materialize_grads(False)  # an entropy that is only logged then costs backward nothing
        log_probs = torch.cat([chosen, best], 1).sub_(lse).masked_fill_(ids < 0, 0)
        return log_probs, entropy, divergence.value, top_ids, described

    @staticmethod
    @once_differentiable
    def backward(
        ctx: _Context, d_log_probs: Tensor | None, d_entropy: Tensor | None, d_divergence: Tensor | None, *_: None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, teacher_hidden, teacher_weight, ids, lse, entropy, *divergence = ctx.saved_tensors
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[0] else None
        d_hidden = torch.zeros_like(hidden, dtype=accumulation_dtype(hidden)) if ctx.needs_input_grad[1] else None
        factors = lse.new_zeros(ids.shape) if d_log_probs is None else d_log_probs.masked_fill(ids < 0, 0)
        total, hidden = factors.sum(1, keepdim=True), hidden.to(matmul_dtype(hidden))
        teacher_weight = None if d_divergence is None else teacher_weight

        def logits_gradient(log_p: Tensor, teacher_logits: Tensor) -> Tensor:
            if d_entropy is None and d_divergence is None:
                return log_p.exp_().mul_(-total)
            gradient = (p := log_p.exp()) * -total
            if d_divergence is not None:
                gradient.addcmul_(Divergence(*divergence).gradient(ctx.beta, log_p, p, teacher_logits), d_divergence)
            return gradient if d_entropy is None else gradient.addcmul_(log_p.add_(entropy).mul_(p), -d_entropy)

        with fast_cpu_products(hidden.device.type):
            for rows, logits, teacher_logits in _slices(hidden, weight, teacher_hidden, teacher_weight):
                columns, inside = _columns(ids, rows, logits)
                d_logits = logits_gradient(logits.sub_(lse), teacher_logits).scatter_add_(1, columns, factors * inside)
                d_logits = d_logits.to(hidden.dtype)
                if d_hidden is not None:
                    d_hidden += d_logits @ weight[rows].to(hidden.dtype)
                if d_weight is not None and d_weight.dtype == hidden.dtype:
                    torch.mm(d_logits.T, hidden, out=d_weight[rows])
                elif d_weight is not None:
                    d_weight[rows] = d_logits.T @ hidden
        return d_weight, d_hidden, None, None, None


def _slices(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor | None
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield a slice's rows of the weight, its logits, and the teacher's. Without a teacher, those are empty."""
    step = vocabulary_slice_size(len(hidden), on_cpu=hidden.is_cpu, with_teacher=teacher_weight is not None)
    teachers: Iterator[tuple[object, Tensor]] = repeat((None, teacher_hidden))
    if teacher_weight is not None:
        teachers = logit_slices(teacher_hidden, teacher_weight, step)
    for (rows, logits), (_, teacher_logits) in zip(logit_slices(hidden, weight, step), teachers, strict=False):
        yield rows, logits, teacher_logits.to(logits.dtype)


def _columns(ids: Tensor, rows: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each id's column in a slice of the logits, and whether the id is in that slice at all."""
    columns = ids - rows.start
    within = columns.clamp(0, logits.shape[1] - 1)
    return within, within == columns


def _merged(best: Tensor, ids: Tensor, logits: Tensor, first_id: int, count: int) -> tuple[Tensor, Tensor]:
    """Merge a slice's largest logits into the largest so far. Returns those, descending, and their ids."""
    values, columns = logits.topk(min(count, logits.shape[1]), sorted=False)
    candidates = torch.cat([best, values], 1)
    best, places = candidates.topk(min(count, candidates.shape[1]))
    return best, torch.cat([ids, columns + first_id], 1).gather(1, places)
