"""Tapes, which decide how autograd records a layer.

A mixer passes its tensors through a tape wherever one chunk's work meets another's.

    Tape        leaves them in one graph: for a layer without a checkpoint, or one that is recomputed whole
    ChunkTape   cuts the graph there, so that backward differentiates and frees each chunk by itself
    LossTape    does that for the mixer's loss alone, in the forward of a checkpointed layer
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable
from typing_extensions import override

from longshard.kernels.backend import accumulation_dtype
from longshard.kernels.internal import Kept

from .recomputing import GradientSums, own_graph


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate tensors `[B, n, ...]` along their tokens. A single one is not copied."""
    return torch.cat(list(parts), 1) if parts[1:] else parts[0]


class Tape:
    """Records with ordinary autograd. The mixer's loss keeps the grad mode in which the tape was made."""

    def __init__(self) -> None:
        self._has_graph = torch.is_grad_enabled()
        self._losses: list[Tensor] = []
        self.kept: Kept | Iterator[Tensor | None] | None = None
        """A list that receives the results of the mixer's kernel, or an iterator that replays them."""

    def loss_graph(self) -> AbstractContextManager[object]:
        """Return the context in which to compute the mixer's loss, and all that only this loss trains."""
        return torch.set_grad_enabled(self._has_graph)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Join the chunks' parts, each `[B, n, ...]`, into one tensor for all of this rank's tokens."""
        return joined(parts)

    def take(self, shared: Tensor, runs: Sequence[slice] | None) -> Tensor:
        """Give the current chunk some runs of rows of a tensor `[B, T, ...]` that all chunks read, or all its rows."""
        return shared if runs is None else joined([shared[:, run] for run in runs])

    def add_loss(self, loss: Tensor, *, is_last: bool) -> None:
        """Add the current chunk's part of the mixer's loss, and say whether it is the last chunk."""
        self._losses.append(loss)

    def loss(self) -> Tensor | None:
        """Return the mixer's loss, if it has one. Call this once, after the last chunk."""
        losses, self._losses = self._losses, []
        return sum(losses[1:], losses[0]) if losses else None


class _Taken(NamedTuple):
    shared: Tensor
    runs: Sequence[slice] | None
    leaf: Tensor


class ChunkTape(Tape):
    """Cuts the graph between the chunks, and carries the gradients across the cuts in fp32.

    Args:
        parameters: The parameters whose gradients are added up in `sums`.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.sums = GradientSums(parameters)
        self._parts: dict[Tensor, Sequence[Tensor]] = {}
        """The chunks' parts of each joined tensor."""
        self._taken: list[_Taken] = []
        self._d_shared: dict[Tensor, Tensor] = {}

    @override
    def join(self, parts: Sequence[Tensor]) -> Tensor:
        whole = joined([part.detach() for part in parts])
        if torch.is_grad_enabled():
            self._parts[whole.requires_grad_()] = parts
            self.sums.retain(parts)
        return whole

    @override
    def take(self, shared: Tensor, runs: Sequence[slice] | None) -> Tensor:
        leaf = super().take(shared.detach(), runs)
        if shared.requires_grad:
            self._taken.append(_Taken(shared, runs, leaf.requires_grad_()))
        return leaf

    def backward(self, output: Tensor, d_output: Tensor, inputs: Sequence[Tensor] = ()) -> Sequence[Tensor | None]:
        """Differentiate the current chunk's output, and return the gradients of `inputs`."""
        taken, self._taken = self._taken, []
        gradients = self.sums.backward([output], [d_output], [*inputs, *(each.leaf for each in taken)])
        for (shared, runs, _), gradient in zip(taken, gradients[len(inputs) :], strict=True):
            if shared not in self._d_shared:
                self._d_shared[shared] = torch.zeros_like(shared, dtype=accumulation_dtype(shared))
            if gradient is not None:
                runs = runs or [slice(0, shared.shape[1])]
                for run, part in zip(runs, gradient.split([run.stop - run.start for run in runs], 1), strict=True):
                    self._d_shared[shared][:, run] += part
        return gradients[: len(inputs)]

    def part_gradients(self) -> Iterator[tuple[Sequence[Tensor], Sequence[Tensor]]]:
        """Differentiate the mixer's exchange, after the last chunk. Return each chunk's parts and their gradients."""
        d_joined = self.sums.backward(list(self._d_shared), list(self._d_shared.values()), list(self._parts))
        parts, self._parts, self._d_shared = list(self._parts.values()), {}, {}
        d_parts = [
            gradient.split([part.shape[1] for part in each], 1)
            for gradient, each in zip(cast(Sequence[Tensor], d_joined), parts, strict=True)
        ]
        return zip(zip(*parts, strict=True), zip(*d_parts, strict=True), strict=True)


class LossTape(Tape):
    """Differentiates the mixer's loss at once, so that recomputing the layer does not need to repeat it.

    The loss trains only the indexer, whose weights' gradients are far smaller than its activations. Everything else
    is recorded as the caller records it.

    Args:
        parameters: The parameters that the loss may train.
        factor: Roughly what backward will multiply the loss by. Applying it now makes half precision round the same
            numbers as it would in backward.
        retain: Whether the loss's graph stays usable, for a hook that has kept one of its tensors. It is freed with
            them. A compiled graph cannot be retained.
    """

    def __init__(self, parameters: Sequence[Tensor], factor: float, *, retain: bool) -> None:
        super().__init__()
        self._parameters, self._factor = parameters, factor
        self._chunks, self._in_loss_graph = ChunkTape(parameters), False
        self._chunks.sums.retains_all = retain

    @override
    def loss_graph(self) -> AbstractContextManager[object]:
        return self._recording()

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """Cut only what is computed in here. The layer's other tensors belong to the caller's graph, if to any."""
        self._in_loss_graph = True
        with own_graph():
            yield
        self._in_loss_graph = False

    @override
    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return self._chunks.join(parts) if self._in_loss_graph else super().join(parts)

    @override
    def take(self, shared: Tensor, runs: Sequence[slice] | None) -> Tensor:
        return self._chunks.take(shared, runs) if self._in_loss_graph else super().take(shared, runs)

    @override
    def add_loss(self, loss: Tensor, *, is_last: bool) -> None:
        self._chunks.backward(loss, torch.full_like(loss, self._factor))
        super().add_loss(loss.detach(), is_last=is_last)
        if is_last:
            for parts, d_parts in self._chunks.part_gradients():
                self._chunks.sums.backward(parts, d_parts)
            pairs = zip(self._parameters, self._chunks.sums.take(), strict=True)
            self._gradients = {parameter: gradient for parameter, gradient in pairs if gradient is not None}

    @override
    def loss(self) -> Tensor | None:
        gradients = list(self._gradients.values())
        loss: Tensor = _KnownGradients.apply(super().loss(), self._factor, gradients, *self._gradients)  # type: ignore[no-untyped-call]
        return loss


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    factor: float


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, loss: Tensor, factor: float, gradients: list[Tensor], *_parameters: Tensor) -> Tensor:
        ctx.factor = factor
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, d_loss: Tensor | None) -> tuple[Tensor | None, ...]:
        scaled = (
            None if d_loss is None else gradient.to(d_loss.dtype) * (d_loss / ctx.factor)
            for gradient in ctx.saved_tensors
        )
        return None, None, None, *scaled
