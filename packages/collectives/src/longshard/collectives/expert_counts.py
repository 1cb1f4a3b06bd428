"""Count what the routers of all ranks have chosen, and cut the tokens into chunks that no rank finds too large.

A *row* is a token on its way to one rank. A *pair* is a token and one of its experts, so a row brings one or more.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

KEPT_SHARE = 1.25
"""The most pairs whose activations a rank keeps for backward, as a multiple of what even routers would give it."""


class Counts(NamedTuple):
    """What the routers have chosen in each slice of every rank's tokens. Chunks are made of slices."""

    table: Tensor
    """`[slices, 2 * ranks + own experts]` on the host: rows for each rank, rows from each, pairs for each expert."""
    busiest: list[int]
    """For each slice, the most pairs that any rank gets, or the most rows that any sends if that is more."""
    even_load: int
    """The pairs of the rank with the most tokens."""
    any_flags: list[bool]
    """For each flag that came with the counts, whether any rank has set it."""


class Chunk(NamedTuple):
    """Consecutive tokens of every rank, as one rank sees them."""

    tokens: slice
    sent: list[int]
    """The rows for each rank."""
    received: list[int]
    """The rows from each rank."""
    pairs: list[int]
    """The pairs for each of this rank's experts."""
    may_keep: bool
    """Whether every rank has room to keep its activations for backward."""


def chunk_pairs(even_load: int, own_experts: int, hidden: int, *, on_cpu: bool) -> int:
    """The most pairs that a rank computes at once, if even routers would give it `even_load` in all."""
    values, for_each_expert = (2**21, 256) if on_cpu else (2**27, 1024)
    most = values // hidden
    # Eight chunks hide all but an eighth of the transfers. Below a quarter of the most, launching them costs more.
    pairs = min(most, max(most // 4, even_load // 8))
    # Each chunk reads all of the experts' weights, and adds to all of their gradients.
    return max(pairs, for_each_expert * own_experts)


def destinations(chosen: Tensor, own_experts: int, ranks: int) -> Tensor:
    """`[tokens, k]`: the ranks that hold each token's experts, with the number of ranks in place of a repeat."""
    owners = (chosen // own_experts).sort(1).values
    owners[:, 1:].masked_fill_(owners[:, 1:] == owners[:, :-1], ranks)
    return owners


def read_counts(chosen: Tensor, own_experts: int, group: dist.ProcessGroup, flags: Sequence[bool]) -> Counts:
    """Exchange the counts on the device, and wait for it once: a collective takes its sizes as numbers.

    Args:
        chosen: `[tokens, k]`, the experts of this rank's tokens. Rank `r` holds those from `r * own_experts` on.
        own_experts: How many experts each rank holds.
        group: The ranks, which all make this call.
        flags: Equally many on every rank. They let the ranks agree on a choice without their hosts meeting.
    """
    ranks, tokens = group.size(), len(chosen)
    # With a slice for each expert, the most skewed routers give a rank no more pairs in one than a rank has tokens.
    slices = max(128, ranks * own_experts)
    slice_of = (torch.arange(tokens, device=chosen.device) * slices // max(1, tokens))[:, None]
    pairs = _histogram(slice_of, chosen, slices, ranks * own_experts).view(slices, ranks, own_experts)
    sent = _histogram(slice_of, destinations(chosen, own_experts, ranks), slices, ranks + 1)[:, :ranks]

    outgoing = torch.cat([sent[:, :, None], pairs], 2).transpose(0, 1).contiguous()
    dist.all_to_all_single(incoming := torch.empty_like(outgoing), outgoing, group=group)
    own_pairs = incoming[:, :, 1:].sum(0)
    numbers = [own_pairs.new_full((1,), int(number)) for number in (chosen.numel(), *flags)]
    loads = torch.cat([own_pairs.sum(1).maximum(sent.sum(1)), *numbers]).int()
    dist.all_reduce(loads, dist.ReduceOp.MAX, group=group)

    table = torch.cat([sent, incoming[:, :, 0].T, own_pairs.int()], 1)
    on_host = torch.cat([loads, table.flatten()]).cpu()
    even_load, *any_flags = on_host[slices : len(loads)].tolist()
    return Counts(on_host[len(loads) :].view(slices, -1), on_host[:slices].tolist(), even_load, [*map(bool, any_flags)])


def plan_chunks(counts: Counts, chosen: Tensor, own_experts: int, hidden: int, ranks: int) -> list[Chunk]:
    """Equally many chunks on every rank, for tokens that are `hidden` wide. The rest is as for `read_counts`."""
    table, busiest, even_load, _ = counts
    tokens, slices = len(chosen), len(busiest)
    limit = chunk_pairs(even_load, own_experts, hidden, on_cpu=chosen.is_cpu)
    before, chunks = [0, *accumulate(busiest)], []
    for start, stop in pairwise(_cuts(before, limit)):
        sums = table[start:stop].sum(0).tolist()
        own_tokens = slice(-(-start * tokens // slices), -(-stop * tokens // slices))
        may_keep = before[stop] <= max(limit, KEPT_SHARE * even_load)
        chunks.append(Chunk(own_tokens, sums[:ranks], sums[ranks : 2 * ranks], sums[2 * ranks :], may_keep))
    return chunks


def _histogram(slice_of: Tensor, values: Tensor, slices: int, bins: int) -> Tensor:
    # Not `bincount`, which makes the host wait for the device.
    cells = (slice_of * bins + values).flatten()
    ones = torch.ones_like(cells, dtype=torch.int32)
    return ones.new_zeros(slices * bins).index_add_(0, cells, ones).view(slices, bins)


def _cuts(before: list[int], limit: int) -> list[int]:
    """The slices at which chunks begin, and the end. `before[s]` is the load of all slices before `s`."""
    cuts = [0]
    for start, (so_far, with_it) in enumerate(pairwise(before)):
        if before[cuts[-1]] < so_far < with_it and with_it - before[cuts[-1]] > limit:
            cuts.append(start)
    return [*cuts, len(before) - 1]
