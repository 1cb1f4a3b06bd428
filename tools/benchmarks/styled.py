"""A hand-written DSA layer of the benchmark model's sizes, under the sync or the async styles."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from longshard import dsa
from longshard.dtensor import init_mesh

_HIDDEN, _SCALE = 512, 0.1


class _Heads(nn.Linear):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__(_HIDDEN, heads * width)
        self._width = width

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden).unflatten(-1, (-1, self._width))


class _Operator(nn.Module):
    def __init__(self, operator: Callable[..., object], **options: object) -> None:
        super().__init__()
        self._operator, self._options = operator, options

    def forward(self, *tensors: Tensor) -> object:
        return self._operator(*tensors, **self._options)


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.key, self.query = _Heads(1, 160), _Heads(16, 160)
        self.index_key, self.index_query, self.weights = _Heads(1, 64), _Heads(8, 64), nn.Linear(_HIDDEN, 8)
        self.indexer = _Operator(dsa.lightning_indexer, topk=256)
        self.attention = _Operator(dsa.sparse_attention, scale=_SCALE)
        self.loss = _Operator(dsa.sparse_indexer_loss, scale=_SCALE)

    def forward(self, hidden: Tensor) -> Tensor:
        index_key, key = self.index_key(hidden), self.key(hidden)
        index = (self.index_query(hidden), index_key, self.weights(hidden))
        indices, query = self.indexer(*index), self.query(hidden)
        output, *stats = self.attention(query, key, key, indices)
        return output.square().sum() + self.loss(query.detach(), key.detach(), *index, indices, *stats)


def styled_layer(tokens: int, overlapped: bool) -> tuple[nn.Module, Callable[[], Tensor]]:
    """Return the layer on 2 ranks, and its forward. The sync styles share a cache, so that both kinds send as much."""
    mesh = init_mesh(cp=2, device_type="cpu")["cp"]
    torch.manual_seed(0)
    layer, hidden = _Layer(), torch.randn(2, 1, tokens // 2, _HIDDEN)[mesh.get_local_rank()]
    if overlapped:
        key, index_key, options = layer.key, layer.index_key, {"use_local_output": True}
        dsa.AsyncDSAIndexerContextParallel(**options).apply(layer.indexer, mesh, key_handoff=index_key)
        attention = dsa.AsyncDSASparseAttentionContextParallel(**options)
        attention.apply(layer.attention, mesh, key_handoff=key, value_handoff=key)
        loss = dsa.AsyncDSAIndexerLossContextParallel(**options)
        loss.apply(layer.loss, mesh, key_handoff=key, key_indexer_handoff=index_key)
    else:
        options = {"use_local_output": True, "shared_replicate_cache": dsa.DSASequenceReplicateCache()}
        dsa.DSAIndexerContextParallel(use_local_output=True).apply(layer.indexer, mesh)
        dsa.DSASparseAttentionContextParallel(**options).apply(layer.attention, mesh)
        dsa.DSAIndexerLossContextParallel(**options).apply(layer.loss, mesh)
    return layer, lambda: layer(hidden)
