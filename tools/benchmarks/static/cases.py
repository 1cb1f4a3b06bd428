"""The calls that are compiled: a model's real widths in bf16, on meta tensors, through the public operators."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from longshard import kernels
from longshard.kernels.custom_ops.attention import AttentionCall
from longshard.kernels.triton import masked
from tests.support import windowed_inputs as v4
from tests.support.block_sizes import BlockSize, sized_block_inputs
from tests.support.dsa_inputs import SCALE, Size, latent_layer

QUERIES, KEYS = 2**14, 2**17


class Case(NamedTuple):
    name: str
    useful: int
    """The operations that it needs by the usual count, in which a backward computes the logits or scores once more."""
    call: Callable[[], object]
    keys: int = KEYS
    """How many keys a query sees."""


def operators(size: Size) -> Iterator[Case]:
    """Every query sees all keys, so that no tile is masked."""
    score, sparse_pairs, dense_pairs = 2 * size.index_heads * size.index_width, QUERIES * size.topk, QUERIES * KEYS
    x, ranges = _inputs(size, KEYS), torch.tensor([0, KEYS]).repeat(QUERIES, 1)
    options = {"key_ranges": ranges, "backend": "triton"}
    index, rope = (x["query_index"], x["key_index"], x["weights"]), (x["query_rope"], x["key_rope"])
    select = partial(kernels.lightning_indexer, *index, topk=size.topk, **options)
    yield Case("scoring", dense_pairs * score, select)

    logit, weighted_sum = 2 * size.heads * (size.latent + size.rope), 2 * size.heads * size.latent
    indices, query, key = select(), _meta_tensor(QUERIES, size.heads, size.latent), x["key"]
    attend = partial(kernels.sparse_attention, query, key, key, indices, *rope, scale=SCALE, **options)
    output, *stats = attend()
    yield Case("sparse forward", sparse_pairs * (logit + weighted_sum), attend)
    yield Case("sparse backward", sparse_pairs * (3 * logit + 2 * weighted_sum), _backward(output, query, key, *rope))
    loss = partial(kernels.sparse_indexer_loss, query, key, *index, indices, *stats, *rope, scale=SCALE, **options)
    yield Case("sparse loss", sparse_pairs * (logit + 3 * score), loss)

    # As training calls them.
    inputs, sparse = (x["query"], key, x["to_key"], x["to_value"], *rope), {"scale": SCALE, "topk_indices": indices}
    attend = partial(kernels.latent_attention, *inputs, return_target=True, **sparse, **options)
    output, *stats, target = attend()
    yield Case("sparse forward, latent, with the target", sparse_pairs * (logit + weighted_sum), attend)
    yield Case("sparse backward, latent", sparse_pairs * (3 * logit + 2 * weighted_sum), _backward(output, *inputs))
    loss = partial(kernels.latent_indexer_loss, *inputs[:3], *index, *stats, *rope, target=target, **sparse, **options)
    yield Case("sparse loss, from that target", sparse_pairs * 3 * score, loss)

    logit, weighted_sum = 2 * size.heads * (size.nope + size.rope), 2 * size.heads * size.value
    key, key_rope, value = (_meta_tensor(KEYS, size.heads, width) for width in (size.nope, size.rope, size.value))
    query, rope = x["query"], (x["query_rope"], key_rope)
    attend = partial(kernels.dense_attention, query, key, value, *rope, scale=SCALE, **options)
    output, *stats = attend()
    yield Case("dense forward", dense_pairs * (logit + weighted_sum), attend)
    yield Case(
        "dense backward", dense_pairs * (3 * logit + 2 * weighted_sum), _backward(output, query, key, value, *rope)
    )
    # Short documents run these kernels on far fewer keys. Their loops are the same.
    problem = AttentionCall(query, rope[0], key, key_rope, value, indices[:, 0], SCALE).problem()
    passes = masked.passes(ranges)
    results = passes.forward(problem)
    yield Case("dense forward, under a mask", dense_pairs * (logit + weighted_sum), partial(passes.forward, problem))
    backward = partial(passes.backward, problem, results.output, None, results)
    yield Case("dense backward, under a mask", dense_pairs * (3 * logit + 2 * weighted_sum), backward)
    index_stats = kernels.indexer_softmax_stats(*index, **options)
    loss = partial(kernels.dense_indexer_loss, query, key, *index, *stats, *index_stats, SCALE, *rope, **options)
    yield Case("dense loss", dense_pairs * (logit + 3 * score), loss)


def windowed_operators() -> Iterator[Case]:
    """DeepSeek-V4-Flash's layers, as training calls them."""
    logit, score = 2 * v4.HEADS * v4.WIDTH, 2 * v4.INDEX_HEADS * v4.INDEX_WIDTH
    csa, hca = (v4.WindowedLayer.of(QUERIES, KEYS, rate, torch.bfloat16, "meta") for rate in (4, 128))
    for layer in (csa, hca):
        layer.ranges[:, 1] = layer.ranges[-1, 1]
    entries = KEYS // 4
    yield Case("scoring", QUERIES * entries * score, csa.select, entries)
    for kind, name, layer, indices, keys in (
        ("sparse", "CSA", csa, csa.select(), v4.TOPK),
        ("sparse", "HCA", hca, None, KEYS // 128),
        ("dense", "CSA on all entries", csa, None, entries),
    ):
        attend, pairs = partial(layer.attend, indices, layer is csa), QUERIES * (keys + v4.WINDOW)
        (output, stats), seen = attend(), keys + v4.WINDOW + 1
        if kind == "dense":  # the window's launches are the same kernels, and see too few keys to count
            call = partial(kernels.dense_attention, layer.queries.query, layer.table, layer.table, return_lse=True)
            attend, pairs, seen = partial(call, scale=SCALE, key_ranges=layer.ranges[:, :2]), QUERIES * keys, keys
            output = attend()[0]
        yield Case(f"{kind} forward, {name}", pairs * 2 * logit, attend, seen)
        yield Case(
            f"{kind} backward, {name}", pairs * 5 * logit, _backward(output, layer.queries.query, layer.table), seen
        )
        if layer is csa:
            useful = QUERIES * keys * (3 * score + logit * (kind == "dense"))
            yield Case(f"{kind} loss, {name}", useful, partial(layer.loss, indices, stats), keys)


def block_operators(size: BlockSize) -> Iterator[Case]:
    """Every query sees all keys, and so has all its blocks."""
    logit, score = 2 * size.heads * size.width, 2 * size.key_heads * size.width
    query, key, value, *index = sized_block_inputs(size, QUERIES, KEYS, device="meta").values()
    ranges, pairs = torch.tensor([0, KEYS]).repeat(QUERIES, 1), QUERIES * size.blocks * size.block_size
    options = {"block_size": size.block_size, "key_ranges": ranges, "backend": "triton"}
    select = partial(kernels.block_indexer, *index, blocks=size.blocks, **options)
    yield Case("block scoring", QUERIES * KEYS * score, select)

    indices, options = select(), options | {"scale": SCALE, "check_indices": False}
    attend = partial(kernels.block_attention, query, key, value, indices, **options)
    output, *stats = attend()
    yield Case("block forward", pairs * 2 * logit, attend)
    yield Case("block backward", pairs * 5 * logit, _backward(output, query, key, value))
    loss = partial(kernels.block_indexer_loss, query, key, *index)
    yield Case("block loss", pairs * (logit + 3 * score), partial(loss, indices, *stats, **options))
    # The warm-up takes a few thousand keys at a time, so more keys would only repeat the same launches.
    keys, options = 4096, options | {"key_ranges": ranges.clamp_max(4096)}
    warm_up = partial(loss, None, *stats, **options)
    yield Case("block loss of the warm-up", QUERIES * keys * (logit + 3 * score), warm_up, keys)


def selection(size: Size, keys: int) -> None:
    x = _inputs(size, keys)
    index = (x["query_index"], x["key_index"], x["weights"])
    kernels.lightning_indexer(*index, topk=size.topk, key_ranges=_causal(keys), backend="triton")


def dense_layer(size: Size) -> None:
    """Attention and the indexer's loss, forward and backward."""
    x = _inputs(size, KEYS)
    results = latent_layer(kernels, x, key_ranges=_causal(KEYS), backend="triton")
    outputs = [results["output"], results["loss"]]
    torch.autograd.grad(outputs, list(x.values()), [torch.empty_like(output) for output in outputs])


def _inputs(size: Size, keys: int) -> dict[str, Tensor]:
    return {
        "query": _meta_tensor(QUERIES, size.heads, size.nope),
        "query_rope": _meta_tensor(QUERIES, size.heads, size.rope),
        "key": _meta_tensor(keys, 1, size.latent),
        "key_rope": _meta_tensor(keys, 1, size.rope),
        "to_key": _meta_tensor(size.latent, size.heads, size.nope),
        "to_value": _meta_tensor(size.latent, size.heads, size.value),
        "query_index": _meta_tensor(QUERIES, size.index_heads, size.index_width),
        "key_index": _meta_tensor(keys, 1, size.index_width),
        "weights": _meta_tensor(QUERIES, size.index_heads, dtype=torch.float32),
    }


def _meta_tensor(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def _causal(keys: int) -> Tensor:
    """The ranges of a document's last queries."""
    ends = torch.arange(keys - QUERIES, keys) + 1
    return torch.stack([torch.zeros_like(ends), ends], 1)


def _backward(output: Tensor, *inputs: Tensor) -> Callable[[], object]:
    return partial(torch.autograd.grad, output, inputs, torch.empty_like(output))
