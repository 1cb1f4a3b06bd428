"""Launch the kernels of dense attention and its indexer loss."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..problems import AttentionGradients, ForwardResults, LossProblem, LossResults, Problem
from ..ranges import longest_range
from . import dense_kernels, dense_loss_kernel
from .dense_kernels import AttentionArguments
from .dense_loss_kernel import IndexerArguments, TeacherArguments
from .dense_tiles import KEY_BLOCK, TILE, key_sums_of, tile_of
from .layout import Layout, attention_layout, kv_parts, layout_of, padded, whole_vectors
from .pointers import address, zeros
from .rows import or_constant, queries_of, rows_of, scalars_of
from .tasks import run_tasks, thread_count, visible_pairs


def forward(problem: Problem) -> ForwardResults:
    """Compute `softmax(logits) @ value` and the softmax's statistics."""
    results, layout = problem.allocate_results(sparse=False), attention_layout(problem, KEY_BLOCK)
    run_tasks(dense_kernels.forward, *_tasks(problem, layout, results))
    return results


def backward(problem: Problem, d_output: Tensor, d_lse: Tensor | None, results: ForwardResults) -> AttentionGradients:
    """Compute the gradients of the query, the rope query and `kv`."""
    (d_query, d_query_rope, d_kv), layout = problem.allocate_gradients(), attention_layout(problem, KEY_BLOCK)
    tokens, key_heads, _ = d_kv.shape
    sums = results.row_max.new_zeros(key_heads, tokens, max(layout.key_width, layout.value_start + layout.value_width))
    tasks, threads, arguments = _tasks(problem, layout, results)
    incoming = rows_of(d_output), scalars_of(or_constant(d_lse, 0, results.row_max))
    own = *incoming, queries_of(d_query, d_query_rope, problem.scale), key_sums_of(sums, tasks)
    run_tasks(dense_kernels.backward, tasks, threads, lambda: (*arguments(), *own))
    for columns, in_layout in kv_parts(problem, layout):
        d_kv[..., columns] = sums[..., in_layout].transpose(0, 1)
    return d_query, d_query_rope, d_kv


def loss(problem: LossProblem, relu: bool = True) -> LossResults:
    """Compute the KL divergence over the key ranges, and its gradients. Without `relu`, the scores are linear."""
    assert problem.ranges is not None and problem.index_max is not None and problem.index_sum is not None  # noqa: PT018
    zero, d_query, d_key, d_weights = problem.allocate_results()
    (queries, heads, width), (ranges, pairs) = problem.index_query.shape, visible_pairs(problem.ranges, len(problem.kv))
    teacher_layout, teacher = _teacher(problem, problem.row_max if problem.target is None else problem.target)
    layout = layout_of(heads, KEY_BLOCK, whole_vectors(width))
    tasks, sums, losses = -(-queries // TILE), padded(d_key[None]), zero.new_zeros(queries)
    inputs = rows_of(problem.index_query), rows_of(problem.index_key[:, None]), scalars_of(problem.weights), queries
    index_max, index_sum = (address(tensor.float().contiguous()) for tensor in (problem.index_max, problem.index_sum))
    results = address(losses), problem.with_gradients, rows_of(d_query), scalars_of(d_weights)
    indexer, key_sums = IndexerArguments(*inputs, index_max, index_sum, *results, relu), key_sums_of(sums, tasks)

    def arguments() -> tuple[object, ...]:
        scratch = dense_loss_kernel.Scratch(
            query=zeros(heads * layout.key_width * TILE),
            query_rows=zeros(heads * layout.row_stride * TILE),
            weights=zeros(heads * TILE),
            dots=zeros(heads * KEY_BLOCK * TILE),
            d_query=zeros(heads * layout.key_width * TILE),
            d_weights=zeros(heads * TILE),
            target=zeros(KEY_BLOCK * TILE),
            scores=zeros(KEY_BLOCK * TILE),
            index_max=zeros(TILE),
            log_sum=zeros(TILE),
            losses=zeros(TILE),
        )
        tile = tile_of(max(layout, teacher_layout, key=lambda each: each.row_stride), ranges)
        return teacher_layout, teacher(), layout, indexer, tile, scratch, key_sums

    threads = thread_count(pairs * (problem.query.shape[1] * problem.kv.shape[2] + heads * width))
    run_tasks(dense_loss_kernel.dense_loss, tasks, threads, arguments)
    return losses.sum(), d_query, sums[0, :, :width].contiguous(), d_weights


def target(problem: LossProblem) -> Tensor:
    """Return `[S, longest range]`: the probability of each key in a query's range, averaged over the heads."""
    assert problem.ranges is not None
    (queries, heads, _), (ranges, pairs) = problem.query.shape, visible_pairs(problem.ranges, len(problem.kv))
    result = problem.row_max.new_empty(queries, longest_range(ranges), dtype=torch.float32)
    layout, teacher = _teacher(problem, result)

    def arguments() -> tuple[object, ...]:
        return layout, teacher(), tile_of(layout, ranges), zeros(KEY_BLOCK * TILE), queries

    threads = thread_count(pairs * heads * problem.kv.shape[2])
    run_tasks(dense_loss_kernel.dense_target, -(-queries // TILE), threads, arguments)
    return result


def _teacher(problem: LossProblem, target: Tensor) -> tuple[Layout, Callable[[], TeacherArguments]]:
    """Return attention's layout, and a function that makes one thread's arguments for it."""
    heads, (_, key_heads, key_width) = problem.query.shape[1], problem.kv.shape
    layout = layout_of(heads // key_heads, KEY_BLOCK, whole_vectors(key_width))
    head_weights = or_constant(problem.head_weights, 1 / heads, problem.row_max)
    attention = queries_of(problem.query, problem.query_rope, problem.scale), rows_of(problem.kv), key_heads
    stats = scalars_of(problem.row_max), scalars_of(problem.row_sum), scalars_of(head_weights)

    def arguments() -> TeacherArguments:
        lanes = heads * TILE
        buffers = zeros(lanes * layout.key_width), zeros(lanes), zeros(lanes), zeros(KEY_BLOCK * TILE)
        return TeacherArguments(*attention, *stats, *buffers, scalars_of(target), problem.target is not None)

    return layout, arguments


def _tasks(
    problem: Problem, layout: Layout, results: ForwardResults
) -> tuple[int, int, Callable[[], tuple[object, ...]]]:
    """Return the numbers of tasks and of threads, and a function that makes one thread's shared arguments."""
    (ranges, visible), kv = visible_pairs(problem.indices_or_ranges, len(problem.kv)), problem.kv
    pairs, queries = len(ranges) * layout.heads, queries_of(problem.query, problem.query_rope, problem.scale)
    saved = rows_of(results.output), rows_of(results.residual), scalars_of(results.row_max), scalars_of(results.row_sum)
    attention = AttentionArguments(queries, rows_of(kv), pairs, kv.shape[1], problem.value_columns.start, *saved)

    def arguments() -> tuple[object, ...]:
        by_channel = dict.fromkeys(("query", "acc", "d_output", "query_rows", "d_output_rows"), layout.row_stride)
        rows = by_channel | {"logits": KEY_BLOCK, "d_logits": KEY_BLOCK, "row_max": 1, "row_sum": 1, "delta": 1}
        scratch = dense_kernels.Scratch(**{name: zeros(count * TILE) for name, count in rows.items()})
        return layout, tile_of(layout, ranges), scratch, attention

    return (
        -(-pairs // TILE) * kv.shape[1],
        thread_count(visible * problem.query.shape[1] * kv.shape[2]),
        arguments,
    )
