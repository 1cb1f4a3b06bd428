"""The state of one call of the model, and how its layers' indexer losses reach the caller.

A decoder layer returns only hidden states, and a loss kept beside them gets no gradient under reentrant checkpointing.
So each layer ties its loss to its attention output. The caller gets the losses' sum from a node behind the last
layer; backward reaches that node first, and it notes the factor that every layer's loss then takes.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from longshard.dtensor import SequenceLayout

from ..stages import Stage


class Operands(NamedTuple):
    """One layer's absorbed attention: this rank's queries, and everyone's keys."""

    query: Tensor
    latent: Tensor
    query_rope: Tensor
    key_rope: Tensor
    scale: float


Observer = Callable[[Operands, Tensor], None]
"""Sees each layer's attention and top-k indices."""


# It reaches the layers as their `attention_mask`. Not a dataclass: FSDP2 would hand each layer a copy.
class ForwardPass:
    def __init__(self, layout: SequenceLayout, stage: Stage, observer: Observer | None) -> None:
        self.layout = layout
        self.stage = stage
        self.observer = observer
        self.loss_gradient: Tensor | None = None
        # By layer, so that a recomputed layer replaces its entry.
        self._losses: dict[int, Tensor] = {}

    def attach_loss(self, layer: int, output: Tensor, loss: Tensor) -> Tensor:
        """Returns `output`, whose backward now runs that of `loss` too."""
        self._losses[layer] = loss.detach()
        tied: Tensor = _Attach.apply(self, output, loss)  # type: ignore[no-untyped-call]
        return tied

    def collect_losses(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the last hidden states, to be used from here on, and the sum of this rank's indexer losses."""
        zero = hidden.new_zeros((), dtype=torch.promote_types(hidden.dtype, torch.float32))
        total = sum(self._losses.values(), zero)
        results: tuple[Tensor, Tensor] = _Collect.apply(self, hidden, total)  # type: ignore[no-untyped-call]
        return results


class _Context(FunctionCtx):
    forward_pass: ForwardPass


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, forward_pass: ForwardPass, output: Tensor, _loss: Tensor) -> Tensor:
        ctx.forward_pass = forward_pass
        return output.detach()

    @staticmethod
    def backward(ctx: _Context, d_output: Tensor) -> tuple[None, Tensor, Tensor | None]:
        return None, d_output, ctx.forward_pass.loss_gradient


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, forward_pass: ForwardPass, hidden: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        ctx.forward_pass = forward_pass
        return hidden.detach(), total.detach()

    @staticmethod
    def backward(ctx: _Context, d_hidden: Tensor, d_total: Tensor) -> tuple[None, Tensor, None]:
        # Autograd gives zeros for an output that the caller's loss leaves out.
        ctx.forward_pass.loss_gradient = d_total
        return None, d_hidden, None
