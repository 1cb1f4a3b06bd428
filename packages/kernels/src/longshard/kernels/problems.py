"""What a built-in backend's kernels take and return. `custom_ops` makes differentiable operators of such kernels."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backend import accumulation_dtype
from .ranges import KeyBlock

AttentionGradients = tuple[Tensor, Tensor, Tensor]
"""The gradients of the query, the rope query and `kv`."""


class ForwardResults(NamedTuple):
    """What attention's forward kernel writes, and its backward kernel reads."""

    output: Tensor  # [S, N, V]
    row_max: Tensor  # [S, N]
    row_sum: Tensor  # [S, N]
    residual: Tensor
    """The rounding error of a dense output in half precision. In other calls it has width 0.

    Backward subtracts `d_output . output` from numbers that are close to it if the values share a mean. Computed from
    the rounded output alone, the query's gradient could be off by a quarter. The sparse kernels avoid this by using the
    probabilities instead.
    """
    target: Tensor
    """`[S, topk]`: each slot's probability, averaged over the heads, or 0 if unused. Its width is 0 if unwanted."""

    def of_queries(self, rows: slice) -> "ForwardResults":
        """Return views of these queries' results."""
        return ForwardResults(*(tensor[rows] for tensor in self))

    def store(self, rows: slice, exact: Tensor) -> None:
        """Downcast these queries' output, and write it with its residual."""
        self.output[rows] = exact
        if self.residual.shape[2]:
            self.residual[rows] = exact - self.output[rows]

    def exact(self, rows: slice) -> Tensor:
        """Return these queries' output as it was before the downcast."""
        output = self.output[rows].to(self.row_max.dtype)
        return output + self.residual[rows] if self.residual.shape[2] else output


def allocate_forward_results(query: Tensor, value_width: int, *, sparse: bool, target_width: int = 0) -> ForwardResults:
    """Allocate uninitialised results for a query `[S, N, D]`."""
    row_max = query.new_empty(query.shape[:2], dtype=accumulation_dtype(query))
    residual = query.new_empty(*row_max.shape, 0 if sparse or query.itemsize > 2 else value_width)
    output, target = query.new_empty(*row_max.shape, value_width), row_max.new_empty(len(query), target_width)
    return ForwardResults(output, row_max, torch.empty_like(row_max), residual, target)


class Problem(NamedTuple):
    """The inputs of one call of an attention kernel."""

    query: Tensor
    query_rope: Tensor
    kv: Tensor
    """`[T, G, D + R (+ V)]`: the key, the rope key and, unless it is the key, the value."""
    value_columns: slice
    """The columns of `kv` that hold the value."""
    indices_or_ranges: Tensor
    """The indices `[S, topk]` of a sparse call, or the ranges `[S, 2]` of a dense one."""
    scale: float
    with_target: bool = False
    """Whether a sparse forward fills `ForwardResults.target`."""
    ranges: Tensor | None = None
    """The ranges of a sparse call, if the backend asked for them."""
    is_block: bool = False
    """Whether the queries may also see keys outside `kv`, which backward's statistics and output then include."""

    def allocate_results(self, *, sparse: bool) -> ForwardResults:
        """Allocate forward's results, uninitialised."""
        target_width = self.indices_or_ranges.shape[1] if self.with_target else 0
        return allocate_forward_results(
            self.query, self.value_columns.stop - self.value_columns.start, sparse=sparse, target_width=target_width
        )

    def allocate_gradients(self) -> AttentionGradients:
        """Allocate backward's results, uninitialised."""
        d_query, d_query_rope, d_kv = (t.new_empty(t.shape) for t in (self.query, self.query_rope, self.kv))
        return d_query, d_query_rope, d_kv


Forward = Callable[[Problem], ForwardResults]
Backward = Callable[[Problem, Tensor, Tensor | None, ForwardResults], AttentionGradients]
"""A function that takes the problem, `d_output`, `d_lse` and forward's results, and returns the gradients.

`d_lse` `[S, N]` is the gradient of the log-sum-exp, if it has one: `d_logits = P * (dP - delta + d_lse)`.

A sparse backward never reads the output. If the output's width is not 0, backward must recompute the output into it,
unless the backend's `Kernels` set `keeps_output`.
"""


class Passes(NamedTuple):
    """The two passes of one attention kernel."""

    forward: Forward
    backward: Backward


PassesFor = Callable[[Tensor], Passes]
"""A function that takes key ranges, and returns the passes for a sparse problem whose indices lie within them."""


LossResults = tuple[Tensor, Tensor, Tensor, Tensor]
"""The loss, and the gradients of the index query, the index key and the weights. Unwanted gradients have no rows."""


class LossProblem(NamedTuple):
    """The inputs of one call of a loss kernel. It is sparse if it has `indices`."""

    index_query: Tensor
    index_key: Tensor
    weights: Tensor
    with_gradients: bool
    query: Tensor
    query_rope: Tensor
    kv: Tensor
    """The key and the rope key, side by side."""
    scale: float
    ranges: Tensor | None
    indices: Tensor | None
    row_max: Tensor
    row_sum: Tensor
    index_max: Tensor | None
    index_sum: Tensor | None
    expansion: Tensor | None
    """The key expansion, if `kv` holds a latent."""
    head_weights: Tensor | None = None
    """`[S, N]`: each head's share of the target, in place of 1 / N. Each row sums to 1."""
    target: Tensor | None = None
    """`[S, slots]`, from sparse attention or of pools. With it, attention's inputs are not read: `kv` has width 0."""
    pool_ranges: Tensor | None = None
    pool_size: int = 0
    """These two are a `PoolInputs`, if the index key has a row for each pool."""

    def of_queries(self, rows: slice) -> "LossProblem":
        """Return the problem for some of the queries, without the expansion."""
        whole = ("index_key", "kv", "expansion")
        tensors = {name: t for name, t in self._asdict().items() if isinstance(t, Tensor) and name not in whole}
        parts: dict[str, Any] = {name: tensor[rows] for name, tensor in tensors.items()}
        return self._replace(**parts, expansion=None)

    def allocate_results(self) -> LossResults:
        """Allocate the loss and its gradients, filled with zeros."""
        # They stay in fp32 until backward has scaled them. In fp16, small gradients would vanish before loss scaling.
        loss = self.index_query.new_zeros((), dtype=accumulation_dtype(self.index_query))
        d_query, d_key, d_weights = (
            loss.new_zeros(t.shape[0] if self.with_gradients else 0, *t.shape[1:])
            for t in (self.index_query, self.index_key, self.weights)
        )
        return loss, d_query, d_key, d_weights


class Kernels(NamedTuple):
    """A backend's plain functions for sparse attention, or for dense."""

    forward: Forward
    backward: Backward
    loss: Callable[[LossProblem], LossResults]
    keeps_output: bool = False
    """Whether the sparse latent form must save forward's output, because this backward does not recompute it."""
    needs_ranges: bool = False
    """Whether the sparse kernels must be given the key ranges beside the indices."""

    @property
    def passes(self) -> Passes:
        """Attention's two functions."""
        return Passes(self.forward, self.backward)


def sum_over_blocks(
    problem: LossProblem, blocks: Iterable[KeyBlock], compute: Callable[[LossProblem], LossResults]
) -> LossResults:
    """Compute a dense loss one block of keys at a time. With both softmaxes' statistics, the blocks are independent."""
    loss, d_query, d_key, d_weights = problem.allocate_results()
    for keys, rows, ranges in blocks:
        piece = problem.of_queries(rows)._replace(kv=problem.kv[keys], index_key=problem.index_key[keys], ranges=ranges)
        part, d_part, d_key[keys], d_part_weights = compute(piece)
        loss += part
        d_query[rows].add_(d_part)
        d_weights[rows].add_(d_part_weights)
        del d_part  # before the next block's is allocated
    return loss, d_query, d_key, d_weights


def divergence(target: Tensor, log_predicted: Tensor) -> Tensor:
    """Compute `KL(target || predicted)` over the last dimension. `log_predicted` must be finite everywhere."""
    log_target = target.clamp_min(torch.finfo(target.dtype).tiny).log_()
    return log_target.sub_(log_predicted).mul_(target).sum(-1)
