"""Random operator inputs, and one pass through all six operators."""

from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch

SCALE = 0.3


def random_inputs(queries, keys=None, *, batch=(2,), heads=6, key_heads=1, rope=4, value=None, dtype=torch.float64):
    keys = queries if keys is None else keys
    shapes = {
        "query": (queries, heads, 10),
        "key": (keys, key_heads, 10),
        "query_index": (queries, 5, 7),
        "key_index": (keys, 1, 7),
        "weights": (queries, 5),
    }
    if rope:
        shapes |= {"query_rope": (queries, heads, rope), "key_rope": (keys, key_heads, rope)}
    if value:
        shapes["value"] = (keys, key_heads, value)
    generator = torch.Generator().manual_seed(queries)
    return {name: torch.randn(*batch, *shape, generator=generator).to(dtype) for name, shape in shapes.items()}


class Size(NamedTuple):
    heads: int
    latent: int
    rope: int
    nope: int
    value: int
    index_heads: int
    index_width: int
    topk: int
    key_heads: int = 0
    """Of a grouped-query model, which has no latent."""


FULL_SIZES = {
    "deepseek": Size(128, 512, 64, 128, 128, 64, 128, 2048),
    "glm": Size(64, 512, 64, 192, 256, 32, 128, 2048),
}
GROUPED_SIZES = {
    "qwen3": Size(32, 0, 0, 128, 128, 8, 128, 2048, key_heads=8),
    "smollm2": Size(9, 0, 0, 64, 64, 4, 64, 256, key_heads=3),
}
SIZES = FULL_SIZES | GROUPED_SIZES
PRESET_SIZE = Size(4, 32, 16, 16, 32, 4, 32, 64)


def sized_inputs(size, queries, keys, dtype, *, expanded=False, device="cpu"):
    """TND inputs of a real model's widths, absorbed or with a key head for each head. Logits and scores are near 1."""
    expanded = expanded or size.key_heads
    groups, width = (size.key_heads or size.heads, size.nope) if expanded else (1, size.latent)
    shapes = {
        "query": (queries, size.heads, width),
        "key": (keys, groups, width),
        "query_rope": (queries, size.heads, size.rope),
        "key_rope": (keys, groups, size.rope),
        "query_index": (queries, size.index_heads, size.index_width),
        "key_index": (keys, 1, size.index_width),
        "weights": (queries, size.index_heads),
    } | ({"value": (keys, groups, size.value)} if expanded else {})
    spreads = dict.fromkeys(["query", "query_rope"], width**-0.5 / SCALE)
    spreads["weights"] = (size.index_heads * size.index_width) ** -0.5
    generator = torch.Generator("cuda" if device == "cuda" else "cpu").manual_seed(0)
    draw = partial(torch.randn, generator=generator, device=generator.device)
    return {name: (spreads.get(name, 1) * draw(shape)).to(device, dtype) for name, shape in shapes.items()}


def leaves(tensors, dtype=None):
    return {name: tensor.detach().to(dtype).clone().requires_grad_() for name, tensor in tensors.items()}


def dsa_layer(operators, tensors, *, topk=None, key_ranges=None, **options):
    """The sparse operators, or the dense ones without `topk`. Returns every result by name."""
    x = SimpleNamespace(**({"value": tensors["key"], "query_rope": None, "key_rope": None} | tensors))
    index, rope = (x.query_index, x.key_index, x.weights), (x.query_rope, x.key_rope)
    ranged = {"key_ranges": key_ranges, **options}
    if topk:
        indices = operators.lightning_indexer(*index, topk=topk, **ranged)
        output, *stats = operators.sparse_attention(x.query, x.key, x.value, indices, *rope, scale=SCALE, **ranged)
        loss = operators.sparse_indexer_loss(x.query, x.key, *index, indices, *stats, *rope, scale=SCALE, **ranged)
        others = {"indices": indices}
    else:
        output, *stats = operators.dense_attention(x.query, x.key, x.value, *rope, scale=SCALE, **ranged)
        index_stats = operators.indexer_softmax_stats(*index, **ranged)
        loss = operators.dense_indexer_loss(x.query, x.key, *index, *stats, *index_stats, SCALE, *rope, **ranged)
        others = {"index_max": index_stats[0], "index_sum": index_stats[1]}
    return {"output": output, "max": stats[0], "sum": stats[1], "loss": loss, **others}


def with_gradients(results, tensors):
    """`results`, and the gradients of a loss that depends on every output value."""
    total = results["output"].double().sin().sum() + 0.7 * results["loss"]
    gradients = torch.autograd.grad(total, list(tensors.values()))
    return results | {f"d_{name}": gradient for name, gradient in zip(tensors, gradients, strict=True)}


def latent_inputs(queries, keys=None, *, rank=40, dtype=torch.float64, **options):
    """`key` is the latent."""
    x = random_inputs(queries, keys, dtype=dtype, **options)
    generator, heads = torch.Generator().manual_seed(rank), x["query"].shape[-2]
    shapes = {"key": (*x["key"].shape[:-1], rank), "to_key": (rank, heads, 10), "to_value": (rank, heads, 8)}
    spreads = dict.fromkeys(["to_key", "to_value"], rank**-0.5)
    return x | {
        n: (spreads.get(n, 1) * torch.randn(shape, generator=generator)).to(dtype) for n, shape in shapes.items()
    }


def latent_layer(operators, tensors, *, topk=None, **options):
    """As `dsa_layer`, on the latent operators."""
    x = SimpleNamespace(**({"query_rope": None, "key_rope": None} | tensors))
    index, rope, first = (x.query_index, x.key_index, x.weights), (x.query_rope, x.key_rope), (x.query, x.key, x.to_key)
    others = {"indices": operators.lightning_indexer(*index, topk=topk, **options)} if topk else {}
    options |= {"scale": SCALE, "topk_indices": others.get("indices")}
    output, *stats = operators.latent_attention(*first, x.to_value, *rope, **options)
    loss = operators.latent_indexer_loss(*first, *index, *stats, *rope, **options)
    return {"output": output, "max": stats[0], "sum": stats[1], "loss": loss, **others}


def attention_inputs(tensors):
    """The tensors without those of the indexer."""
    return {name: tensor for name, tensor in tensors.items() if name not in ("query_index", "key_index", "weights")}


def attention_layer(operators, tensors, *, topk_indices=None, return_lse=True, **options):
    """Attention alone, plain or latent, with a loss on the log-sum-exp, and the target if it is sparse."""
    x = SimpleNamespace(**({"value": tensors["key"], "query_rope": None, "key_rope": None} | tensors))
    options |= {"query_rope": x.query_rope, "key_rope": x.key_rope, "scale": SCALE, "return_lse": return_lse}
    if topk_indices is not None:
        options |= {"topk_indices": topk_indices.to(x.query.device), "return_target": True}
    if "to_key" in tensors:
        output, *others = operators.latent_attention(x.query, x.key, x.to_key, x.to_value, **options)
    else:
        attend = operators.dense_attention if topk_indices is None else operators.sparse_attention
        output, *others = attend(x.query, x.key, x.value, **options)
    results = {"output": output, "max": others.pop(0), "sum": others.pop(0)}
    results["loss"] = others.pop(0).sigmoid().sum() if return_lse else results["sum"].new_zeros(())
    return results | ({"target": others.pop()} if others else {})


def runs(*triples):
    """The ranges of runs of queries, each given by its document's start and its first and last end."""
    return torch.tensor([(start, end) for start, first, last in triples for end in range(first, last + 1)])


_ENDS = torch.arange(40, 70)
RANGES = {
    "documents": runs((0, 1, 5), (5, 6, 6), (6, 7, 70)),
    "a rank's segments": runs((0, 3, 9), (0, 41, 47), (50, 51, 53), (50, 68, 70)),
    "a window": torch.stack([(_ENDS - 45).clamp_min(0), _ENDS], 1),
    "a narrow window": torch.stack([_ENDS - 7, _ENDS], 1),
    "blocks": torch.tensor([[3, 70]] * 9 + [[0, 4]] * 11),
    "some without keys": torch.tensor([[0, 0], [0, 1], [0, 2], [9, 9], [9, 9], [5, 69], [5, 70], [2, 2]]),
    "single queries": torch.tensor([[0, 30], [30, 70]]),
    "no keys": torch.zeros(3, 2, dtype=torch.int64),
    "no queries": torch.zeros(0, 2, dtype=torch.int64),
}
"""The kinds of key ranges that models make, over 70 keys."""
