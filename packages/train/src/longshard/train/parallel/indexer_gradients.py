"""Compute a checkpointed layer's indexer loss once, and not again when the layer is recomputed.

The loss computes its gradients in forward, but the index query's gradient is larger than everything else that such a
layer saves. So forward backpropagates that one to the weights of the query's projection, whose size does not depend on
the number of tokens. The gradients of the index key and of the head weights are small, and are kept as they are.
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
    """The gradient of each parameter of the index query's projection."""


class DetachedIndexSteps:
    """Wraps a layer's `AttentionSteps`, and runs the indexer's projections even if attention does not ask for them.

    Forward and recomputation then save the same tensors, in the same order. Attention gets the results detached, and
    `attach_gradients` connects them to the loss.
    """

    def __init__(self, steps: AttentionSteps) -> None:
        self._steps = steps
        self._key = steps.index_key()

    def index_key(self) -> Tensor:
        """Return the index key, detached."""
        return self._key.detach()

    def keys(self) -> Sequence[Tensor]:
        """Run the wrapped step."""
        return self._steps.keys()

    def queries(self) -> Queries:
        """Run the wrapped step, and then the indexer's query projections."""
        queries = self._steps.queries()
        self._query, self._weights = self._steps.index_query()
        return queries

    def index_query(self) -> tuple[Tensor, Tensor]:
        """Return the index query and the head weights, detached."""
        return self._query.detach(), self._weights.detach()

    def output(self, heads: Tensor) -> Tensor:
        """Run the wrapped step."""
        return self._steps.output(heads)

    def gradients_to_keep(
        self, loss: Tensor, gradients: IndexOperands, indexer: nn.Module, factor: float
    ) -> IndexerGradients | None:
        """Reduce the loss's gradients to the small ones that the recomputation needs in order to skip the loss.

        Args:
            loss: The layer's indexer loss.
            gradients: Its gradients for the index query, the index key and the head weights.
            indexer: The layer's indexer.
            factor: What backward is expected to multiply the loss by. Applying it now makes half precision round the
                same numbers as it would without a checkpoint.

        Returns:
            The gradients to keep, or `None` if the query's gradient cannot be propagated before backward.
        """
        device = self._query.device.type
        if self._query.dtype == torch.float16:  # its gradients need the loss scale
            return None
        # Autocast's cache may hold a weight that a reentrant checkpoint has cast without a graph.
        with own_graph(), torch.autocast(device, enabled=torch.is_autocast_enabled(device), cache_enabled=False):
            query = self._steps.index_query()[0]
        parameters = [node.variable for node in graph_nodes([query]) if hasattr(node, "variable")]
        # An FSDP unit inside the indexer would mistake a backward through it for the step's own backward.
        inner = {p for module in indexer.modules() if isinstance(module, FSDPModule) for p in module.parameters()}
        if not set(parameters) <= set(indexer.parameters()) - inner:
            return None
        d_query, d_key, d_weights = (
            (factor * gradient).to(tensor.dtype)
            for gradient, tensor in zip(gradients, (query, self._key, self._weights), strict=True)
        )
        d_parameters = torch.autograd.grad(query, parameters, d_query) if parameters else ()
        return IndexerGradients(loss, factor, d_key, d_weights, dict(zip(parameters, d_parameters, strict=True)))

    def attach_gradients(self, kept: IndexerGradients) -> Tensor:
        """Return the loss as a differentiable tensor, whose backward scales and returns the kept gradients."""
        tensors = (self._key, self._weights, *kept.parameters)
        return _with_gradients(kept.loss, kept.factor, tensors, (kept.key, kept.weights, *kept.parameters.values()))

    def attach_operand_gradients(self, loss: Tensor, gradients: IndexOperands) -> Tensor:
        """Do the same with the gradients of the indexer's operands, when `gradients_to_keep` has returned `None`."""
        return _with_gradients(loss, 1.0, (self._query, self._key, self._weights), gradients)


def _with_gradients(loss: Tensor, factor: float, tensors: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    attached: Tensor = _PrecomputedGradients.apply(loss, factor, tuple(gradients), *tensors)  # type: ignore[no-untyped-call]
    return attached


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    factor: float


class _PrecomputedGradients(torch.autograd.Function):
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
