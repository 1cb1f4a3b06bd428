"""Launch the indexer's selection, statistics and losses, for one chunk of queries at a time."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
import triton
from torch import Tensor

from ..backend import SCORE_SCRATCH, IndexerInputs
from ..problems import LossProblem, LossResults, sum_over_blocks
from ..ranges import key_blocks, longest_range
from . import dense, launching, row_kernels, sparse
from . import indexer_kernels as kernels
from .accumulator import Accumulator, norms
from .launching import Budget, Launch, blocks_of, padded, shrinking_blocks
from .slots import Slots, packed
from .top_k_kernel import top_k

MAX_LANES = 2**13
PROGRAMS = 2048
"""So many programs fill a GPU several times over, so that the last, partly filled wave counts for little."""
_STEP = 1024
_BLOCK_KEYS_PER_HEAD = 512
"""With so many keys in a block for each indexer head, a chunk of the dense loss has hundreds of programs."""


class TopK(Launch):
    """The launch that finds the best slots in each row of scores."""

    def __init__(self, topk: int, device: torch.device) -> None:
        self.lanes = min(max(2 * padded(topk), 128), MAX_LANES)
        super().__init__(top_k, Budget(0, 0, 0), device, LANES=self.lanes)

    def over(self, scores: Tensor, slots: Slots, indices: Tensor) -> None:
        """Write each row's best slots to the front of its row of `indices`, in ascending order."""
        scratch = indices.new_empty(len(scores), self.lanes + slots.width // 32)
        outputs = {"scratch": scratch, "indices": indices, "topk": indices.shape[1], "WORDS": self.blocks.inner}
        self([len(scores)], scores=scores, ranges=slots.ranges, width=slots.width, **outputs)


@shrinking_blocks
def select(indexer: IndexerInputs, ranges: Tensor, indices: Tensor) -> None:
    """Fill `indices` `[S, topk]` with each query's best keys."""
    all_slots, topk = Slots.of_ranges(ranges, indices.device), indices.shape[1]
    indexer, launch = _with_contiguous_key(indexer), TopK(topk, indices.device)
    # A query with no more than top-k keys takes them all, whatever their scores.
    scored = all_slots.ranges * (all_slots.ranges.diff() > topk)
    for rows, slots in all_slots.chunks(all_slots.width + launch.lanes, SCORE_SCRATCH):
        scores = _scores(indexer, rows, slots._replace(ranges=scored[rows]))
        launch.over(scores, slots, indices[rows])
        del scores  # before the next chunk's are allocated


@shrinking_blocks
def softmax_stats(
    indexer: IndexerInputs, ranges: Tensor, row_max: Tensor, row_sum: Tensor, *, relu: bool = True
) -> None:
    """Fill `row_max` and `row_sum` `[S]`."""
    indexer, all_slots = _with_contiguous_key(indexer), Slots.of_ranges(ranges, row_max.device)
    for rows, slots in all_slots.chunks(all_slots.width, SCORE_SCRATCH):
        stats = {"row_maxes": row_max[rows], "row_sums": row_sum[rows]}
        _each_row(row_kernels.softmax_stats, _scores(indexer, rows, slots, relu=relu), slots, **stats)


def dense_loss(problem: LossProblem, *, relu: bool = True) -> LossResults:
    """Compute the KL divergence over the key ranges, and its gradients.

    Long rows are cut into blocks of keys, because whole rows would leave a chunk too few queries to fill a GPU.
    """
    assert problem.ranges is not None
    keys = _BLOCK_KEYS_PER_HEAD * max(8, problem.index_query.shape[1])
    if longest_range(problem.ranges) > keys:
        return sum_over_blocks(problem, key_blocks(problem.ranges, keys), partial(dense_loss, relu=relu))
    return _loss(problem, Slots.of_ranges(problem.ranges, problem.query.device), dense.target, relu=relu)


@shrinking_blocks
def dense_target(problem: LossProblem) -> Tensor:
    """Return the probability of each key in a query's range, averaged over the heads."""
    assert problem.ranges is not None
    return dense.target(problem, Slots.of_ranges(problem.ranges, problem.query.device))


def given_dense_loss(problem: LossProblem) -> LossResults:
    """Compute the KL divergence from the problem's own target over the key ranges, and its gradients."""
    assert problem.ranges is not None and problem.target is not None  # noqa: PT018
    slots = Slots.of_ranges(problem.ranges, problem.query.device)
    target = torch.nn.functional.pad(problem.target, (0, slots.width - problem.target.shape[1]))
    return _loss(problem._replace(target=target), slots, _given_target)


def sparse_loss(problem: LossProblem) -> LossResults:
    """Compute the KL divergence over the selected keys, and its gradients."""
    assert problem.indices is not None
    slots = Slots.of_indices(problem.indices)
    if problem.target is None:
        return _loss(problem, slots, sparse.target)
    # The kernels need rows that sum to 1, which keeps the scores' gradients within fp16's range.
    target = packed(problem.indices, problem.target.float(), padding=0)[0]
    target_sums = target.sum(1)
    target /= target_sums.clamp_min(1e-30)[:, None]
    return _loss(problem._replace(target=target), slots, _given_target, target_sums)


def _given_target(part: LossProblem, _slots: Slots) -> Tensor:
    return cast(Tensor, part.target)


@shrinking_blocks
def _loss(
    problem: LossProblem,
    all_slots: Slots,
    target: Callable[[LossProblem, Slots], Tensor],
    target_sums: Tensor | None = None,
    *,
    relu: bool = True,
) -> LossResults:
    """Compute a loss and its gradients. With `target_sums` `[S]`, each row of the target is scaled by its entry."""
    zero, d_query, d_key, d_weights = problem.allocate_results()
    if not len(problem.kv):
        return zero, d_query, d_key, d_weights
    indexer = _with_contiguous_key(IndexerInputs(*problem[:3]))
    scaled = (
        indexer if target_sums is None else indexer._replace(weights=indexer.weights.float() * target_sums[:, None])
    )
    # A query's scores have gradients whose magnitudes add up to 2 at most. A block indexer's always repeat bit for bit.
    sums = Accumulator(d_key, lambda: 2 * (scaled.weights.abs() * norms(indexer.query)).sum(), exact=not relu)
    losses = zero.new_empty(len(problem.query))
    # A sparse target comes in a part for each key head, and for each block of its heads.
    buffers = 2 if problem.indices is None else 4 + problem.kv.shape[1]
    words = blocks_of(padded(indexer.query.shape[1]), 32) if problem.with_gradients and relu else 0
    for rows, slots in all_slots.chunks((buffers + words) * all_slots.width, SCORE_SCRATCH):
        part, signs = problem.of_queries(rows), slots.ranges.new_empty(len(slots.ranges), words, slots.width)
        scores = _scores(indexer, rows, slots, signs if words else None, relu=relu)
        if part.index_max is None or part.index_sum is None:
            stats = {name: torch.empty_like(losses[rows]) for name in ("row_maxes", "row_sums")}
            _each_row(row_kernels.softmax_stats, scores, slots, **stats)
        else:  # the keys may be one block of those that the softmax covers
            stats = {"row_maxes": part.index_max.float().contiguous(), "row_sums": part.index_sum.float().contiguous()}
        _each_row(row_kernels.divergence, scores, slots, target=target(part, slots), losses=losses[rows], **stats)
        if problem.with_gradients:
            width = padded(indexer.key.shape[1])
            launch = _ByQueries(kernels.index_gradients, scaled, slots, Budget(2 * width, width, width, width))
            results = {"d_query": d_query[rows], "d_key": sums.sums, "unit": sums.unit, "d_weights": d_weights[rows]}
            launch.over(rows, 1, d_scores=scores, signs=signs, RELU=relu, **results)
        del scores, signs
    if target_sums is not None:
        losses = losses * target_sums + target_sums.xlogy(target_sums)
        d_weights *= target_sums[: len(d_weights), None]
    return losses.sum(), d_query, sums.result(), d_weights


class _ByQueries(Launch):
    """The launch of a kernel whose programs each own all heads of some queries."""

    def __init__(
        self, kernel: triton.JITFunction, indexer: IndexerInputs, slots: Slots, budget: Budget, **flags: int
    ) -> None:
        (_, heads, width), is_sparse = indexer.query.shape, slots.indices is not None
        heads = padded(heads) if is_sparse else triton.next_power_of_2(max(1, heads))
        budget = budget._replace(outer=(heads, heads) if is_sparse else (padded(heads), 256))
        super().__init__(kernel, budget, indexer.key.device, HEADS=heads, D=width, SPARSE=is_sparse, **flags)
        self._indexer, self._slots, self._queries = indexer, slots, self.blocks.outer // heads
        self.programs = blocks_of(len(slots.ranges), self._queries)

    def over(self, rows: slice, splits: int, **arguments: object) -> None:
        query, key, weights = self._indexer
        self(
            (self.programs, splits),
            query=query[rows].contiguous(),
            key=key,
            weights=weights[rows].contiguous(),
            **{**self._slots._asdict(), "queries": len(self._slots.ranges), **arguments},
            N=query.shape[1],
            DP=padded(query.shape[2]),
            QUERIES=self._queries,
            KEYS=self.blocks.inner,
        )


def _with_contiguous_key(indexer: IndexerInputs) -> IndexerInputs:
    return indexer._replace(key=indexer.key.contiguous())


def _scores(
    indexer: IndexerInputs, rows: slice, slots: Slots, signs: Tensor | None = None, *, relu: bool = True
) -> Tensor:
    """Return the scores `[queries, width]`, and fill `signs` if that is given. Unused slots hold anything."""
    scores = indexer.key.new_empty(len(slots.ranges), slots.width, dtype=torch.float32)
    width = padded(indexer.key.shape[1])
    launch = _ByQueries(kernels.index_scores, indexer, slots, Budget(width, width, 0), SIGNS=signs is not None)
    # A program needs enough keys to make up for loading its queries.
    launch.over(
        rows, max(1, min(PROGRAMS // launch.programs, slots.width // 2048)), scores=scores, signs=signs, RELU=relu
    )
    return scores


def _each_row(kernel: triton.JITFunction, scores: Tensor, slots: Slots, **arguments: object) -> None:
    row = {"scores": scores, "ranges": slots.ranges, "width": slots.width, "STEP": _STEP}
    launching.run(kernel.__name__, kernel, [len(scores)], row | arguments)
