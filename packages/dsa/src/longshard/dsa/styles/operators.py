"""The operators of `longshard.kernels`, on DTensors too.

The query's placements decide how the work is split: by tokens, and in attention also by heads. Every other argument is
redistributed to match, the kernel runs on local tensors, and its results become DTensors again.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from longshard import kernels
from longshard.dtensor import GatheredTensor, UserError, as_dtensor, chunk_sizes, refuse_double_sum

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _TensorKind(Enum):
    QUERY = auto()
    """A tensor with a dimension of tokens, and then one of heads."""
    KEY = auto()
    INDICES = auto()
    STATS = auto()
    """A tensor with a dimension of key heads, one of tokens, and one of the query heads of each key head."""
    LOSS = auto()
    TARGET = auto()
    """A result that has the shape of the indices, and is a mean over the heads."""


_KINDS = {
    **dict.fromkeys(["query", "query_rope", "query_index", "weights", "head_weights"], _TensorKind.QUERY),
    **dict.fromkeys(["key", "value", "key_rope", "key_index"], _TensorKind.KEY),
    **dict.fromkeys(["softmax_max", "softmax_sum", "softmax_max_index", "softmax_sum_index"], _TensorKind.STATS),
    **dict.fromkeys(["topk_indices", "target"], _TensorKind.INDICES),
}
_OPTIONAL_RESULTS = {"return_lse": _TensorKind.QUERY, "return_target": _TensorKind.TARGET}


class _CallSharding:
    """Says how one call is split over the query's mesh."""

    def __init__(self, query: DTensor, key: DTensor, by_heads: bool) -> None:
        self._mesh, self._tokens = query.device_mesh, query.ndim - 3
        self._queries, self._heads = query.shape[-3:-1]
        self._keys, self._key_heads = key.shape[-3:-1]
        if (
            isinstance(key, GatheredTensor)
            and query.placements[0].is_shard()
            and not query.placements[0].is_shard(self._tokens)
        ):
            raise UserError(
                f"The style has taken the wrong dimension of the query {list(query.shape)} for its tokens. "
                f'Give it layout="{"BSND" if self._tokens else "TND"}".'
            )
        splits = [Shard(self._tokens), *[Shard(self._tokens + 1)] * by_heads]
        self._placements = [placement if placement in splits else Replicate() for placement in query.placements]
        ranks = math.prod(size for size, p in zip(self._mesh.shape, self._placements, strict=True) if p in splits[1:])
        self._head_shards = ranks
        if self._heads % ranks or (self._key_heads > 1 and self._key_heads % ranks):
            raise UserError(f"{ranks} ranks cannot share {self._heads} heads with {self._key_heads} key heads evenly.")

    def local(self, tensor: DTensor, kind: _TensorKind) -> Tensor:
        placements = self._placements_of(kind)
        # A tensor that several ranks read in full gets a partial gradient from each.
        pairs = zip(placements, self._placements, strict=True)
        gradients = [Partial() if own.is_replicate() and not split.is_replicate() else own for own, split in pairs]
        if kind is _TensorKind.KEY and gradients[0].is_partial():
            refuse_double_sum(tensor)
        if list(tensor.placements) != placements:
            tensor = tensor.redistribute(placements=placements)
        return tensor.to_local(grad_placements=gradients)

    def ranges(self, key_ranges: Tensor | None) -> Tensor | None:
        """Return the key ranges of this rank's queries, given those of all queries or of just these."""
        if isinstance(key_ranges, DTensor):
            key_ranges = key_ranges.full_tensor()
        if key_ranges is None:
            if self._queries != self._keys:
                raise UserError(f"With {self._queries} queries and {self._keys} keys in all, pass key_ranges.")
            ends = torch.arange(1, self._keys + 1, device="cpu")
            key_ranges = torch.stack([torch.zeros_like(ends), ends], 1)
        if key_ranges.shape[-2:-1] == (self._queries,):
            for dim, placement in enumerate(self._placements):
                if placement.is_shard(self._tokens):
                    sizes = chunk_sizes(key_ranges.shape[-2], self._mesh.size(dim))
                    key_ranges = key_ranges.split(sizes, -2)[self._mesh.get_local_rank(dim)]
        return key_ranges

    def wrap(self, local: Tensor, kind: _TensorKind) -> DTensor:
        shape, placements = list(local.shape), self._placements_of(kind)
        for dim, (placement, split) in enumerate(zip(placements, self._placements, strict=True)):
            if isinstance(placement, Shard):
                by_tokens = split.is_shard(self._tokens)
                shape[placement.dim] = self._queries if by_tokens else shape[placement.dim] * self._mesh.size(dim)
        if kind is _TensorKind.TARGET:
            local = local / self._head_shards
        return as_dtensor(local, self._mesh, placements, shape)

    def _placements_of(self, kind: _TensorKind) -> list[Placement]:
        tokens, grouped, whole = self._tokens, self._key_heads > 1, Replicate()
        by_tokens, by_heads = {
            _TensorKind.QUERY: (Shard(tokens), Shard(tokens + 1)),
            _TensorKind.KEY: (whole, Shard(tokens + 1) if grouped else whole),
            _TensorKind.INDICES: (Shard(tokens), whole),
            _TensorKind.STATS: (Shard(tokens + 1), Shard(tokens if grouped else tokens + 2)),
            _TensorKind.TARGET: (Shard(tokens), Partial()),
            _TensorKind.LOSS: (Partial(), Partial()),
        }[kind]
        return [by_tokens if p.is_shard(tokens) else by_heads if p.is_shard() else whole for p in self._placements]


def _on_dtensors(
    kernel: Callable[Parameters, Result], results: Sequence[_TensorKind], *, by_heads: bool = False
) -> Callable[Parameters, Result]:
    signature = inspect.signature(kernel)

    @functools.wraps(kernel)
    def operator(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        arguments = signature.bind(*args, **kwargs).arguments
        tensors = {name: value for name, value in arguments.items() if name in _KINDS and value is not None}
        plain = [name for name, tensor in tensors.items() if not isinstance(tensor, DTensor)]
        if len(plain) == len(tensors):
            return kernel(*args, **kwargs)
        if plain or len({tensor.device_mesh for tensor in tensors.values()}) > 1:
            raise UserError(
                f"{kernel.__name__} takes plain tensors, or DTensors on one mesh, but got a mix"
                + (f" in which {', '.join(plain)} is plain. " if plain else ". ")
                + "Tell the style where each role is passed."
            )
        split = _CallSharding(tensors["query"], tensors["key"], by_heads)
        arguments.update({name: split.local(tensor, _KINDS[name]) for name, tensor in tensors.items()})
        if tensors.get("value") is tensors["key"]:
            arguments["value"] = arguments["key"]
        # With top-k indices, missing ranges mean that the ranges are unknown, not that they are causal.
        if "topk_indices" not in tensors or arguments.get("key_ranges") is not None:
            arguments["key_ranges"] = split.ranges(arguments.get("key_ranges"))
        local = cast(Callable[..., Any], kernel)(**arguments)
        if len(results) == 1:
            return cast(Result, split.wrap(local, results[0]))
        asked_for = [kind for option, kind in _OPTIONAL_RESULTS.items() if arguments.get(option)]
        return cast(Result, tuple(map(split.wrap, local, [*results, *asked_for])))

    return operator


_ATTENTION = (_TensorKind.QUERY, _TensorKind.STATS, _TensorKind.STATS)

lightning_indexer = _on_dtensors(kernels.lightning_indexer, [_TensorKind.INDICES])
"""`longshard.kernels.lightning_indexer`, which selects each query's top-k keys, also on DTensors.

It has that function's arguments, shapes and results. The tensors must be all plain, or all DTensors on one mesh, or it
raises `UserError`. On DTensors, the indices are sharded by tokens as the query is.
"""
sparse_attention = _on_dtensors(kernels.sparse_attention, _ATTENTION, by_heads=True)
"""`longshard.kernels.sparse_attention`, which attends to the selected keys, also on DTensors.

It has that function's arguments, shapes and results. The tensors must be all plain, or all DTensors on one mesh, or it
raises `UserError`. On DTensors, the results are sharded by tokens and heads as the query is.
"""
sparse_indexer_loss = _on_dtensors(kernels.sparse_indexer_loss, [_TensorKind.LOSS])
"""`longshard.kernels.sparse_indexer_loss`, the indexer's loss over the selected keys, also on DTensors.

It has that function's arguments, shapes and results. The tensors must be all plain, or all DTensors on one mesh, or it
raises `UserError`. On DTensors, the loss is `Partial` over the ranks that split the queries.
"""
dense_attention = _on_dtensors(kernels.dense_attention, _ATTENTION, by_heads=True)
"""`longshard.kernels.dense_attention`, which attends to all visible keys, also on DTensors.

It has that function's arguments, shapes and results. The tensors must be all plain, or all DTensors on one mesh, or it
raises `UserError`. On DTensors, the results are sharded by tokens and heads as the query is.
"""
indexer_softmax_stats = _on_dtensors(kernels.indexer_softmax_stats, [_TensorKind.STATS, _TensorKind.STATS])
"""`longshard.kernels.indexer_softmax_stats`, the row maxima and sums of the index scores, also on DTensors.

It has that function's arguments, shapes and results. The tensors must be all plain, or all DTensors on one mesh, or it
raises `UserError`. On DTensors, the results are sharded by tokens as the query is.
"""
dense_indexer_loss = _on_dtensors(kernels.dense_indexer_loss, [_TensorKind.LOSS])
"""`longshard.kernels.dense_indexer_loss`, the indexer's loss over all visible keys, also on DTensors.

It has that function's arguments, shapes and results. The tensors must be all plain, or all DTensors on one mesh, or it
raises `UserError`. On DTensors, the loss is `Partial` over the ranks that split the queries.
"""
