"""The causal convolution before linear attention. A rank needs only a few tokens before each piece, its *halo*."""

from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from longshard.collectives import FetchPlan, start_fetch
from longshard.dtensor import Assignment, SequenceLayout, UserError, to_device
from longshard.kernels.internal import causal_convolution

from .pieces import check_shard, pieces_by_rank


class _Edges(NamedTuple):
    """The first tokens of a rank's pieces. Their predecessors are not the rows before them, so they are redone.

    That takes a short sequence of its own, in which each piece has its halo, padded with zeros, and then these tokens.
    """

    plan: FetchPlan | None
    """It fetches the halos, if any rank has one."""
    rows: Tensor
    """The tokens, as rows of the rank."""
    sources: Tensor
    """The short sequence, as rows of those tokens, then the fetched ones, and then one row of zeros."""
    places: Tensor
    """Where the tokens lie in the short sequence."""


class PendingConvolution:
    """A convolution whose halo is on its way. `start_convolution` returns it."""

    def __init__(self, hidden: Tensor, weight: Tensor, layout: SequenceLayout, dilation: int) -> None:
        reach = (weight.shape[1] - 1) * dilation
        self._edges = edges = _edges(layout.assignment, layout.mesh.get_local_rank(), reach, hidden.device)
        self._halo = None if edges.plan is None else start_fetch([hidden], edges.plan, layout.mesh)
        self._hidden, self._weight, self._dilation = hidden, weight, dilation

    def wait(self) -> Tensor:
        """Return the convolution of this rank's tokens, `[B, S, C]`."""
        hidden, edges = self._hidden, self._edges
        output = causal_convolution(hidden, self._weight, self._dilation)
        halo = () if self._halo is None else self._halo.wait()
        available = pad(torch.cat([hidden.index_select(1, edges.rows), *halo], 1), (0, 0, 0, 1))
        short = available.index_select(1, edges.sources)
        redone = causal_convolution(short, self._weight, self._dilation).index_select(1, edges.places)
        return output.index_copy(1, edges.rows, redone)


def start_convolution(hidden: Tensor, weight: Tensor, layout: SequenceLayout, dilation: int = 1) -> PendingConvolution:
    """Start a causal convolution of each channel along a sequence that is split over ranks.

    A token sees zeros in place of the tokens before its document. Every rank of the layout's mesh must make this call,
    and call `wait`. Each gets its own tokens' part of the weight's gradient, so sum that over the ranks.

    Args:
        hidden: `[B, S, C]`, this rank's tokens.
        weight: `[C, width]`. Its last column multiplies the token itself. For an `nn.Conv1d`, pass `weight[:, 0]`.
        layout: Which tokens this rank holds, and where the documents begin.
        dilation: The distance between the tokens that neighbouring columns multiply.

    Returns:
        An object whose `wait()` returns the result, `[B, S, C]` in the dtype of `hidden`, without any activation.

    Raises:
        UserError: If a shape does not fit, or `dilation` is not positive.
    """
    check_shard("hidden", hidden, 3, layout)
    if weight.ndim != 2 or weight.shape[0] != hidden.shape[2] or not weight.shape[1]:
        raise UserError(f"weight must be [{hidden.shape[2]}, width], not {list(weight.shape)}.")
    if dilation < 1:
        raise UserError(f"dilation must be at least 1, not {dilation}.")
    return PendingConvolution(hidden, weight, layout, dilation)


@lru_cache(maxsize=16)  # every layer of a model asks for the same ones
@torch.inference_mode(False)  # a later call may save them for backward
def _edges(assignment: Assignment, rank: int, reach: int, device: torch.device) -> _Edges:
    by_rank = pieces_by_rank(assignment)
    halos = [[(each.start - min(reach, each.earlier), each.start) for each in own] for own in by_rank]
    plan = FetchPlan(assignment.runs, halos)
    fetched = {token: number for number, token in enumerate(plan.rows(rank).tolist())}
    firsts = [min(reach, piece.length) for piece in by_rank[rank]]
    own, zeros = sum(firsts), sum(firsts) + len(fetched)
    rows: list[int] = []
    sources: list[int] = []
    places: list[int] = []
    offsets = accumulate((piece.length for piece in by_rank[rank]), initial=0)
    for (start, end), count, offset in zip(halos[rank], firsts, offsets, strict=False):
        sources += [zeros] * (reach - (end - start)) + [own + fetched[token] for token in range(start, end)]
        places += range(len(sources), len(sources) + count)
        sources += range(len(rows), len(rows) + count)
        rows += range(offset, offset + count)
    tables = (
        to_device(torch.tensor(each, dtype=torch.int64, device="cpu"), device) for each in (rows, sources, places)
    )
    return _Edges(plan if any(plan.sizes) else None, *tables)
