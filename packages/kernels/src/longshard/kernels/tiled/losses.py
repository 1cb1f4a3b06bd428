"""The two indexer losses.

A loss is a scalar, so its gradients are known up to a factor while its tile is still at hand. Forward computes them,
and backward only scales them: attention's probabilities are not computed again, and none of its inputs is kept.
"""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..backend import wide_dtype
from .dense import block_logits, by_key_head, key_heads_first, reciprocal
from .tiles import Scratch, Table, exp_, gathered_tiles, range_tiles, scaled_query

Results = tuple[Tensor, Tensor, Tensor, Tensor]
"""The loss, and its gradients for the index query, the index key and the weights (without rows, if not asked for)."""


@torch.library.custom_op("longshard::sparse_indexer_loss", mutates_args=())
def sparse_loss(
    index_query: Tensor,
    index_key: Tensor,
    weights: Tensor,
    with_gradients: bool,
    query: Tensor,
    query_rope: Tensor,
    table: Tensor,
    indices: Tensor,
    scale: float,
) -> Results:
    loss, d_query, d_key, d_weights = _blank_results(index_query, index_key, weights, with_gradients)
    rows, index_rows = Table(table[:, 0]), Table(index_key)
    d_rows, losses = torch.zeros_like(index_rows.values), loss.new_zeros(len(query))
    logits_buffer = Scratch(rows.values)
    for tile in gathered_tiles(indices, table.shape[2] + index_key.shape[1], query.shape[1] + index_query.shape[1]):
        attention_heads = scaled_query(query, query_rope, tile.rows, scale)
        logits = logits_buffer(*attention_heads.shape[:2], tile.slots.shape[1])
        beta = tile.write_bias(logits)
        for slots, some_heads, some_logits in tile.pieces(attention_heads, logits):
            some_logits.baddbmm_(some_heads, rows.gather(slots).mT, beta=beta)
        target = tile.zero_unused_(logits.softmax(2).mean(1, keepdim=True)).to(loss.dtype)

        scores = torch.empty_like(target)
        tile.write_bias(scores)
        index_side = (index_query[tile.rows].to(loss.dtype), weights[tile.rows, :, None].to(loss.dtype))
        pieces = tile.pieces(
            *index_side, target, scores, *((d_query[tile.rows], d_weights[tile.rows]) * with_gradients)
        )
        for slots, heads, head_weights, some_target, some_scores, *gradients in pieces:
            keys = index_rows.gather(slots)
            products = torch.bmm(heads, keys.mT).relu_()
            some_scores.baddbmm_(head_weights.mT, products, beta=beta)
            if gradients:
                # A query without keys has a uniform softmax and no target, but all its products are zero.
                gradients[1][:], d_products = _through_relu(products, some_scores.softmax(2).sub_(some_target))
                torch.bmm(d_products, keys, out=gradients[0]).mul_(head_weights)
                d_keys = torch.bmm(d_products.mT, heads * head_weights, out=keys)
                d_rows.index_add_(0, slots.view(-1), d_keys.flatten(0, 1))
        losses[tile.rows] = _divergence(target, scores.log_softmax(2))
    return losses.sum(), d_query, d_key.copy_(d_rows[1 : 1 + len(d_key)]), d_weights


@torch.library.custom_op("longshard::dense_indexer_loss", mutates_args=())
def dense_loss(
    index_query: Tensor,
    index_key: Tensor,
    weights: Tensor,
    with_gradients: bool,
    query: Tensor,
    query_rope: Tensor,
    table: Tensor,
    ranges: Tensor,
    scale: float,
    tops: Tensor,
    totals: Tensor,
    index_tops: Tensor,
    index_totals: Tensor,
) -> Results:
    loss, d_query, d_key, d_weights = _blank_results(index_query, index_key, weights, with_gradients)
    table, index_key = key_heads_first(table), index_key.to(loss.dtype)
    count, groups, losses = query.shape[1], len(table), loss.new_zeros(len(query))
    logits_buffer, products_buffer = Scratch(table), Scratch(loss)
    for tile in range_tiles(ranges, max(count // groups, index_query.shape[1]), table):
        attention_heads = by_key_head(scaled_query(query, query_rope, tile.rows, scale), groups)
        top = by_key_head(tops[tile.rows, :, None], groups)
        queries = len(tile.ranges)
        shares = (reciprocal(totals[tile.rows]).to(table.dtype) / count).view(queries, groups, 1, -1).transpose(0, 1)
        heads, head_weights = index_query[tile.rows].to(loss.dtype), weights[tile.rows, :, None].to(loss.dtype)
        weighted_heads = (heads * head_weights).flatten(0, 1)
        index_top, index_log_total = (
            index_tops[tile.rows, None, None],
            index_totals[tile.rows, None, None].clamp_min(1).log(),
        )
        for block, bias in tile.blocks(table):
            logits = block_logits(attention_heads, table[:, block], bias, logits_buffer)
            target = (shares @ exp_(logits.sub_(top)).unflatten(1, (queries, -1))).sum(0).to(loss.dtype)
            products = products_buffer(*heads.shape[:2], target.shape[2])
            torch.mm(heads.flatten(0, 1), index_key[block].T, out=products.flatten(0, 1))
            log_predicted = torch.bmm(head_weights.mT, products.relu_()).sub_(index_top).sub_(index_log_total)
            losses[tile.rows] += _divergence(target, log_predicted)
            if with_gradients:
                d_scores = exp_(log_predicted if bias is None else log_predicted.add_(bias[:, None])).sub_(target)
                d_head_weights, d_products = _through_relu(products, d_scores)
                d_weights[tile.rows] += d_head_weights
                d_query[tile.rows].flatten(0, 1).addmm_(d_products.flatten(0, 1), index_key[block])
                d_key[block].addmm_(d_products.flatten(0, 1).T, weighted_heads)
        if with_gradients:
            d_query[tile.rows] *= head_weights
    return losses.sum(), d_query, d_key, d_weights


def _divergence(target: Tensor, log_predicted: Tensor) -> Tensor:
    """Per query, from two `[queries, 1, keys]`."""
    log_target = target.clamp_min(torch.finfo(target.dtype).tiny).log_()
    return log_target.sub_(log_predicted).mul_(target).sum((1, 2))


def _through_relu(products: Tensor, d_scores: Tensor) -> tuple[Tensor, Tensor]:
    """The head weights' gradient, and that of `query . key` short of those weights. Overwrites `products`."""
    d_weights = torch.bmm(d_scores, products.mT)[:, 0]
    return d_weights, products.sign_().mul_(d_scores)


def _blank_results(
    index_query: Tensor, index_key: Tensor, weights: Tensor, with_gradients: bool, *_: object
) -> Results:
    # Wide until backward has scaled them: under loss scaling, fp16 would lose the small ones first.
    loss = index_query.new_zeros((), dtype=wide_dtype(index_query))
    d_query, d_key, d_weights = (
        loss.new_zeros(t.shape[0] if with_gradients else 0, *t.shape[1:]) for t in (index_query, index_key, weights)
    )
    return loss, d_query, d_key, d_weights


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]


def _save(ctx: _Context, inputs: tuple[object, ...], output: Results) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:])


def _scale(ctx: _Context, d_loss: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():  # create_graph=True
        raise NotImplementedError('The indexer losses have second derivatives only with backend="reference".')
    gradients = [None if d_loss is None else d_loss * gradient for gradient in ctx.saved_tensors]
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


for _operator in (sparse_loss, dense_loss):
    _operator.register_fake(_blank_results)
    _operator.register_autograd(_scale, setup_context=_save)
