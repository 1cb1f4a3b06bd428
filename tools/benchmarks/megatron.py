"""Compare the indexer, attention and the loss, forward and backward, with megatron-core's on the same tensors."""

import warnings
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from longshard import kernels

from .measure import Cost, alone, check, distance, measure
from .step import SHAPE

_HEADS, _TOPK, _RANK = (SHAPE[name] for name in ("num_attention_heads", "index_topk", "kv_lora_rank"))
_NOPE, _ROPE, _VALUE = (SHAPE[f"{name}_head_dim"] for name in ("qk_nope", "qk_rope", "v"))
_SCALE = (_NOPE + _ROPE) ** -0.5


def megatron(tokens: int = 4096) -> None:
    """Compare the operators of one layer of the benchmark model with megatron-core's, in fp32."""
    (theirs, expected), (ours, found) = (alone(_run, layer, tokens) for layer in (_megatron_layer, _longshard_layer))
    for name, costs in (("megatron-core", theirs), ("longshard", ours)):
        print(f"{name:14}{min(costs).seconds:7.2f} s at best of {len(costs)}, {costs[0].gib:5.2f} GiB")
    print(f"{min(theirs).seconds / min(ours).seconds:.1f}x faster, in {theirs[0].gib / ours[0].gib:.1f}x less memory")
    check("the gradients differ by at most", max(map(distance, found, expected)), 1e-2)


def _run(layer: Callable[[SimpleNamespace], tuple[Tensor, Tensor]], tokens: int) -> tuple[list[Cost], list[np.ndarray]]:
    torch.manual_seed(0)
    index_heads, index_width = SHAPE["index_n_heads"], SHAPE["index_head_dim"]
    x = SimpleNamespace(
        query=torch.randn(tokens, _HEADS, _NOPE),
        latent=torch.randn(tokens, 1, _RANK),
        to_key=torch.randn(_RANK, _HEADS, _NOPE) * _RANK**-0.5,
        to_value=torch.randn(_RANK, _HEADS, _VALUE) * _RANK**-0.5,
        query_rope=torch.randn(tokens, _HEADS, _ROPE),
        key_rope=torch.randn(tokens, 1, _ROPE),
        index_query=torch.randn(tokens, index_heads, index_width),
        index_key=torch.randn(tokens, 1, index_width),
        # Positive, so that the scores of 0, which tie, are never among the best.
        weights=torch.rand(tokens, index_heads) * (index_heads * index_width) ** -0.5,
    )
    leaves, gradients = [tensor.requires_grad_() for tensor in vars(x).values()], []

    def work() -> None:
        output, loss = layer(x)
        gradients[:] = torch.autograd.grad(output.sin().sum() + loss, leaves)

    return [measure(work) for _ in range(3)], [gradient.numpy() for gradient in gradients]


def _longshard_layer(x: SimpleNamespace) -> tuple[Tensor, Tensor]:
    index, rope = (x.index_query, x.index_key, x.weights), (x.query_rope, x.key_rope)
    options = {"scale": _SCALE, "topk_indices": kernels.lightning_indexer(*index, topk=_TOPK)}
    output, *stats = kernels.latent_attention(x.query, x.latent, x.to_key, x.to_value, *rope, **options)
    return output, kernels.latent_indexer_loss(x.query, x.latent, x.to_key, *index, *stats, *rope, **options)


def _megatron_layer(x: SimpleNamespace) -> tuple[Tensor, Tensor]:
    """megatron-core takes `[tokens, batch, heads, width]`, with the keys expanded."""
    with warnings.catch_warnings(action="ignore"):  # it warns that its GPU libraries are missing
        from megatron.core.transformer.experimental_attention_variant import dsa

    key, value = (torch.tensordot(x.latent, matrices, 1) for matrices in (x.to_key, x.to_value))
    key = torch.cat([key, x.key_rope[:, None].expand(-1, 1, _HEADS, -1)], 3)
    query, tokens = torch.cat([x.query, x.query_rope], 2)[:, None], len(key)
    scores = dsa.DSAIndexer._compute_index_scores(None, x.index_query[:, None], x.weights[:, None], x.index_key)
    scores = scores + torch.full((tokens, tokens), -torch.inf).triu(1)
    indices, groups = scores.topk(_TOPK).indices, SimpleNamespace(tp=dist.group.WORLD)
    output = dsa.unfused_dsa_fn(query, key, value, indices, _SCALE)
    return output, dsa.compute_dsa_indexer_loss(
        scores, indices, query.detach(), key.detach(), _SCALE, tokens, True, groups
    )
