"""Sparse attention for the heads of one key head.

All of a query's logits stay in the cache, so the softmax takes whole rows, and backward needs no saved statistics.
"""

from typing import NamedTuple

from .compiling import LANES, compiled, kernel
from .key_gradient import KeyGradient, finish_query, next_query, record_of
from .layout import Layout
from .pointers import Floats, fill
from .rows import Queries, Rows, Scalars, read_query, read_row, scalars_at, write_query, write_row
from .selected import Selected, accumulate_keys, dot_products, list_keys, softmax, write_heads
from .tasks import Tasks, claim
from .vectors import broadcast, four_heads, load, store, sum_over_heads, sum_over_keys


class ForwardArguments(NamedTuple):
    """Where forward writes its results."""

    output: Rows
    row_max: Scalars
    row_sum: Scalars
    with_target: bool
    target: Scalars
    """A number for each slot, to which these heads' probabilities are added, times their weights."""
    head_weights: Scalars


@kernel
def forward(
    tasks: Tasks,
    layout: Layout,
    selected: Selected,
    queries: Queries,
    results: ForwardArguments,
    operands: Floats,
    packed: Floats,
) -> bool:
    """Compute the output and the statistics of up to `tasks.quota` queries. Return whether no task is left."""
    heads, zero = layout.heads, broadcast(0.0)
    for _ in range(tasks.quota):
        query = claim(tasks)
        if query >= tasks.total:
            return True
        count = list_keys(layout, selected, query)
        for head in range(heads):
            read_query(queries, query, head, operands + layout.by_row[head])
        dot_products(layout, selected, count, operands, packed, 0, layout.key_width)
        for head in range(0, heads, 4):
            row_max, row_sum = softmax(packed + layout.by_head[head], count) if count else (zero, zero)
            write_heads(scalars_at(results.row_max, query) + head, row_max, heads - head)
            write_heads(scalars_at(results.row_sum, query) + head, row_sum, heads - head)
        if results.with_target:
            _add_to_target(layout, selected, results, query, count, packed)
        _write_output(layout, selected, results.output, query, count, packed)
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
    """Compute the gradients of up to `tasks.quota` queries. Return whether no task is left.

    If `output` has a width, the output is recomputed into it.
    """
    heads = layout.heads
    for _ in range(tasks.quota):
        query = next_query(tasks, layout, gradient)
        if query < 0:
            return True
        count = list_keys(layout, selected, query)
        operands, packed_pair = record_of(layout, gradient, query)
        for head in range(heads):
            read_query(queries, query, head, operands + layout.by_row[head])
            read_row(d_output, query, head, operands + (layout.by_row[heads + head] + layout.value_start), 1.0)
        dot_products(layout, selected, count, operands, packed_pair, 0, layout.key_width)
        d_outputs, d_probs = operands + layout.by_row[heads], packed_pair + layout.packed_size
        dot_products(layout, selected, count, d_outputs, d_probs, layout.value_start, layout.value_width)
        for head in range(0, heads if count else 0, 4):
            group = packed_pair + layout.by_head[head]
            _softmax_backward(group, group + layout.packed_size, count, scalars_at(d_lse, query) + head, heads - head)
        accumulate_keys(layout, selected, count, packed_pair, 0, layout.key_width)
        for head in range(heads):
            write_query(d_queries, query, head, selected.acc + layout.by_row[head])
        if output.width:
            _write_output(layout, selected, output, query, count, packed_pair + layout.packed_size)
        finish_query(tasks, layout, gradient, selected, query, count)
    return False


@compiled
def _write_output(layout: Layout, selected: Selected, output: Rows, query: int, count: int, packed: Floats) -> None:
    accumulate_keys(layout, selected, count, packed, layout.value_start, layout.value_width)
    for head in range(layout.heads):
        write_row(output, query, head, selected.acc + layout.by_row[head], 1.0)


@compiled
def _add_to_target(
    layout: Layout, selected: Selected, results: ForwardArguments, query: int, count: int, packed: Floats
) -> None:
    sums, target = selected.by_lane, scalars_at(results.target, query)
    fill(sums, layout.group_stride, 0.0)
    for head in range(0, layout.heads, 4):
        weights = four_heads(scalars_at(results.head_weights, query) + head, layout.heads - head)
        for start in range(0, 4 * count, LANES):
            store(sums + start, load(sums + start) + weights * load(packed + (layout.by_head[head] + start)))
    for start in range(0, 4 * count, LANES):
        store(sums + start, sum_over_heads(load(sums + start)))
    for key in range(count):
        target[selected.slots[key]] += sums[4 * key]


@compiled
def _softmax_backward(logits: Floats, d_probs: Floats, count: int, d_lse: Floats, heads: int) -> None:
    """Replace four heads' logits by their gradient, and their probabilities' gradient by the probabilities."""
    softmax(logits, count)
    delta = broadcast(0.0)
    for start in range(0, 4 * count, LANES):
        delta = delta + load(logits + start) * load(d_probs + start)
    delta = sum_over_keys(delta) - four_heads(d_lse, heads)
    for start in range(0, 4 * count, LANES):
        probabilities = load(logits + start)
        store(logits + start, probabilities * (load(d_probs + start) - delta))
        store(d_probs + start, probabilities)
