"""Cut a tensor into rows, so that no process has to hold all of it."""

import math
from collections.abc import Iterator

_CHUNK = 2**21
"""The number of values that are read or written at once."""


def row_chunks(rows: range, shape: tuple[int, ...]) -> Iterator[slice]:
    """Cut some rows of a tensor into slices that are small enough to hold.

    Args:
        rows: The rows to cut.
        shape: The whole tensor's shape.
    """
    step = max(1, _CHUNK // max(1, math.prod(shape[1:])))
    return (slice(first, min(first + step, rows.stop)) for first in rows[::step])
