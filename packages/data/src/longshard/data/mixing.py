"""Interleave the sequences of several corpora, so that each supplies a chosen share of the tokens."""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction

from typing_extensions import override

from .errors import DataError
from .packing import PackedSequences, SequenceStream, Slice


class MixedSequences(SequenceStream):
    """A stream that takes each of its sequences from one of several parts, in an even and fixed pattern.

    Each part keeps its own order, and begins a new epoch when it runs out. A part whose sequences are less full gets
    more turns, so the weights are shares of the tokens and not of the sequences. The pattern involves no randomness and
    no rounding: it is the same on every machine, and any position in it is computed without replaying the earlier ones.

    Args:
        parts: The packed corpora.
        weights: A positive number for each part. Only their ratios matter.

    Attributes:
        shares: Each part's share of the tokens. They add up to 1.

    Raises:
        DataError: If there is not exactly one positive, finite weight for each part.
    """

    def __init__(self, parts: Sequence[PackedSequences], weights: Sequence[float]) -> None:
        if not parts or len(weights) != len(parts) or not all(0 < weight < math.inf for weight in weights):
            raise DataError(f"Each of the {len(parts)} sources needs one positive, finite weight, not {list(weights)}.")
        # Through their decimal spelling, so that 0.3 and 0.1 give exactly the order of 3 and 1.
        exact = [Fraction(str(weight)) for weight in weights]
        self.shares = _normalized(exact)
        self.per_epoch = sum(part.per_epoch for part in parts)
        self._parts = list(parts)
        self._rates = _normalized([w * part.per_epoch / part.tokens for w, part in zip(exact, parts, strict=True)])
        """Each part's share of the sequences."""

    @override
    def slices(self, number: int) -> list[Slice]:
        taken = self._taken(number)
        _, part = min(self._next_turn(part, count) for part, count in enumerate(taken))
        return self._parts[part].slices(taken[part])

    @override
    def epochs(self, sequences: int) -> list[float]:
        return [count / part.per_epoch for count, part in zip(self._taken(sequences), self._parts, strict=True)]

    def _next_turn(self, part: int, taken: int) -> tuple[Fraction, int]:
        """Return the sort key of a part's next sequence. Its turns are evenly spaced, and ties go to earlier parts."""
        return (taken + Fraction(1, 2)) / self._rates[part], part

    def _taken(self, sequences: int) -> list[int]:
        """Count how many of the stream's first `sequences` come from each part."""
        # Up to any time, a part has had its rate times that many turns, give or take a half. So no more than
        # `sequences` turns lie before this time, and at most one for each part is missing.
        time = max(Fraction(0), sequences - Fraction(len(self._parts), 2))
        taken = [math.floor(time * rate + Fraction(1, 2)) for rate in self._rates]
        turns = sorted(self._next_turn(part, count) for part, count in enumerate(taken))
        for _ in range(sequences - sum(taken)):
            _, part = turns[0]
            taken[part] += 1
            heapq.heapreplace(turns, self._next_turn(part, taken[part]))
        return taken


def _normalized(values: Sequence[Fraction]) -> list[Fraction]:
    total = sum(values)
    return [value / total for value in values]
