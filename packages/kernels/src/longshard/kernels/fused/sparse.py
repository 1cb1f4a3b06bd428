"""Sparse attention and its indexer loss: from tensors to the kernels' arguments.

One key head is computed at a time, so that the keys which neighbouring queries share stay in the cache.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..custom_ops.attention import Attended, Problem, Triple
from ..custom_ops.losses import LossProblem, Results
from . import sparse_kernels, sparse_loss_kernel
from .key_gradient import key_gradient_of
from .layout import Layout, attention_layout, layout_of, padded, table_parts
from .pointers import address, allocate, zeros
from .rows import or_constant, queries_of, rows_of, scalars_of
from .selected import selected_of
from .tasks import run_tasks, thread_count


def forward(problem: Problem, head_weights: Tensor | None = None) -> Attended:
    """`head_weights` `[S, N]` take the place of 1 / N in the target."""
    layout, indices = attention_layout(problem, problem.keys.shape[1]), problem.keys.int().contiguous()
    attended = problem.blank_results(sparse=True)
    head_weights = or_constant(head_weights, 1 / problem.query.shape[1], attended.row_max)
    target, threads = scalars_of(attended.target.zero_()), _threads(layout, indices)

    def arguments(table: Tensor, *shared: object) -> tuple[object, ...]:
        operands = zeros(layout.heads * layout.row_stride)
        return layout, selected_of(layout, table, indices), *shared, operands, allocate(layout.grid_size)

    for heads, table in _key_heads(problem, layout):
        queries = queries_of(problem.query[:, heads], problem.query_rope[:, heads], problem.scale)
        row_max, row_sum, weights = (
            scalars_of(t[:, heads]) for t in (attended.row_max, attended.row_sum, head_weights)
        )
        output = rows_of(attended.output[:, heads])
        results = sparse_kernels.Results(output, row_max, row_sum, problem.with_target, target, weights)
        run_tasks(sparse_kernels.forward, len(indices), threads, partial(arguments, table, queries, results))
    return attended


def backward(problem: Problem, d_output: Tensor, d_lse: Tensor | None, results: Attended) -> Triple:
    layout, indices = attention_layout(problem, problem.keys.shape[1]), problem.keys.int().contiguous()
    d_query, d_query_rope, d_table = problem.blank_gradients()
    d_lse = or_constant(d_lse, 0, results.row_max)
    for key_head, (heads, table) in enumerate(_key_heads(problem, layout)):
        in_place = table.shape == d_table.shape and d_table.dtype == torch.float32
        sums = d_table.zero_() if in_place else torch.zeros_like(table, dtype=torch.float32)
        queries = queries_of(problem.query[:, heads], problem.query_rope[:, heads], problem.scale)
        d_queries = queries_of(d_query[:, heads], d_query_rope[:, heads], problem.scale)
        own = queries, rows_of(d_output[:, heads]), scalars_of(d_lse[:, heads]), d_queries
        _run_with_gradient(
            sparse_kernels.backward, layout, table, indices, sums, *own, rows_of(results.output[:, heads])
        )
        if not in_place:
            for columns, in_layout in table_parts(problem, layout):
                d_table[:, key_head, columns] = sums[:, 0, in_layout]
    return d_query, d_query_rope, d_table


def loss(problem: LossProblem) -> Results:
    assert problem.indices is not None
    target, indices = problem.target, problem.indices.int().contiguous()
    if target is None:
        attention = Problem(problem.query, problem.query_rope, problem.table, slice(0, 0), indices, problem.scale, True)
        target = forward(attention, problem.head_weights).target
    total, d_query, d_key, d_weights = problem.blank_results()
    _, heads, width = problem.index_query.shape
    table, sums, losses = padded(problem.index_key[:, None]), padded(d_key[:, None]), total.new_zeros(len(indices))
    inputs = rows_of(problem.index_query), scalars_of(problem.weights), scalars_of(target)
    own = sparse_loss_kernel.Loss(
        *inputs, address(losses), problem.with_gradients, rows_of(d_query), scalars_of(d_weights)
    )
    layout = layout_of(heads, indices.shape[1], table.shape[2])
    _run_with_gradient(sparse_loss_kernel.sparse_loss, layout, table, indices, sums, own)
    return losses.sum(), d_query, sums[:, 0, :width].contiguous(), d_weights


def _run_with_gradient(kernel: Any, layout: Layout, table: Tensor, indices: Tensor, sums: Tensor, *own: object) -> None:
    threads = _threads(layout, indices)
    gradient, tasks = key_gradient_of(layout, sums, len(indices), threads)
    run_tasks(kernel, tasks, threads, lambda: (layout, selected_of(layout, table, indices), gradient, *own))


def _key_heads(problem: Problem, layout: Layout) -> Iterator[tuple[slice, Tensor]]:
    """Each key head's heads, and its table in the layout's columns."""
    for key_head, table in enumerate(problem.table.split(1, 1)):
        if layout.value_start != problem.values.start:
            table = torch.cat([padded(table[..., columns]) for columns, _ in table_parts(problem, layout)], 2)
        yield slice(key_head * layout.heads, (key_head + 1) * layout.heads), padded(table)


def _threads(layout: Layout, indices: Tensor) -> int:
    return thread_count(indices.numel() * max(4, layout.heads) * layout.row_stride)
