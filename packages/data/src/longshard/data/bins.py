"""Bin packing: group items, none larger than a bin, into bins of one capacity."""

from array import array
from bisect import bisect_left, bisect_right

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


def fill_in_order(sizes: Integers, capacity: int) -> list[int]:
    """Group consecutive items, and return the bins' bounds."""
    totals, bounds = np.cumsum(np.insert(sizes, 0, 0)), [0]
    while bounds[-1] < len(sizes):
        bounds.append(int(totals.searchsorted(totals[bounds[-1]] + capacity, "right")) - 1)
    return bounds


def fill_tightly(sizes: Integers, capacity: int) -> tuple[Integers, Integers]:
    """Group shuffled items into bins that are nearly full.

    Args:
        sizes: The items' sizes, `[items]`, each from 1 to `capacity`.
        capacity: The most that a bin holds.

    Returns:
        The items' indices, bin after bin, `[items]`, and the bins' bounds among them, `[bins + 1]`.
    """
    # Tiny items move in bundles, so that the loop below takes few steps a bin however many items there are.
    limit = max(1, capacity // 128)
    tiny = sizes < limit
    before = np.cumsum(sizes * tiny) - sizes
    opens = np.zeros(len(sizes), bool)
    opens[tiny] = np.diff(before[tiny] // limit, prepend=-1) > 0
    first_in_bundle = np.where(tiny, np.maximum.accumulate(np.arange(len(sizes)) * opens), np.arange(len(sizes)))
    bundle = (np.cumsum(opens | ~tiny) - 1)[first_in_bundle]
    bins = _assign(np.bincount(bundle, sizes).astype(np.int64), capacity)[bundle]
    return np.argsort(bins, kind="stable"), np.cumsum(np.insert(np.bincount(bins), 0, 0))


def _assign(sizes: Integers, capacity: int) -> Integers:
    """Return each item's bin.

    Large items are placed first-fit decreasing. That would put the small ones among others of their own size, and a
    step would see one kind of document. So they are taken in their shuffled order, and size decides only which of them
    fills a bin's last gap.
    """
    size_of, bins = sizes.data, array("q", [-1]) * len(sizes)
    by_size = np.argsort(sizes, kind="stable").data
    distinct, firsts, counts = np.unique(np.sort(sizes), return_index=True, return_counts=True)
    left: list[int] = distinct.tolist()
    # Items of one size leave in order, so each size needs only its next position and its end.
    position = dict(zip(left, firsts.tolist(), strict=True))
    end = dict(zip(left, (firsts + counts).tolist(), strict=True))
    current, room, cursor = 0, capacity, 0
    while left:
        while bins[cursor] >= 0:
            cursor += 1
        if room < left[0]:
            current, room = current + 1, capacity
        size = size_of[cursor]
        if left[-1] > capacity // 4 or size + left[0] > room:
            size = left[bisect_right(left, room) - 1]
        bins[by_size[position[size]]] = current
        room -= size
        position[size] += 1
        if position[size] == end[size]:
            del left[bisect_left(left, size)]
    return np.array(bins)
