"""Where a call's keys, values and heads lie in the kernels' fp32 buffers."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..problems import Problem
from .compiling import LANES, inlined
from .matmuls import KEY_BLOCK
from .pointers import CACHE_LINE, Longs, address


class Layout(NamedTuple):
    """The sizes of one call, and the offsets that `matmul` reads. The key and the value are padded to whole vectors."""

    heads: int
    """The number of query heads that share a key head."""
    keys: int
    """The most keys that a kernel works on at once: the top-k, or a block of dense attention."""
    key_width: int
    value_start: int
    """The value's first column, which is 0 if the value is the key."""
    value_width: int
    row_stride: int
    """The distance between the rows of a buffer."""
    group_stride: int
    """The distance between the groups of four heads in a packed matrix, which `selected.py` describes."""
    packed_size: int
    by_row: Longs
    by_key: Longs
    by_head: Longs
    """Where each row begins in a buffer, each key in a packed matrix, and each head in two adjacent such matrices."""


@inlined
def whole_vectors(width: int) -> int:
    """Round up to a multiple of `LANES`, in Python or in a kernel."""
    return width + -width % LANES


def padded(kv: Tensor) -> Tensor:
    """Return the tensor contiguous, with its rows padded to whole vectors. Real models' widths need no padding."""
    missing = whole_vectors(kv.shape[2]) - kv.shape[2]
    return (pad(kv, (0, missing)) if missing else kv).contiguous()


def attention_layout(problem: Problem, keys: int) -> Layout:
    """Return the layout for an attention kernel that works on `keys` keys at once."""
    (_, heads, width), value_columns = problem.query.shape, problem.value_columns
    columns = width + problem.query_rope.shape[2], value_columns.start, value_columns.stop - value_columns.start
    return layout_of(heads // problem.kv.shape[1], keys, *map(whole_vectors, columns))


def kv_parts(problem: Problem, layout: Layout) -> list[tuple[slice, slice]]:
    """List the columns of the key and of a separate value, each as a pair: in `problem.kv`, and in the layout."""
    value_columns = problem.value_columns
    key = slice(0, value_columns.start or problem.kv.shape[2])
    value = slice(layout.value_start, layout.value_start + value_columns.stop - value_columns.start)
    return [(key, key), (value_columns, value)] if value_columns.start else [(key, key)]


@lru_cache(64)
def layout_of(heads: int, keys: int, key_width: int, value_start: int = 0, value_width: int = 0) -> Layout:
    """Build the layout for these sizes. The widths must be whole vectors."""
    row_stride = odd_lines(max(key_width, value_start + value_width))
    group_stride = odd_lines(4 * (keys + -keys % KEY_BLOCK))  # the last tile may write past the last key
    numbers = torch.arange(max(keys, 2 * heads), device="cpu")
    packed_size = -(-heads // 4) * group_stride
    in_packed = numbers[:heads] // 4 * group_stride + numbers[:heads] % 4
    tables = map(address, (numbers * row_stride, numbers * 4, torch.cat([in_packed, in_packed + packed_size])))
    return Layout(heads, keys, key_width, value_start, value_width, row_stride, group_stride, packed_size, *tables)


def odd_lines(width: int) -> int:
    """Round up to an odd number of cache lines. Rows a power of two apart would compete for a few cache sets."""
    line = CACHE_LINE // 4
    return (-(-width // line) | 1) * line
