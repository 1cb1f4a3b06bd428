"""Where a call's keys, values and heads lie in the kernels' fp32 buffers."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..custom_ops.attention import Problem
from .compiling import LANES, inlined
from .pointers import CACHE_LINE, Longs, address


class Layout(NamedTuple):
    """The sizes of one call, and the tables that `matmul` reads. The key and the value are padded to whole vectors."""

    heads: int
    """The query heads of one key head."""
    keys: int
    """The most keys that a kernel works on at once: the top-k, or a block of dense attention."""
    key_width: int
    value_start: int
    """0 if the value is the key."""
    value_width: int
    row_stride: int
    """The distance between the rows of a buffer."""
    group_stride: int
    """The distance between the groups of four heads in a grid, which `selected.py` describes."""
    grid_size: int
    by_row: Longs
    by_key: Longs
    by_head: Longs
    """Where each row begins in a buffer, each key in a grid, and each head in two grids that follow each other."""


@inlined
def whole_vectors(width: int) -> int:
    """Round up to a multiple of `LANES`, in Python or in a kernel."""
    return width + -width % LANES


def padded(table: Tensor) -> Tensor:
    """Contiguous, with rows of whole vectors. Real models' widths need no padding."""
    missing = whole_vectors(table.shape[2]) - table.shape[2]
    return (pad(table, (0, missing)) if missing else table).contiguous()


def attention_layout(problem: Problem, keys: int) -> Layout:
    (_, heads, width), values = problem.query.shape, problem.values
    columns = width + problem.query_rope.shape[2], values.start, values.stop - values.start
    return layout_of(heads // problem.table.shape[1], keys, *map(whole_vectors, columns))


def table_parts(problem: Problem, layout: Layout) -> list[tuple[slice, slice]]:
    """The columns of the key and, unless it is the key, of the value: in the problem's table, and in the layout."""
    values = problem.values
    key = slice(0, values.start or problem.table.shape[2])
    value = slice(layout.value_start, layout.value_start + values.stop - values.start)
    return [(key, key), (values, value)] if values.start else [(key, key)]


@lru_cache(64)
def layout_of(heads: int, keys: int, key_width: int, value_start: int = 0, value_width: int = 0) -> Layout:
    row_stride = _odd_lines(max(key_width, value_start + value_width))
    group_stride, numbers = _odd_lines(4 * keys), torch.arange(max(keys, 2 * heads), device="cpu")
    grid_size = -(-heads // 4) * group_stride
    in_grid = numbers[:heads] // 4 * group_stride + numbers[:heads] % 4
    tables = map(address, (numbers * row_stride, numbers * 4, torch.cat([in_grid, in_grid + grid_size])))
    return Layout(heads, keys, key_width, value_start, value_width, row_stride, group_stride, grid_size, *tables)


def _odd_lines(width: int) -> int:
    """Round up to an odd number of cache lines. Rows a power of two apart would compete for a few cache sets."""
    line = CACHE_LINE // 4
    return (-(-width // line) | 1) * line
