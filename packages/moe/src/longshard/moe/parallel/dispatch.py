"""Send tokens to the ranks of their experts, and bring back the experts' weighted sum, one chunk at a time.

    forward    tokens         ->  experts                 ->  one sum for each rank
    backward   their gradient <-  the experts' backward   <-  the output's gradient

If a chunk's activations were not kept, backward sends its tokens again, together with the output's gradient. So an
activation checkpoint has nothing to recompute here.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from longshard.collectives.internal import Tensors

from .counts import Chunk
from .routing import ChunkGraph, Pipeline, Routing


class Experts(Protocol):
    """The experts that one rank holds."""

    def parameters(self) -> list[Tensor]:
        """Return the tensors that `__call__` computes with."""

    def __call__(
        self, tokens: Tensor, experts: Tensor, weights: Tensor, sizes: list[int], *, backward_only: bool
    ) -> Tensor:
        """Apply to each token its expert, and scale the result by its weight.

        Args:
            tokens: `[pairs, hidden]`, sorted by expert. There is at least one pair.
            experts: `[pairs]`: each pair's expert, counted from this rank's first expert.
            weights: `[pairs]`: each pair's routing weight.
            sizes: How many pairs each expert has.
            backward_only: Whether only the result's backward is needed, so that its values may be arbitrary.

        Returns:
            `[pairs, hidden]`.
        """


class Dispatch:
    """One call of a layer's routed experts. Every rank of the group calls `connect`, `attach` and then `compute`.

    Work that runs between `connect` and `attach` overlaps with the first transfer of forward and the last of backward.

    Args:
        routing: Where the tokens go.
        experts: This rank's experts.
    """

    def __init__(self, routing: Routing, experts: Experts) -> None:
        self._routing, self._experts = routing, experts
        self._pipeline: Pipeline | None = None
        self._inputs: Tensors = ()

    def connect(self, tokens: Tensor, weights: Tensor, *, send: bool) -> Tensor:
        """Record the inputs in autograd's graph.

        Args:
            tokens: `[tokens, hidden]`.
            weights: `[tokens, k]`: the routing weights of each token's experts.
            send: Whether to send the first chunk now. Otherwise nothing is sent before `compute`.

        Returns:
            An empty tensor that stands for the inputs in autograd's graph. Pass it to `attach`.
        """
        self._inputs, device = (tokens.detach(), weights.detach()), tokens.device.type
        self._autocast = partial(
            torch.autocast, device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device), False
        )
        self._pipeline = self._forward_pipeline() if send else None
        dummy: Tensor = _Connect.apply(self, tokens, weights)  # type: ignore[no-untyped-call]
        return dummy

    def attach(self, dummy: Tensor) -> Tensor:
        """Return the differentiable output, `[tokens, hidden]`. It has no values until `compute` fills it.

        This saves all that backward needs. A non-reentrant checkpoint stops its recomputation at the last saved
        tensor, so it goes on to `compute` only if something in backward depends on the output.
        """
        self._inputs_need_grad, parameters = dummy.requires_grad, self._experts.parameters()
        output: Tensor = _Attach.apply(self, dummy, *self._inputs, *parameters)  # type: ignore[no-untyped-call]
        return output

    @torch.no_grad()
    def compute(self, output: Tensor, *, keep: bool) -> None:
        """Fill the output. With `keep`, chunks keep their activations for backward, as far as there is room."""
        pipeline, self._pipeline = self._pipeline or self._forward_pipeline(), None
        self._inputs = ()
        pipeline.run(partial(self._forward_chunk, keep=keep and output.requires_grad), [output.detach()])
        pipeline.finish()

    def _forward_pipeline(self) -> Pipeline:
        tensors = [*self._inputs, self._routing.chosen]
        return Pipeline(self._routing, lambda _: tensors)

    def _forward_chunk(self, number: int, arrived: Tensors, *, keep: bool) -> Sequence[Tensor]:
        chunk = self._routing.chunks[number]
        keep &= chunk.may_keep
        output, graph = self._apply_experts(chunk, *arrived, record=keep, needs_output=True)
        if keep:
            self._routing.graphs[number] = graph
        return [output]

    def _apply_experts(
        self, chunk: Chunk, rows: Tensor, weights: Tensor, chosen: Tensor, *, record: bool, needs_output: bool
    ) -> tuple[Tensor, ChunkGraph | None]:
        if not len(rows):
            return rows, None
        pairs, inputs_need_grad = self._routing.pairs(chunk, chosen), record and self._inputs_need_grad
        tokens = rows.index_select(0, pairs.source_rows).requires_grad_(inputs_need_grad)
        weights = weights.flatten().index_select(0, pairs.flat_indices).requires_grad_(inputs_need_grad)
        with _recording(record), self._autocast():
            output = self._experts(tokens, pairs.keys, weights, chunk.pairs, backward_only=not needs_output).to(
                rows.dtype
            )
            graph = ChunkGraph(pairs, tokens, weights, get_gradient_edge(output)) if record else None
        return pairs.sum(output.detach()) if needs_output else rows, graph

    def _begin_backward(self, d_output: Tensor, tokens: Tensor, weights: Tensor) -> list[Tensor | None]:
        """Return the parameters' gradients. The inputs' gradients are still in flight."""
        routing, parameters = self._routing, self._experts.parameters()
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        sums: dict[Tensor, Tensor] = {}

        def tensors_of(number: int) -> list[Tensor]:
            return [d_output] if number in routing.graphs else [d_output, tokens, weights, routing.chosen]

        def work(number: int, arrived: Tensors) -> Sequence[Tensor]:
            d_rows, *inputs = arrived
            if inputs:
                graph = self._apply_experts(routing.chunks[number], *inputs, record=True, needs_output=False)[1]
            else:
                graph = routing.graphs.pop(number)
            d_weights = weights.new_zeros(len(d_rows), weights.shape[1])
            if graph is None:
                return d_rows, d_weights
            wanted = [*trained, graph.tokens, graph.weights] if self._inputs_need_grad else trained
            d_pairs = d_rows.index_select(0, graph.pairs.source_rows)
            gradients = torch.autograd.grad([graph.output], wanted, [d_pairs], materialize_grads=True)
            for parameter, gradient in zip(trained, gradients, strict=False):
                acc_dtype = torch.promote_types(gradient.dtype, torch.float32)
                sums[parameter] = sums[parameter].to(acc_dtype).add_(gradient) if parameter in sums else gradient
            if not self._inputs_need_grad:
                return ()
            d_weights.view(-1).index_copy_(0, graph.pairs.flat_indices, gradients[-1])
            return graph.pairs.sum(gradients[-2]), d_weights

        pipeline = Pipeline(routing, tensors_of)
        pipeline.run(work, [torch.empty_like(tokens), torch.empty_like(weights)] if self._inputs_need_grad else [])
        self._pipeline = pipeline if self._inputs_need_grad else None
        # A rank that received no tokens returns zeros, as for any other expert without tokens.
        sums |= {parameter: torch.zeros_like(parameter) for parameter in trained if parameter not in sums}
        return [sums.pop(parameter, None) for parameter in parameters]


@contextmanager
def _recording(enabled: bool) -> Iterator[None]:
    """Set the grad mode, and hide a chunk's graph from an activation checkpoint around the layer."""
    with torch.set_grad_enabled(enabled), saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        yield


class _Context(FunctionCtx):
    dispatch: Dispatch
    saved_tensors: tuple[Tensor, Tensor]


class _Connect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, dispatch: Dispatch, tokens: Tensor, _weights: Tensor) -> Tensor:
        ctx.dispatch = dispatch
        return tokens.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, _d_dummy: Tensor) -> tuple[Tensor | None, ...]:
        pipeline, ctx.dispatch._pipeline = ctx.dispatch._pipeline, None
        assert pipeline is not None, "only `attach` consumes the link"
        return None, *pipeline.finish()


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, dispatch: Dispatch, _dummy: Tensor, tokens: Tensor, weights: Tensor, *_: Tensor
    ) -> Tensor:
        ctx.dispatch = dispatch
        ctx.save_for_backward(tokens, weights)
        return tokens.new_empty(tokens.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, d_output: Tensor) -> tuple[Tensor | None, ...]:
        d_parameters = ctx.dispatch._begin_backward(d_output, *ctx.saved_tensors)
        return None, d_output.new_empty(0), None, None, *d_parameters
