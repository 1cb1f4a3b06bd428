"""Count the routers' choices on all ranks, and cut the tokens into chunks that are small enough for every rank.

A *row* is a token that is sent to one rank. A *pair* is a token together with one of its experts, so a row stands for
one or more pairs.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

KEPT_SHARE = 1.25
"""The most pairs whose activations a rank keeps for backward, as a multiple of its load under uniform routing."""


class Counts(NamedTuple):
    """The routers' choices, counted for each slice of the ranks' tokens. A chunk consists of consecutive slices."""

    table: Tensor
    """`[slices, 2 * ranks + own_experts]`, on the host: rows to each rank, rows from each, and pairs per expert."""
    max_loads: list[int]
    """For each slice, the largest number of pairs that any rank receives, or of rows that any rank sends."""
    even_load: int
    """The number of pairs that start on the rank with the most tokens. Uniform routing gives no rank more."""
    any_flags: list[bool]
    """For each flag that came with the counts, whether any rank has set it."""


class Chunk(NamedTuple):
    """One rank's view of a chunk, which takes some consecutive tokens from every rank."""

    tokens: slice
    """This rank's tokens in the chunk."""
    sent: list[int]
    """The number of rows that go to each rank."""
    received: list[int]
    """The number of rows that come from each rank."""
    pairs: list[int]
    """The number of pairs for each of this rank's experts."""
    may_keep: bool
    """Whether every rank has room to keep its activations for backward."""


def chunk_pairs(even_load: int, own_experts: int, hidden: int, *, on_cpu: bool) -> int:
    """Return the most pairs of a token and an expert that a rank computes at once.

    Args:
        even_load: The pairs that uniform routing would give it in all.
        own_experts: The number of experts on each rank.
        hidden: The width of a token.
        on_cpu: Whether the rank computes on a CPU.
    """
    values, min_pairs_per_expert = (2**21, 256) if on_cpu else (2**27, 1024)
    max_pairs = values // hidden
    # Eight chunks overlap all but an eighth of the transfers. Below a quarter of the maximum, the extra launches cost
    # more than that saves.
    pairs = min(max_pairs, max(max_pairs // 4, even_load // 8))
    # Each chunk reads all of the experts' weights, and adds to all of their gradients.
    return max(pairs, min_pairs_per_expert * own_experts)


def destinations(chosen: Tensor, own_experts: int, ranks: int) -> Tensor:
    """Return `[tokens, k]`: the ranks that hold each token's experts. A repeated rank is replaced by `ranks`."""
    owners = (chosen // own_experts).sort(1).values
    owners[:, 1:].masked_fill_(owners[:, 1:] == owners[:, :-1], ranks)
    return owners


def read_counts(chosen: Tensor, own_experts: int, group: dist.ProcessGroup, flags: Sequence[bool]) -> Counts:
    """Exchange the counts on the device, and copy them to the host, since a collective needs its sizes there.

    The host waits for the device once.

    Args:
        chosen: `[tokens, k]`: the experts of this rank's tokens. Rank `r` holds the experts from `r * own_experts` on.
        own_experts: The number of experts on each rank.
        group: The process group. Every rank in it must make this call.
        flags: Booleans to combine over the ranks with "or", which saves an exchange between the hosts. Every rank must
            pass equally many.

    Returns:
        The counts.
    """
    ranks, tokens = group.size(), len(chosen)
    # With one slice per expert, even the most skewed routing gives a rank no more pairs in a slice than it has tokens.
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
    """Cut tokens of width `hidden` into chunks, equally many on every rank. See `read_counts` for the rest."""
    table, max_loads, even_load, _ = counts
    tokens, slices = len(chosen), len(max_loads)
    limit = chunk_pairs(even_load, own_experts, hidden, on_cpu=chosen.is_cpu)
    prefix_loads, chunks = [0, *accumulate(max_loads)], []
    for start, stop in pairwise(_cuts(prefix_loads, limit)):
        sums = table[start:stop].sum(0).tolist()
        own_tokens = slice(-(-start * tokens // slices), -(-stop * tokens // slices))
        may_keep = prefix_loads[stop] <= max(limit, KEPT_SHARE * even_load)
        chunks.append(Chunk(own_tokens, sums[:ranks], sums[ranks : 2 * ranks], sums[2 * ranks :], may_keep))
    return chunks


def _histogram(slice_of: Tensor, values: Tensor, slices: int, bins: int) -> Tensor:
    # `bincount` would make the host wait for the device.
    cells = (slice_of * bins + values).flatten()
    ones = torch.ones_like(cells, dtype=torch.int32)
    return ones.new_zeros(slices * bins).index_add_(0, cells, ones).view(slices, bins)


def _cuts(prefix_loads: list[int], limit: int) -> list[int]:
    """Return the first slice of each chunk, and the end. `prefix_loads[s]` is the load of all slices before `s`."""
    cuts = [0]
    for start, (load_before, load_after) in enumerate(pairwise(prefix_loads)):
        if prefix_loads[cuts[-1]] < load_before < load_after and load_after - prefix_loads[cuts[-1]] > limit:
            cuts.append(start)
    return [*cuts, len(prefix_loads) - 1]
