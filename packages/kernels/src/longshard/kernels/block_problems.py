"""What a built-in backend's block kernels take and return. `custom_ops/blocks.py` makes operators of such kernels.

`indices` is `[S, G, K]`, int32 or int64: the first key rows of the selected blocks, ascending, then -1. `ranges` is
`[S, 2]`, on the host or on the device. A block ends with its query's range at the latest. Blocks of queries whose
ranges start at different keys may overlap.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import BlockBudget, BlockIndexerInputs, IndexerInputs, accumulation_dtype
from .problems import ForwardResults, LossProblem, LossResults, allocate_forward_results

BlockGradients = tuple[Tensor, Tensor, Tensor]
"""The gradients of the query, the key and the value: contiguous, and in the inputs' dtype."""
BlockLossResults = tuple[Tensor, Tensor, Tensor]
"""The loss, and the gradients of the index query and the index key. Unwanted gradients have no rows."""


class BlockProblem(NamedTuple):
    """The inputs of one call of a block attention kernel."""

    query: Tensor  # [S, N, D]
    key: Tensor  # [T, G, D]
    value: Tensor  # [T, G, V]
    indices: Tensor
    ranges: Tensor
    scale: float
    block_size: int

    def allocate_results(self) -> ForwardResults:
        """Allocate forward's results, uninitialised. As in dense attention, half precision has a residual."""
        return allocate_forward_results(self.query, self.value.shape[2], sparse=False)

    def allocate_gradients(self) -> BlockGradients:
        """Allocate backward's results, uninitialised."""
        d_query, d_key, d_value = (t.new_empty(t.shape) for t in (self.query, self.key, self.value))
        return d_query, d_key, d_value


class BlockLossProblem(NamedTuple):
    """The inputs of one call of a block loss kernel."""

    index_query: Tensor  # [S, G, E]
    index_key: Tensor  # [T, E]
    with_gradients: bool
    query: Tensor  # [S, N, D]
    key: Tensor  # [T, G, D]
    indices: Tensor | None
    """`None` in the warm-up, which `BlockKernels.loss` never sees."""
    ranges: Tensor
    row_max: Tensor  # [S, N]
    row_sum: Tensor  # [S, N]
    scale: float
    block_size: int

    def allocate_results(self) -> BlockLossResults:
        """Allocate the loss and its gradients, filled with zeros, in fp32 or wider."""
        loss = self.index_query.new_zeros((), dtype=accumulation_dtype(self.index_query))
        d_query, d_key = (
            loss.new_zeros(t.shape[0] if self.with_gradients else 0, *t.shape[1:])
            for t in (self.index_query, self.index_key)
        )
        return loss, d_query, d_key

    def heads_of(self, key_head: int) -> slice:
        """Return the query heads that read a key head."""
        heads = self.query.shape[1] // self.key.shape[1]
        return slice(key_head * heads, (key_head + 1) * heads)

    def of_key_head(self, key_head: int) -> LossProblem:
        """Return one key head's loss as that of a token indexer with one head, of weight 1, over the key ranges."""
        heads, own = self.heads_of(key_head), slice(key_head, key_head + 1)
        query = self.query[:, heads].contiguous()
        return LossProblem(
            index_query=self.index_query[:, own].contiguous(),
            index_key=self.index_key,
            weights=self.index_query.new_ones(len(query), 1),
            with_gradients=self.with_gradients,
            query=query,
            query_rope=query.new_empty(*query.shape[:2], 0),
            kv=self.key[:, own].contiguous(),
            scale=self.scale,
            ranges=self.ranges,
            indices=None,
            row_max=self.row_max[:, heads].contiguous(),
            row_sum=self.row_sum[:, heads].contiguous(),
            index_max=None,
            index_sum=None,
            expansion=None,
        )


class BlockKernels(NamedTuple):
    """A backend's plain functions for blocks."""

    select: Callable[[BlockIndexerInputs, Tensor, BlockBudget, Tensor], None]
    """It takes the indexer's inputs, the ranges and the budget, and fills int32 `[S, G, K]` that start as -1."""
    forward: Callable[[BlockProblem], ForwardResults]
    backward: Callable[[BlockProblem, Tensor, ForwardResults], BlockGradients]
    """It takes the problem, `d_output` and forward's results."""
    loss: Callable[[BlockLossProblem], BlockLossResults]
    """The loss over the selected blocks and its gradients, **summed** over the queries and the key heads."""
    linear_stats: Callable[[IndexerInputs, Tensor, Tensor, Tensor], None]
    """The backend's kernel of the token indexer's softmax statistics, with the ReLU switched off."""
    linear_loss: Callable[[LossProblem], LossResults]
    """The backend's dense loss kernel, with the ReLU switched off. The weights' gradient is not read."""


def warm_up_loss(kernels: BlockKernels, problem: BlockLossProblem) -> BlockLossResults:
    """Sum the loss over all visible keys, one key head at a time, on the token indexer's kernels."""
    loss, d_query, d_key = problem.allocate_results()
    for key_head in range(problem.key.shape[1]):
        part = problem.of_key_head(key_head)
        index_max, index_sum = (torch.zeros(len(part.query), dtype=loss.dtype, device=loss.device) for _ in range(2))
        indexer = IndexerInputs(part.index_query, part.index_key, part.weights)
        kernels.linear_stats(indexer, problem.ranges, index_max, index_sum)
        own, d_own_query, d_own_key, _ = kernels.linear_loss(part._replace(index_max=index_max, index_sum=index_sum))
        loss += own
        d_query[:, key_head] = d_own_query[:, 0]
        d_key += d_own_key
    return loss, d_query, d_key
