"""A checkpointed layer that works on a chunk of its tokens at a time, so that backward holds one chunk's activations.

    forward    keys of all chunks, one fetch; then for each chunk: select, attend, indexer loss, rest of the layer
    backward   keys of all chunks, one fetch; then for each chunk: recompute and differentiate; then the keys' gradients

No chunk takes part in a collective, so ranks may differ in their numbers of chunks. The indexer loss trains nothing but
the indexer, so forward already computes the gradients of the indexer's weights, and backward only scales them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from longshard import kernels
from longshard.dtensor import SequenceLayout
from longshard.kernels.custom_ops.replay import Kept, keeping

from .chunk_keys import ChunkKeys, start_keys
from .patterns import KeyPattern
from .queries import IndexOperands
from .recomputing import GradientSums, capture_recompute_context, uncached_autocast
from .refetch import own_graph
from .schedule import AttentionResult
from .steps import AttentionSteps
from .visible import visible_keys


@dataclass(frozen=True, kw_only=True)
class ChunkedLayer:
    """One call of a layer, as three functions that do not mix tokens.

    Each takes a chunk's `[B, n, ...]` tensors, and then the slice of this rank's tokens that the chunk covers.
    """

    before: Callable[[Tensor, slice], Tensor]
    """Computes attention's input from the layer's input."""
    steps: Callable[[Tensor, slice], AttentionSteps]
    """Makes attention's steps from attention's input."""
    after: Callable[[Tensor, Tensor, slice], Tensor]
    """Computes the layer's output from its input and attention's output."""
    layout: SequenceLayout
    pattern: KeyPattern | None = None
    chunk_tokens: int
    topk: int | None
    """How many keys the indexer selects, if it does."""
    loss_factor: float | None
    """Roughly what backward will multiply the indexer loss by, so that half precision rounds alike, or `None`.

    `None` means that there is no indexer loss.
    """
    recomputes: bool
    """False if only the indexer trains. The input's gradient is then zero, and serves only to continue backward."""
    keeps_output: bool
    """Whether to save attention's results if they are small, so that backward does not run its kernel again."""

    def __call__(self, hidden: Tensor, topk_indices: Tensor | None, parameters: Sequence[Tensor]) -> AttentionResult:
        """Run the layer. It saves its input and the indices, and the gradients of the indexer's weights.

        Args:
            hidden: The layer's input, `[B, S, ...]`.
            topk_indices: An earlier layer's selection, as rows of the fetched keys. Without it or `topk`, attention is
                dense.
            parameters: The parameters that the three functions use, and that require a gradient.

        Returns:
            The result, the indexer loss and the selection.
        """
        output, loss, selected = _Chunked.apply(self, hidden, topk_indices, *parameters)  # type: ignore[no-untyped-call]
        return AttentionResult(output, loss, topk_indices if selected is None else selected)


class _Chunk(NamedTuple):
    rows: slice
    keys: tuple[slice, ...]
    """The fetched rows that its queries see. The kernels get only these, since some of their work grows with them."""
    ranges: Tensor
    """The queries' key ranges, counted from the first of those rows."""


def _chunks(layer: ChunkedLayer) -> Iterator[_Chunk]:
    visible = visible_keys(layer.layout, layer.pattern)
    for first in range(0, len(visible.key_ranges), layer.chunk_tokens):
        rows = slice(first, min(first + layer.chunk_tokens, len(visible.key_ranges)))
        yield _Chunk(rows, *visible.seen_by(rows))


def _shifted(indices: Tensor, by: int) -> Tensor:
    return (indices + by).masked_fill_(indices < 0, -1) if by else indices


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


def _steps_with_graph(layer: ChunkedLayer, hidden: Tensor, rows: slice) -> AttentionSteps:
    normed = layer.before(hidden[:, rows], rows)
    with own_graph():  # the steps' constructor may already use the indexer's weights
        return layer.steps(normed, rows)


def _forward(
    layer: ChunkedLayer, hidden: Tensor, indices: Tensor | None, sums: GradientSums, kept: Kept | None
) -> AttentionResult:
    """Run forward without a graph, except for the indexer's, which is differentiated into `sums`."""
    chunks, has_loss = list(_chunks(layer)), layer.loss_factor is not None
    steps = [_steps_with_graph(layer, hidden, chunk.rows) for chunk in chunks]
    topk = layer.topk if indices is None else None
    keys, index_keys = ChunkKeys(differentiable=False), ChunkKeys(differentiable=has_loss)
    start_keys(steps, visible_keys(layer.layout, layer.pattern), keys, index_keys if has_loss or topk else None)
    sums.retain(index_keys.parts())
    if topk:
        indices = hidden.new_empty(*hidden.shape[:2], 1, topk, dtype=torch.int32)

    def attend(chunk: _Chunk, steps: AttentionSteps) -> Tensor:
        queries = steps.queries()
        if has_loss or topk:
            with index_keys.graph():
                index_query, weights = steps.index_query()
            index = IndexOperands(index_query, index_keys.select_rows(chunk.keys[:1])[0], weights)
        chunk_indices = None
        if indices is not None and topk:
            chunk_indices = kernels.lightning_indexer(*index, topk=topk, key_ranges=chunk.ranges[:, :2])
            indices[:, chunk.rows] = _shifted(chunk_indices, chunk.keys[0].start)
        elif indices is not None:
            chunk_indices = _shifted(indices[:, chunk.rows], -chunk.keys[0].start)
        chunk_keys = [key.detach() for key in keys.select_rows(chunk.keys)]
        with keeping(kept):
            heads, stats = queries.attend(chunk_keys, chunk_indices, chunk.ranges, has_loss, check_indices=False)
        if layer.loss_factor is not None:
            with own_graph():
                loss = queries.indexer_loss(chunk_keys, chunk_indices, chunk.ranges, stats, index, check_indices=False)
            losses.append(loss.detach())
            d_key = sums.backward([loss], [torch.full_like(loss, layer.loss_factor)], [index.key])
            index_keys.add_gradients(chunk.keys[:1], d_key)
        return steps.output(heads)

    losses: list[Tensor] = []
    outputs = [layer.after(hidden[:, chunk.rows], attend(chunk, steps.pop(0)), chunk.rows) for chunk in chunks]
    if has_loss:
        for parts, gradients in index_keys.gradients(sums):
            sums.backward(parts, gradients)
    return AttentionResult(torch.cat(outputs, 1), torch.stack(losses).sum() if has_loss else None, indices)


def _backward(
    layer: ChunkedLayer,
    hidden: Tensor,
    indices: Tensor | None,
    d_output: Tensor,
    sums: GradientSums,
    kept: Iterator[Tensor | None] | None,
) -> Tensor:
    """Recompute and differentiate each chunk, with forward's random numbers. Only the keys' graph spans chunks."""
    chunks, d_hidden = list(_chunks(layer)), torch.zeros_like(hidden)
    inputs = [_leaf(hidden[:, chunk.rows]) for chunk in chunks]
    # With several residual streams, the graph of `before` would hold four times the layer's input.
    with torch.no_grad():
        leaves = [_leaf(layer.before(each, chunk.rows)) for each, chunk in zip(inputs, chunks, strict=True)]
    steps = [layer.steps(leaf, chunk.rows) for leaf, chunk in zip(leaves, chunks, strict=True)]
    keys = ChunkKeys(differentiable=True)
    start_keys(steps, visible_keys(layer.layout, layer.pattern), keys)
    sums.retain(keys.parts())

    def differentiate(chunk: _Chunk, steps: AttentionSteps, chunk_input: Tensor, leaf: Tensor) -> Tensor | None:
        queries, chunk_keys = steps.queries(), keys.select_rows(chunk.keys)
        chunk_indices = None if indices is None else _shifted(indices[:, chunk.rows], -chunk.keys[0].start)
        with keeping(kept):
            heads = queries.attend(chunk_keys, chunk_indices, chunk.ranges, check_indices=False)[0]
        output = layer.after(chunk_input, steps.output(heads), chunk.rows)
        del steps, queries, heads  # so that backward frees each after its last use
        d_chunk_input, d_leaf, *d_keys = sums.backward(
            [output], [d_output[:, chunk.rows]], [chunk_input, leaf, *chunk_keys]
        )
        keys.add_gradients(chunk.keys, d_keys)
        if d_chunk_input is not None:
            d_hidden[:, chunk.rows] = d_chunk_input
        return d_leaf

    d_leaves = [differentiate(chunk, steps.pop(0), *each) for chunk, *each in zip(chunks, inputs, leaves, strict=True)]
    for chunk, chunk_input, leaf, (parts, d_parts) in zip(chunks, inputs, leaves, keys.gradients(sums), strict=True):
        terms = [d_leaves.pop(0), *sums.backward(parts, d_parts, [leaf])]
        d_normed = reduce(torch.add, (term for term in terms if term is not None))
        if (
            d_chunk_input := sums.backward([layer.before(chunk_input, chunk.rows)], [d_normed], [chunk_input])[0]
        ) is not None:
            d_hidden[:, chunk.rows] += d_chunk_input
    return d_hidden


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor | None, ...]
    layer: ChunkedLayer
    shape: torch.Size
    parameters: tuple[Tensor, ...]
    recompute_context: Callable[[], AbstractContextManager[None]]


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, layer: ChunkedLayer, hidden: Tensor, earlier_indices: Tensor | None, *parameters: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        ctx.layer, ctx.shape, ctx.parameters, ctx.recompute_context = (
            layer,
            hidden.shape,
            parameters,
            capture_recompute_context(hidden),
        )
        sums, kept = GradientSums(parameters), Kept()
        with uncached_autocast(hidden.device):
            keeps = layer.keeps_output and layer.recomputes
            output, loss, indices = _forward(layer, hidden.detach(), earlier_indices, sums, kept if keeps else None)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*sums.take(), *([hidden, indices, *kept] if layer.recomputes else []))  # type: ignore[arg-type]
        return output, loss, indices if earlier_indices is None else None

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, d_output: Tensor, d_loss: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        layer, saved, count = ctx.layer, ctx.saved_tensors, len(ctx.parameters)
        sums, d_hidden = GradientSums(ctx.parameters), d_output.new_zeros(()).expand(ctx.shape)
        for number, gradient in enumerate(saved[:count]):
            if gradient is not None and d_loss is not None and layer.loss_factor:
                sums.add(number, gradient.to(d_loss.dtype) * (d_loss / layer.loss_factor))
        if layer.recomputes:
            hidden, indices, *kept = saved[count:]
            assert hidden is not None
            with ctx.recompute_context(), own_graph():
                d_hidden = _backward(layer, hidden.detach(), indices, d_output, sums, iter(kept) if kept else None)
        return None, d_hidden, None, *sums.take()
