"""Launch the kernels of sparse attention and its indexer loss.

One key head is computed at a time, so that the keys which neighbouring queries share stay in the cache.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..problems import AttentionGradients, ForwardResults, LossProblem, LossResults, Problem
from . import sparse_kernels, sparse_loss_kernel
from .key_gradient import key_gradient_of
from .layout import Layout, attention_layout, kv_parts, layout_of, padded
from .pointers import address, allocate, zeros
from .rows import or_constant, queries_of, rows_of, scalars_of
from .selected import selected_of
from .tasks import run_tasks, thread_count


def forward(problem: Problem, head_weights: Tensor | None = None) -> ForwardResults:
    """Compute `softmax(logits) @ value` and the statistics. `head_weights` `[S, N]` replace 1 / N in the target."""
    indices = problem.indices_or_ranges.int().contiguous()
    layout = attention_layout(problem, indices.shape[1])
    results = problem.allocate_results(sparse=True)
    head_weights = or_constant(head_weights, 1 / problem.query.shape[1], results.row_max)
    target, threads = scalars_of(results.target.zero_()), _threads(layout, indices)

    def arguments(kv: Tensor, *shared: object) -> tuple[object, ...]:
        operands = zeros(layout.heads * layout.row_stride)
        return layout, selected_of(layout, kv, indices), *shared, operands, allocate(layout.packed_size)

    for heads, kv in _key_heads(problem, layout):
        queries = queries_of(problem.query[:, heads], problem.query_rope[:, heads], problem.scale)
        row_max, row_sum, weights = (scalars_of(t[:, heads]) for t in (results.row_max, results.row_sum, head_weights))
        output = rows_of(results.output[:, heads])
        own = sparse_kernels.ForwardArguments(output, row_max, row_sum, problem.with_target, target, weights)
        run_tasks(sparse_kernels.forward, len(indices), threads, partial(arguments, kv, queries, own))
    return results


def backward(problem: Problem, d_output: Tensor, d_lse: Tensor | None, results: ForwardResults) -> AttentionGradients:
    """Compute the gradients. If `results.output` has a width, the output is recomputed into it."""
    indices = problem.indices_or_ranges.int().contiguous()
    layout = attention_layout(problem, indices.shape[1])
    d_query, d_query_rope, d_kv = problem.allocate_gradients()
    d_lse = or_constant(d_lse, 0, results.row_max)
    for key_head, (heads, kv) in enumerate(_key_heads(problem, layout)):
        in_place = kv.shape == d_kv.shape and d_kv.dtype == torch.float32
        sums = d_kv.zero_() if in_place else torch.zeros_like(kv, dtype=torch.float32)
        queries = queries_of(problem.query[:, heads], problem.query_rope[:, heads], problem.scale)
        d_queries = queries_of(d_query[:, heads], d_query_rope[:, heads], problem.scale)
        own = queries, rows_of(d_output[:, heads]), scalars_of(d_lse[:, heads]), d_queries
        _run_with_gradient(sparse_kernels.backward, layout, kv, indices, sums, *own, rows_of(results.output[:, heads]))
        if not in_place:
            for columns, in_layout in kv_parts(problem, layout):
                d_kv[:, key_head, columns] = sums[:, 0, in_layout]
    return d_query, d_query_rope, d_kv


def loss(problem: LossProblem) -> LossResults:
    """Compute the KL divergence over the selected keys and its gradients, and first the target if none is given."""
    assert problem.indices is not None
    target, indices = problem.target, problem.indices.int().contiguous()
    if target is None:
        attention = Problem(problem.query, problem.query_rope, problem.kv, slice(0, 0), indices, problem.scale, True)
        target = forward(attention, problem.head_weights).target
    zero, d_query, d_key, d_weights = problem.allocate_results()
    _, heads, width = problem.index_query.shape
    kv, sums, losses = padded(problem.index_key[:, None]), padded(d_key[:, None]), zero.new_zeros(len(indices))
    inputs = rows_of(problem.index_query), scalars_of(problem.weights), scalars_of(target)
    own = sparse_loss_kernel.LossArguments(
        *inputs, address(losses), problem.with_gradients, rows_of(d_query), scalars_of(d_weights)
    )
    layout = layout_of(heads, indices.shape[1], kv.shape[2])
    _run_with_gradient(sparse_loss_kernel.sparse_loss, layout, kv, indices, sums, own)
    return losses.sum(), d_query, sums[:, 0, :width].contiguous(), d_weights


def _run_with_gradient(kernel: Any, layout: Layout, kv: Tensor, indices: Tensor, sums: Tensor, *own: object) -> None:
    threads = _threads(layout, indices)
    gradient, tasks = key_gradient_of(layout, sums, len(indices), threads)
    run_tasks(kernel, tasks, threads, lambda: (layout, selected_of(layout, kv, indices), gradient, *own))


def _key_heads(problem: Problem, layout: Layout) -> Iterator[tuple[slice, Tensor]]:
    """Yield each key head's query heads, and its part of `kv` in the layout's columns."""
    for key_head, kv in enumerate(problem.kv.split(1, 1)):
        if layout.value_start != problem.value_columns.start:
            kv = torch.cat([padded(kv[..., columns]) for columns, _ in kv_parts(problem, layout)], 2)
        yield slice(key_head * layout.heads, (key_head + 1) * layout.heads), padded(kv)


def _threads(layout: Layout, indices: Tensor) -> int:
    return thread_count(indices.numel() * max(4, layout.heads) * layout.row_stride)
