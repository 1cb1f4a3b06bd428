"""What trainers log about the logits, accumulated over slices of the vocabulary as in an online softmax."""

import torch
from torch import Tensor

STATISTICS = ("entropy", "mean_logits", "log_sum_sq_probs", "is_top1")
"""The columns of `LogitStatistics.result`. Each is a field of `ParallelOutput`."""


class LogitStatistics:
    """Running sums over the logits of `n` tokens.

    Args:
        zeros: `[n, 1]`, in the dtype and on the device of the sums.
    """

    def __init__(self, zeros: Tensor) -> None:
        self._row_max = torch.full_like(zeros, torch.finfo(zeros.dtype).min)  # -inf times an empty sum would be NaN
        self._argmax = torch.zeros_like(zeros, dtype=torch.int64)
        self._columns = 0
        self._logit_sum = zeros
        # With `s = logits - row_max`, these are the sums of exp(s), of s * exp(s) and of exp(2 * s).
        self._row_sum = self._weighted_sum = self._square_sum = zeros

    def add(self, logits: Tensor) -> None:
        """Take in the next slice of the vocabulary, `[n, columns]`, which is overwritten."""
        slice_max, column = logits.max(1, keepdim=True)
        self._argmax = torch.where(slice_max > self._row_max, column + self._columns, self._argmax)
        self._columns += logits.shape[1]
        self._logit_sum = self._logit_sum + logits.sum(1, keepdim=True)

        row_max = torch.maximum(self._row_max, slice_max)
        shift, self._row_max = self._row_max - row_max, row_max
        rescale, exponentials = shift.exp(), logits.sub_(row_max).exp()
        earlier = rescale * (self._weighted_sum + shift * self._row_sum)
        self._weighted_sum = earlier + logits.mul_(exponentials).sum(1, keepdim=True)
        self._row_sum = rescale * self._row_sum + exponentials.sum(1, keepdim=True)
        self._square_sum = rescale**2 * self._square_sum + exponentials.square_().sum(1, keepdim=True)

    @property
    def lse(self) -> Tensor:
        """The log-sum-exp of each token's logits, `[n, 1]`."""
        return self._row_max + self._row_sum.log()

    def result(self, targets: Tensor) -> Tensor:
        """Return `[n, 4]`, with the columns that `STATISTICS` names. `targets` is `[n]`."""
        log_sum = self._row_sum.log()
        entropy = log_sum - self._weighted_sum / self._row_sum
        is_top1 = (self._argmax == targets[:, None]).to(entropy.dtype)
        return torch.cat([entropy, self._logit_sum / self._columns, self._square_sum.log() - 2 * log_sum, is_top1], 1)
