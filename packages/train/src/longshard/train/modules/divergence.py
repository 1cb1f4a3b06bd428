"""The divergence of a student's distribution `p` from a teacher's `q`, over slices of the vocabulary.

It is TRL's generalized Jensen-Shannon divergence: KL(q || p) for `beta` 0, KL(p || q) for 1, and in between
`beta * KL(q || m) + (1 - beta) * KL(p || m)`, with the mixture `m = beta * q + (1 - beta) * p`.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Divergence(NamedTuple):
    """The divergence of `n` tokens, and what its gradient needs. Each tensor is `[n, 1]`."""

    value: Tensor
    teacher_lse: Tensor
    mean_log_ratio: Tensor
    """The mean under `p` of `log(p / m)`, where `m` is `q` for a `beta` of 1."""

    def gradient(self, beta: float, log_p: Tensor, p: Tensor, teacher_logits: Tensor) -> Tensor:
        """Return the gradient of a slice of the student's logits. It overwrites `teacher_logits`."""
        log_q = teacher_logits.sub_(self.teacher_lse)
        if beta == 0:
            return log_q.exp_().neg_().add_(p)
        log_m = log_q if beta == 1 else _log_mixture(beta, log_p, log_q)
        gradient = log_m.add_(self.mean_log_ratio).neg_().add_(log_p).mul_(p)
        return gradient if beta == 1 else gradient.mul_(1 - beta)


class DivergenceSums:
    """Running sums over both models' logits. They are all that a KL divergence needs, so it takes only one pass.

    Args:
        zeros: `[n, 1]`, in the dtype and on the device of the sums.
        beta: Which divergence it is.
    """

    def __init__(self, zeros: Tensor, beta: float) -> None:
        self._beta, self._zeros = beta, zeros
        self._student, self._teacher = _SoftmaxMean(zeros), _SoftmaxMean(zeros)

    def add(self, logits: Tensor, teacher_logits: Tensor) -> None:
        """Take in the next slice of the student's and of the teacher's logits."""
        gap = logits - teacher_logits if self._beta in (0, 1) else None
        self._teacher.add(teacher_logits, gap if self._beta == 0 else None)
        if self._beta == 1:
            self._student.add(logits, gap)

    def result(self, lse: Tensor, again: Iterable[tuple[Tensor, Tensor]]) -> Divergence:
        """Finish, given the student's log-sum-exp. `again` repeats the slices, and is read only for a mixture."""
        beta, teacher_lse = self._beta, self._teacher.lse
        if beta == 0:
            return Divergence(lse - teacher_lse - self._teacher.mean, teacher_lse, self._zeros)
        if beta == 1:
            value = self._student.mean - (lse - teacher_lse)
            return Divergence(value, teacher_lse, value)
        of_student = of_teacher = self._zeros
        for logits, teacher_logits in again:
            log_p, log_q = logits.sub_(lse), teacher_logits.sub_(teacher_lse)
            log_m = _log_mixture(beta, log_p, log_q)
            of_student = of_student + (log_p - log_m).mul_(log_p.exp_()).sum(1, keepdim=True)
            of_teacher = of_teacher + (log_q - log_m).mul_(log_q.exp_()).sum(1, keepdim=True)
        return Divergence(beta * of_teacher + (1 - beta) * of_student, teacher_lse, of_student)


class _SoftmaxMean:
    """The log-sum-exp of some logits, and the mean of other values under their softmax, as in an online softmax."""

    def __init__(self, zeros: Tensor) -> None:
        self._row_max = torch.full_like(zeros, -torch.inf)
        self._row_sum = self._weighted_sum = zeros

    def add(self, logits: Tensor, values: Tensor | None) -> None:
        row_max = torch.maximum(self._row_max, logits.amax(1, keepdim=True))
        rescale, weights = (self._row_max - row_max).exp(), (logits - row_max).exp_()
        self._row_max, self._row_sum = row_max, rescale * self._row_sum + weights.sum(1, keepdim=True)
        if values is not None:
            self._weighted_sum = rescale * self._weighted_sum + weights.mul_(values).sum(1, keepdim=True)

    @property
    def lse(self) -> Tensor:
        return self._row_max + self._row_sum.log()

    @property
    def mean(self) -> Tensor:
        return self._weighted_sum / self._row_sum


def _log_mixture(beta: float, log_p: Tensor, log_q: Tensor) -> Tensor:
    return torch.logaddexp(log_p + math.log1p(-beta), log_q + math.log(beta))
