"""Sparse attention for the heads of one key head.

All of a query's logits stay in the cache, so the softmax takes whole rows, and backward needs no saved statistics.
"""

from typing import NamedTuple

from .compiling import LANES, compiled, kernel
from .key_gradient import KeyGradient, finish_query, next_query, record_of
from .layout import Layout
from .pointers import Floats, fill
from .rows import Queries, Rows, Scalars, read_query, read_row, scalars_at, write_query, write_row
from .selected import Selected, dot_products, list_keys, mix_keys, softmax, write_heads
from .tasks import Tasks, claim
from .vectors import broadcast, four_heads, load, store, sum_over_heads, sum_over_keys


class Results(NamedTuple):
    output: Rows
    row_max: Scalars
    row_sum: Scalars
    with_target: bool
    target: Scalars
    """For each slot. These heads' probabilities are added to it, times their weights."""
    head_weights: Scalars


@kernel
def forward(
    tasks: Tasks, layout: Layout, selected: Selected, queries: Queries, results: Results, operands: Floats, grid: Floats
) -> bool:
    heads, zero = layout.heads, broadcast(0.0)
    for _ in range(tasks.quota):
        query = claim(tasks)
        if query >= tasks.total:
            return True
        count = list_keys(layout, selected, query)
        for head in range(heads):
            read_query(queries, query, head, operands + layout.by_row[head])
        dot_products(layout, selected, count, operands, grid, False)
        for head in range(0, heads, 4):
            row_max, row_sum = softmax(grid + layout.by_head[head], count) if count else (zero, zero)
            write_heads(scalars_at(results.row_max, query) + head, row_max, heads - head)
            write_heads(scalars_at(results.row_sum, query) + head, row_sum, heads - head)
        if results.with_target:
            _add_to_target(layout, selected, results, query, count, grid)
        _write_output(layout, selected, results.output, query, count, grid)
    return False


@kernel
def backward(
    tasks: Tasks,
    layout: Layout,
    selected: Selected,
    gradient: KeyGradient,
    queries: Queries,
    d_output: Rows,
    d_lse: Scalars,
    d_queries: Queries,
    output: Rows,
) -> bool:
    """Also computes the output again, if `output` has a width."""
    heads = layout.heads
    for _ in range(tasks.quota):
        query = next_query(tasks, layout, gradient)
        if query < 0:
            return True
        count = list_keys(layout, selected, query)
        operands, grids = record_of(layout, gradient, query)
        for head in range(heads):
            read_query(queries, query, head, operands + layout.by_row[head])
            read_row(d_output, query, head, operands + (layout.by_row[heads + head] + layout.value_start), 1.0)
        dot_products(layout, selected, count, operands, grids, True)
        for head in range(0, heads if count else 0, 4):
            group = grids + layout.by_head[head]
            _softmax_backward(group, group + layout.grid_size, count, scalars_at(d_lse, query) + head, heads - head)
        mix_keys(layout, selected, count, grids, 0, layout.key_width)
        for head in range(heads):
            write_query(d_queries, query, head, selected.acc + layout.by_row[head])
        if output.width:
            _write_output(layout, selected, output, query, count, grids + layout.grid_size)
        finish_query(tasks, layout, gradient, selected, query, count)
    return False


@compiled
def _write_output(layout: Layout, selected: Selected, output: Rows, query: int, count: int, grid: Floats) -> None:
    mix_keys(layout, selected, count, grid, layout.value_start, layout.value_width)
    for head in range(layout.heads):
        write_row(output, query, head, selected.acc + layout.by_row[head], 1.0)


@compiled
def _add_to_target(layout: Layout, selected: Selected, results: Results, query: int, count: int, grid: Floats) -> None:
    sums, target = selected.by_lane, scalars_at(results.target, query)
    fill(sums, layout.group_stride, 0.0)
    for head in range(0, layout.heads, 4):
        weights = four_heads(scalars_at(results.head_weights, query) + head, layout.heads - head)
        for start in range(0, 4 * count, LANES):
            store(sums + start, load(sums + start) + weights * load(grid + (layout.by_head[head] + start)))
    for start in range(0, 4 * count, LANES):
        store(sums + start, sum_over_heads(load(sums + start)))
    for key in range(count):
        target[selected.slots[key]] += sums[4 * key]


@compiled
def _softmax_backward(first: Floats, second: Floats, count: int, d_lse: Floats, heads: int) -> None:
    """From four heads' logits and their probabilities' gradient, to the logits' gradient and the probabilities."""
    softmax(first, count)
    delta = broadcast(0.0)
    for start in range(0, 4 * count, LANES):
        delta = delta + load(first + start) * load(second + start)
    delta = sum_over_keys(delta) - four_heads(d_lse, heads)
    for start in range(0, 4 * count, LANES):
        probabilities = load(first + start)
        store(first + start, probabilities * (load(second + start) - delta))
        store(second + start, probabilities)
