"""Compute a checkpointed layer's indexer loss once, and not again when the layer is recomputed.

A loss computes its gradients in forward, but the index query's is larger than all else that such a layer keeps. So
forward takes that one on to the weights of the query's projection, whose size does not depend on the tokens. The
gradients of the index key and of the head weights are small, and are kept as they are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.distributed.fsdp import FSDPModule

from longshard.dsa import AttentionSteps, IndexOperands, Queries
from longshard.dsa.recomputing import graph_nodes
from longshard.dsa.refetch import own_graph


class IndexerGradients(NamedTuple):
    """A layer's indexer loss, and the gradients of `factor * loss`."""

    loss: Tensor
    factor: float
    key: Tensor
    weights: Tensor
    parameters: dict[Tensor, Tensor]
    """By parameter of the index query's projection."""


class TappedSteps:
    """A layer's `AttentionSteps`, which run the indexer's projections whether or not anything asks for them.

    Forward and recomputation then save the same tensors, in the same order. Attention gets the results detached, and
    `tie` connects them to the loss.
    """

    def __init__(self, steps: AttentionSteps) -> None:
        self._steps = steps
        self._key = steps.index_key()

    def index_key(self) -> Tensor:
        return self._key.detach()

    def keys(self) -> Sequence[Tensor]:
        return self._steps.keys()

    def queries(self) -> Queries:
        queries = self._steps.queries()
        self._query, self._weights = self._steps.index_query()
        return queries

    def index_query(self) -> tuple[Tensor, Tensor]:
        return self._query.detach(), self._weights.detach()

    def output(self, heads: Tensor) -> Tensor:
        return self._steps.output(heads)

    def to_keep(
        self, loss: Tensor, gradients: IndexOperands, indexer: nn.Module, factor: float
    ) -> IndexerGradients | None:
        """What spares the recomputation its loss, or `None` if the query's gradient has to wait for backward.

        `factor` is what backward is expected to multiply the loss by, so that half precision rounds the same numbers.
        """
        device = self._query.device.type
        if self._query.dtype == torch.float16:  # its gradients need the loss scale
            return None
        # Autocast's cache may hold a weight that a reentrant checkpoint has cast without a graph.
        with own_graph(), torch.autocast(device, enabled=torch.is_autocast_enabled(device), cache_enabled=False):
            query = self._steps.index_query()[0]
        parameters = [node.variable for node in graph_nodes([query]) if hasattr(node, "variable")]
        # An FSDP unit inside the indexer would take a backward through it for the step's.
        inner = {p for module in indexer.modules() if isinstance(module, FSDPModule) for p in module.parameters()}
        if not set(parameters) <= set(indexer.parameters()) - inner:
            return None
        d_query, d_key, d_weights = (
            (factor * gradient).to(tensor.dtype)
            for gradient, tensor in zip(gradients, (query, self._key, self._weights), strict=True)
        )
        d_parameters = torch.autograd.grad(query, parameters, d_query) if parameters else ()
        return IndexerGradients(loss, factor, d_key, d_weights, dict(zip(parameters, d_parameters, strict=True)))

    def tie(self, kept: IndexerGradients) -> Tensor:
        """The loss, differentiable."""
        tensors = (self._key, self._weights, *kept.parameters)
        return _tied(kept.loss, kept.factor, tensors, (kept.key, kept.weights, *kept.parameters.values()))

    def tie_operands(self, loss: Tensor, gradients: IndexOperands) -> Tensor:
        """Likewise, where nothing could be kept."""
        return _tied(loss, 1.0, (self._query, self._key, self._weights), gradients)


def _tied(loss: Tensor, factor: float, tensors: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    tied: Tensor = _Tie.apply(loss, factor, tuple(gradients), *tensors)  # type: ignore[no-untyped-call]
    return tied


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    factor: float


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, loss: Tensor, factor: float, gradients: tuple[Tensor, ...], *_: Tensor) -> Tensor:
        ctx.factor = factor
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: _Context, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # create_graph=True
            raise NotImplementedError("The indexer loss of a checkpointed layer has no second derivatives.")
        rescale = d_loss / ctx.factor
        return None, None, None, *(gradient.to(rescale.dtype) * rescale for gradient in ctx.saved_tensors)
