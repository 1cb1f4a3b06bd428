"""Deal tokens to ranks, so that they get equal work and need few of each other's keys.

The ranks are halved until one is left. Each halving joins its tokens into a ring, and gives one half of the ranks one
or two windows of it. Dealing fixed blocks instead fails when one document holds most work and few tokens.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_SLACK = 0.005
"""How far the ranks' work may stray from the mean, for the sake of whole documents."""
_MOST_BOUNDARIES = 40
"""Of a ring's boundaries between documents, at most so many are tried as cuts."""
_MOST_RUNS = 4
"""A ring of more runs gives one window only, so that every rank ends up with a few long runs."""


def deal(visible: Tensor, sizes: Sequence[int]) -> Tensor:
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
    inside = torch.zeros(2, len(tokens), dtype=torch.bool, device="cpu")  # twice round the ring
    for start, end in _windows(tokens, work, sizes, mean).view(2, 2).tolist():
        inside.view(-1)[start:end] = True
    for chosen, part in ((inside[0] | inside[1], sizes[:half]), (~(inside[0] | inside[1]), sizes[half:])):
        (rows,) = chosen.nonzero(as_tuple=True)
        yield from _bisect(tokens[rows], work[rows], part, mean)


def _windows(tokens: Tensor, work: Tensor, sizes: Sequence[int], mean: float) -> Tensor:
    """int64 `[4]`: the start and the end of two windows for the first half of the ranks. One may be empty."""
    length, half, total = len(tokens), len(sizes) // 2, int(work.sum())
    size, fair = sum(sizes[:half]), total * half // len(sizes)
    before = torch.cat([work.new_zeros(1), work, work]).cumsum(0)
    # A window that slides round the ring has the fair work on average, and that changes by one token's at a time.
    # So somewhere it is fair to within one token.
    start = int((before[size : size + length] - before[:length] - fair).abs().argmin())
    fairest = tokens.new_tensor([start, start, start, start + size])
    documents = tokens - work
    (boundaries,) = (documents != documents.roll(1)).nonzero(as_tuple=True)
    if len(boundaries) == 0:
        return fairest

    cuts = _aligned_cuts(boundaries, length, size, two_windows=int((tokens.diff() != 1).sum()) < _MOST_RUNS)
    first = before[cuts].view(-1, 2, 2).diff().sum((1, 2)).double()
    strays = torch.maximum((first / half - mean).abs(), ((total - first) / (len(sizes) - half) - mean).abs())
    # Both sides of a cut need the keys of the document up to it.
    last = cuts[:, 3] % length
    shared = work[last - 1] * (documents[last - 1] == documents[last])
    # Of equally cheap choices, one window is better than two, and then the fairest is best.
    cost = 4 * shared + 2 * (cuts[:, 0] < cuts[:, 1]) + strays / (_SLACK * mean)
    cost = cost.masked_fill(strays > _SLACK * mean, torch.inf)
    ends = fairest[2:] % length
    cost_of_fairest = 4 * int((work[ends - 1] * (documents[ends - 1] == documents[ends])).sum())
    return cuts[cost.argmin()] if cost.min() < cost_of_fairest else fairest


def _aligned_cuts(boundaries: Tensor, length: int, size: int, *, two_windows: bool) -> Tensor:
    """int64 `[choices, 4]`: windows of `size` tokens in all, whose every cut but the last is between documents."""
    singles = torch.stack([boundaries, boundaries, boundaries, boundaries + size], 1)
    if not two_windows:
        return singles
    some = boundaries[:: -(-len(boundaries) // _MOST_BOUNDARIES)]
    # From each boundary, the first window ends at a later one, and the second begins at one later still.
    ahead = torch.cat([some, some + length]).unfold(0, len(some), 1)[:-1]
    ends, starts = torch.triu_indices(len(some), len(some), 1, device="cpu")
    start, end, second = some[:, None].expand(-1, len(ends)), ahead[:, ends], ahead[:, starts]
    pairs = torch.stack([start, end, second, second + size - (end - start)], 2).flatten(0, 1)
    fits = (pairs[:, 0] < pairs[:, 1]) & (pairs[:, 2] < pairs[:, 3]) & (pairs[:, 3] < pairs[:, 0] + length)
    return torch.cat([singles, pairs[fits]])
