"""Split tokens over ranks, so that the ranks get equal work and need few of each other's keys.

The algorithm bisects the ranks until one is left. Each step treats its tokens as a ring, and gives the first half of
the ranks one or two windows of that ring. Handing out fixed blocks instead fails when one document has most of the work
but few of the tokens.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_WORK_TOLERANCE = 0.005
"""The relative deviation from the mean work that is accepted in order to keep documents whole."""
_MAX_BOUNDARIES = 40
"""The largest number of document boundaries that are tried as cuts for two windows."""
_MAX_RUNS = 4
"""A ring with more runs than this is cut into one window only, so that every rank ends up with a few long runs."""


def balance_tokens(visible: Tensor, sizes: Sequence[int]) -> Tensor:
    """Split a sequence over ranks.

    Args:
        visible: int64 `[length]`: how many keys each token sees. That is its work.
        sizes: How many tokens each rank gets.

    Returns:
        int64 `[length]`: rank 0's tokens, ascending, then rank 1's, and so on.
    """
    tokens = torch.arange(len(visible), device="cpu")
    return torch.cat(list(_bisect(tokens, visible, sizes, int(visible.sum()) / len(sizes))))


def _bisect(tokens: Tensor, work: Tensor, sizes: Sequence[int], mean: float) -> Iterator[Tensor]:
    if len(sizes) == 1 or len(tokens) == 0:
        yield tokens
        return
    half = len(sizes) // 2
    selected = torch.zeros(2, len(tokens), dtype=torch.bool, device="cpu")  # two turns of the ring
    for start, end in _windows(tokens, work, sizes, mean).view(2, 2).tolist():
        selected.view(-1)[start:end] = True
    for chosen, part in ((selected[0] | selected[1], sizes[:half]), (~(selected[0] | selected[1]), sizes[half:])):
        (rows,) = chosen.nonzero(as_tuple=True)
        yield from _bisect(tokens[rows], work[rows], part, mean)


def _windows(tokens: Tensor, work: Tensor, sizes: Sequence[int], mean: float) -> Tensor:
    """Return int64 `[4]`: the start and end of two windows for the first half of the ranks. One may be empty."""
    length, half, total = len(tokens), len(sizes) // 2, int(work.sum())
    size, target_work = sum(sizes[:half]), total * half // len(sizes)
    prefix_work = torch.cat([work.new_zeros(1), work, work]).cumsum(0)
    # Averaged over its positions on the ring, a window has exactly the target work. A step changes its work by one
    # token's, so at some position it meets the target to within one token.
    start = int((prefix_work[size : size + length] - prefix_work[:length] - target_work).abs().argmin())
    most_even = tokens.new_tensor([start, start, start, start + size])
    documents = tokens - work
    (boundaries,) = (documents != documents.roll(1)).nonzero(as_tuple=True)
    if len(boundaries) == 0:
        return most_even

    cuts = _aligned_cuts(boundaries, length, size, two_windows=int((tokens.diff() != 1).sum()) < _MAX_RUNS)
    first_work = prefix_work[cuts].view(-1, 2, 2).diff().sum((1, 2)).double()
    deviation = torch.maximum(
        (first_work / half - mean).abs(), ((total - first_work) / (len(sizes) - half) - mean).abs()
    )
    # Both sides of a cut need the keys of the document up to it.
    last = cuts[:, 3] % length
    shared_keys = work[last - 1] * (documents[last - 1] == documents[last])
    # Among equally cheap choices, prefer one window to two, and then the most even work.
    cost = 4 * shared_keys + 2 * (cuts[:, 0] < cuts[:, 1]) + deviation / (_WORK_TOLERANCE * mean)
    cost = cost.masked_fill(deviation > _WORK_TOLERANCE * mean, torch.inf)
    ends = most_even[2:] % length
    most_even_cost = 4 * int((work[ends - 1] * (documents[ends - 1] == documents[ends])).sum())
    return cuts[cost.argmin()] if cost.min() < most_even_cost else most_even


def _aligned_cuts(boundaries: Tensor, length: int, size: int, *, two_windows: bool) -> Tensor:
    """Return int64 `[choices, 4]`: windows of `size` tokens in all. Every cut but the last is between documents."""
    singles = torch.stack([boundaries, boundaries, boundaries, boundaries + size], 1)
    if not two_windows:
        return singles
    candidates = boundaries[:: -(-len(boundaries) // _MAX_BOUNDARIES)]
    # From each boundary, the first window ends at a later one, and the second begins at one later still.
    ahead = torch.cat([candidates, candidates + length]).unfold(0, len(candidates), 1)[:-1]
    ends, starts = torch.triu_indices(len(candidates), len(candidates), 1, device="cpu")
    start, end, second = candidates[:, None].expand(-1, len(ends)), ahead[:, ends], ahead[:, starts]
    pairs = torch.stack([start, end, second, second + size - (end - start)], 2).flatten(0, 1)
    fits = (pairs[:, 0] < pairs[:, 1]) & (pairs[:, 2] < pairs[:, 3]) & (pairs[:, 3] < pairs[:, 0] + length)
    return torch.cat([singles, pairs[fits]])
