"""The warm-up loss of an indexer that scores pools, from two of a backend's dense kernels.

A pool's target must be known before its row can be normalized. So the queries are taken a piece at a time: one kernel
writes the tokens' target, torch pools it, and the dense loss takes the result in place of attention's logits.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import SCORE_SCRATCH
from .latent import absorbed
from .problems import LossProblem, LossResults
from .ranges import longest_range, to_device

_CPU_SCRATCH = 2**24
_MIN_QUERIES = 256


def pool_ranges(key_ranges: Tensor, pool_size: int) -> Tensor:
    """Turn ranges of tokens `[..., 2]` into those of their complete pools, as rows of the index key."""
    start, end = key_ranges.split(1, -1)
    return torch.cat([start // pool_size, start // pool_size + (end - start) // pool_size], -1)


def pooled_target(target: Tensor, complete: Tensor, pool_size: int) -> Tensor:
    """Take each pool's largest probability, and normalize those. A query without a complete pool gets zeros.

    Args:
        target: `[..., slots * pool_size]`: the probabilities of each pool's tokens, side by side.
        complete: bool `[..., slots]`: the slots that hold a complete pool. The others' tokens may hold anything.
        pool_size: The tokens in a pool.
    """
    peaks: Tensor = target.unflatten(-1, (-1, pool_size)).amax(-1).masked_fill_(~complete, 0)
    total = peaks.sum(-1, keepdim=True)
    return peaks.div_(total.masked_fill_(total == 0, 1))


class PoolKernels(NamedTuple):
    """A backend's kernels for the loss. In both, column `j` of a query's target is the key `start + j` of its range."""

    target: Callable[[LossProblem], Tensor]
    """Returns each visible key's probability, averaged over the heads. The other columns may hold anything."""
    loss: Callable[[LossProblem], LossResults]
    """The dense loss, for a problem that has a `target` whose rows add up to 1, or to 0."""


def pooled_loss(kernels: PoolKernels, problem: LossProblem) -> LossResults:
    """Compute the KL divergence over the complete pools, and its gradients."""
    if problem.expansion is not None:
        return absorbed.loss(lambda piece: pooled_loss(kernels, piece), problem)
    assert problem.ranges is not None and problem.pool_ranges is not None  # noqa: PT018
    loss, d_query, d_key, d_weights = problem.allocate_results()
    scratch = _CPU_SCRATCH if problem.query.is_cpu else SCORE_SCRATCH
    step = max(_MIN_QUERIES, scratch // max(1, longest_range(problem.ranges)))
    for first in range(0, len(problem.query), step):
        rows = slice(first, first + step)
        piece, pools = problem.of_queries(rows), problem.pool_ranges[rows]
        if not (slots := longest_range(pools)):
            continue
        complete = torch.arange(slots, device=loss.device) < to_device(pools.diff(), loss.device)
        target = pooled_target(kernels.target(piece)[:, : slots * problem.pool_size], complete, problem.pool_size)
        given = piece._replace(ranges=pools, target=target, kv=problem.kv[: len(problem.index_key), :, :0])
        part, d_query[rows], d_part, d_weights[rows] = kernels.loss(given)
        loss += part
        d_key += d_part
    return loss, d_query, d_key, d_weights
