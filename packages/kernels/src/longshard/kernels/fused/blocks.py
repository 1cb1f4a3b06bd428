"""Launch the kernels of block selection, block attention and its indexer loss."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backend import BlockBudget, BlockIndexerInputs, IndexerInputs
from ..block_problems import BlockGradients, BlockLossProblem, BlockLossResults, BlockProblem
from ..problems import ForwardResults, Problem
from ..ranges import longest_range
from . import block_kernels, block_loss_kernel, block_selection_kernel, dense
from .block_selection_kernel import STRIP, STRIPS, BlockScoring, BlockWorkspace
from .block_tiles import PIECE, TILE_RECORDS, Plan, Walk
from .compiling import LANES, TILE_ROWS
from .dense_tiles import key_sums_of
from .layout import Layout, layout_of, odd_lines, padded, whole_vectors
from .pointers import address, allocate, zeros
from .rows import rows_of, scalars_of
from .tasks import run_tasks, thread_count, visible_pairs

_PAIRS_PER_BLOCK = 256
"""How many (query, head) pairs should share the reading of a block, if the queries select evenly."""
_MIN_PAIRS, _MAX_PAIRS = 512, 8192
"""The bounds on the pairs of one task, whose records should fit the last cache."""


def select(indexer: BlockIndexerInputs, ranges: Tensor, budget: BlockBudget, indices: Tensor) -> None:
    """Fill `indices` `[S, G, K]` with the first keys of the best blocks."""
    (queries, key_heads, width), (ranges, visible) = indexer.query.shape, visible_pairs(ranges, len(indexer.key))
    steps, lanes = torch.arange(max(width, TILE_ROWS), device="cpu"), STRIP * STRIPS
    capacity = 3 * min(budget.blocks, len(indexer.key)) + 2 * LANES
    inputs = rows_of(indexer.query), address(indexer.key.float().contiguous()), address(ranges)
    tables = address(steps), address(steps * width), address(steps * STRIP)
    scoring = BlockScoring(*inputs, queries * key_heads, key_heads, *budget, *tables, capacity, address(indices))

    def arguments() -> tuple[BlockScoring, BlockWorkspace]:
        return scoring, BlockWorkspace(
            rows=zeros(STRIP * width + LANES),
            strips=allocate(lanes * whole_vectors(width)),
            scored=allocate(lanes, torch.int64),
            limits=zeros(STRIP, torch.int32),
            pooled=allocate(STRIP),
            candidates=allocate(lanes * capacity),
            candidate_blocks=allocate(lanes * capacity, torch.int32),
            counts=allocate(lanes, torch.int64),
            thresholds=allocate(lanes),
        )

    threads = thread_count(visible * key_heads * width)
    run_tasks(block_selection_kernel.select, -(-scoring.pairs // lanes), threads, arguments)


def linear_stats(indexer: IndexerInputs, ranges: Tensor, row_max: Tensor, row_sum: Tensor) -> None:
    """Fill the statistics `[S]` of one head's scores without a ReLU. They are those of attention without a value."""
    query, width = indexer.query, indexer.key.shape[1]
    results = dense.forward(Problem(query, query[..., :0], indexer.key[:, None], slice(width, width), ranges, 1.0))
    row_max.copy_(results.row_max[:, 0])
    row_sum.copy_(results.row_sum[:, 0])


def forward(problem: BlockProblem) -> ForwardResults:
    """Compute `softmax(logits) @ value` and the softmax's statistics."""
    results, layout = problem.allocate_results(), _layout(problem, problem.value.shape[2])
    attention = _attention_arguments(problem, results)
    tasks, threads, arguments = _tasks(problem, layout, block_kernels.forward_record(layout), layout.heads)
    run_tasks(block_kernels.forward, tasks, threads, lambda: (*arguments(), attention))
    return results


def backward(problem: BlockProblem, d_output: Tensor, results: ForwardResults) -> BlockGradients:
    """Compute the gradients of the query, the key and the value."""
    (d_query, d_key, d_value), layout = problem.allocate_gradients(), _layout(problem, problem.value.shape[2])
    sums = results.row_max.new_zeros(d_key.shape[1], len(d_key), layout.key_width + layout.value_width)
    tasks, threads, arguments = _tasks(problem, layout, block_kernels.backward_record(layout), layout.heads)
    own = _attention_arguments(problem, results), rows_of(d_output), rows_of(d_query), key_sums_of(sums, tasks, PIECE)
    run_tasks(block_kernels.backward, tasks, threads, lambda: (*arguments(), *own))
    for gradient, column in ((d_key, 0), (d_value, layout.value_start)):
        gradient.copy_(sums.narrow(2, column, gradient.shape[2]).transpose(0, 1))
    return d_query, d_key, d_value


def loss(problem: BlockLossProblem) -> BlockLossResults:
    """Compute the KL divergence over the selected blocks' keys, and its gradients."""
    (zero, d_query, d_key), layout = problem.allocate_results(), _layout(problem, problem.index_key.shape[1])
    fields, sums = block_loss_kernel.fields_of(layout), padded(d_key[None])
    losses = zero.new_zeros(problem.index_query.shape[:2])
    inputs = block_loss_kernel.LossArguments(
        query=rows_of(problem.query),
        key=rows_of(problem.key),
        scale=float(problem.scale),
        row_max=scalars_of(problem.row_max),
        row_sum=scalars_of(problem.row_sum),
        index_query=rows_of(problem.index_query),
        index_key=rows_of(problem.index_key[:, None]),
        losses=scalars_of(losses),
        with_gradients=problem.with_gradients,
        d_query=rows_of(d_query),
    )
    tasks, threads, arguments = _tasks(problem, layout, fields.size, 1)
    key_sums = key_sums_of(sums, tasks, PIECE)
    run_tasks(block_loss_kernel.block_loss, tasks, threads, lambda: (*arguments(), fields, inputs, key_sums))
    # The order of torch's sum of a long tensor depends on the number of threads, and that of `cumsum` does not.
    total = pad(losses.flatten(), (1, 0)).cumsum(0, dtype=torch.float64)[-1].float()
    return total, d_query, sums[0, :, : d_key.shape[1]].contiguous()


def _layout(problem: BlockProblem | BlockLossProblem, second_width: int) -> Layout:
    """Return the layout of a piece that holds the key, and then the value or the index key."""
    (_, key_heads, width), keys = problem.key.shape, whole_vectors(min(problem.block_size, PIECE))
    width = whole_vectors(width)
    return layout_of(problem.query.shape[1] // key_heads, keys, width, width, whole_vectors(second_width))


def _attention_arguments(problem: BlockProblem, results: ForwardResults) -> block_kernels.BlockArguments:
    inputs = rows_of(problem.query), rows_of(problem.key), rows_of(problem.value), float(problem.scale)
    saved = rows_of(results.output), rows_of(results.residual), scalars_of(results.row_max), scalars_of(results.row_sum)
    return block_kernels.BlockArguments(*inputs, *saved)


def _tasks(
    problem: BlockProblem | BlockLossProblem, layout: Layout, record_size: int, records_per_query: int
) -> tuple[int, int, Callable[[], tuple[object, ...]]]:
    """Return the numbers of tasks and of threads, and a function that makes one thread's shared arguments."""
    assert problem.indices is not None
    (queries, key_heads, slots), keys, size = problem.indices.shape, len(problem.key), problem.block_size
    (ranges, visible), width = visible_pairs(problem.ranges, keys), layout.key_width + layout.value_width
    # The chunks set the order of the sums, so they must not depend on the number of threads.
    pairs = min(_MAX_PAIRS, max(_MIN_PAIRS, _PAIRS_PER_BLOCK * longest_range(ranges) // (slots * size)))
    chunk = max(1, min(queries, pairs // layout.heads))
    chunk_ends = pad(ranges[:, 1], (0, -queries % chunk)).reshape(-1, chunk).amax(1)
    steps, stride = torch.arange(max(PIECE, TILE_RECORDS, width), device="cpu"), odd_lines(layout.keys)
    selection = address(problem.indices.int().contiguous()), address(ranges), queries, key_heads, slots, size
    tables = address(steps), address(steps * stride)
    plan = Plan(*selection, chunk, address(chunk_ends), odd_lines(record_size), stride, *tables)

    def arguments() -> tuple[object, ...]:
        # The columns of a record or a piece between a width and the end of its last vector stay zero.
        walk = Walk(
            records=zeros(chunk * records_per_query * plan.record),
            counts=zeros(keys, torch.int32),
            firsts=allocate(chunk * slots, torch.int32),
            stops=allocate(chunk * slots, torch.int32),
            bounds=zeros(chunk * slots + 1, torch.int64),
            members=allocate(chunk * slots, torch.int32),
            tile=allocate(TILE_RECORDS, torch.int64),
            visible=allocate(TILE_RECORDS, torch.int64),
            piece=zeros(layout.keys * layout.row_stride),
            transposed=zeros(width * stride),
            logits=zeros(max(TILE_RECORDS * stride, width)),  # between tiles, it serves as a spare row
            d_logits=zeros(TILE_RECORDS * stride),
        )
        return layout, plan, walk

    work = min(visible, queries * slots * size) * problem.query.shape[1] * width
    return len(chunk_ends) * key_heads, thread_count(work), arguments
