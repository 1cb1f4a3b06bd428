"""The state of one call of the model, which also carries the layers' indexer losses to the caller.

A decoder layer returns only hidden states, and a loss kept in a side list gets no gradient under reentrant
checkpointing. So each layer attaches its loss to its attention output. The caller gets the sum of the losses from an
autograd node after the last layer. Backward reaches that node first, and records there the gradient that every layer's
loss then receives.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from longshard.collectives import in_backward
from longshard.context_parallel.torch_private import (
    in_function_forward,
    in_selective_checkpoint,
    saved_tensors_pack_hook,
)
from longshard.dsa import KeyPattern, Observer, Refetcher, visible_keys
from longshard.dsa.recomputing import call_in_forward_only
from longshard.fully_shard.host_store import HostStore
from longshard.fully_shard.torch_private import call_after_backward
from longshard.kernels import fast_cpu_products

from ..batches.sharding import BatchShard
from .attention_kinds import Attention, window_indices
from .indexer_gradients import IndexerGradients
from .state import ParallelState

SelectionCallback = Callable[[int, Tensor], object]
"""Receives a layer's number and its top-k indices among the fetched keys. Unlike an observer, it allows chunks."""


# This is not a dataclass, because FSDP2 would hand each layer a copy.
class ForwardPass:
    """The state of one call of the model. The decoder hands it to every attention module as a keyword argument."""

    def __init__(
        self,
        shard: BatchShard,
        state: ParallelState,
        observer: Observer | None,
        on_selection: SelectionCallback | None,
        chunk_tokens: int | None,
        attention: Attention | None = None,
    ) -> None:
        self.layout = shard.layout
        self.stage = attention.stage if attention else state.stage
        self.attention = attention
        """The attention that the caller has asked for. Such a pass only evaluates, and has no gradients."""
        self.topk = state.sizes.topk
        self.observer = observer
        self._on_selection = on_selection
        self.longest_document = shard.longest_document
        self.chunk_tokens = chunk_tokens
        """How many tokens a checkpointed layer works on at a time, or `None` if no layer runs in chunks."""
        self.host_store = HostStore() if state.offload_activations and not attention else None
        self.refetcher = Refetcher(shard.layout) if state.refetch_keys else None
        self.token_share = 1 / max(1, shard.totals.tokens)
        self.loss_gradient: Tensor | None = None
        self.indexer_gradients: dict[int, IndexerGradients] = {}
        """The gradients that each checkpointed layer keeps from its forward to its recomputation."""
        self._selections: dict[int, Tensor] | None = {} if torch.is_grad_enabled() else None
        self._cosines: weakref.ref[Tensor] | None = None
        # The losses are keyed by layer, so that a recomputed layer replaces its earlier one.
        self._losses: dict[int, Tensor] = {}

    def attends_sparsely(self, pattern: KeyPattern | None) -> bool:
        """Whether a layer uses top-k attention. If no document has more keys than top-k, dense is equal and cheaper."""
        keys = pattern.entries(self.longest_document) if pattern else self.longest_document
        return self.stage.attends_sparsely and keys > self.topk

    def window(self, pattern: KeyPattern | None, device: torch.device) -> Tensor | None:
        """Return the indices that stand in for an indexer's selection, if this pass attends to a window."""
        if self.attention is not Attention.WINDOW or not self.attends_sparsely(pattern):
            return None
        return window_indices(visible_keys(self.layout, pattern).key_ranges[:, :2], self.topk, device)

    def report_selection(self, layer: int, indices: Tensor | None) -> None:
        """Pass the indices that a layer has attended to, if any, to the caller's `on_selection`."""
        if self._on_selection is not None and indices is not None:
            call_in_forward_only(self._on_selection, layer, indices)

    def keep_selection(self, layer: int, indices: Tensor) -> None:
        """Keep a layer's top-k indices, so that its recomputation does not repeat the one quadratic step."""
        if self._selections is not None:
            self._selections[layer] = indices

    def kept_selection(self, layer: int) -> Tensor | None:
        """Return a layer's kept indices, except in a selective checkpoint, whose two passes must run the same code."""
        selection = None if self._selections is None else self._selections.get(layer)
        return None if selection is None or in_selective_checkpoint() else selection

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def is_checkpointed(self, layer: int) -> bool:
        """Whether the layer that runs now is in a checkpoint whose recomputation may differ from its forward."""
        if self._selections is None or in_selective_checkpoint():
            return False
        return layer in self.indexer_gradients or in_function_forward() or saved_tensors_pack_hook() is not None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def is_recomputed_alone(self, cosines: Tensor) -> bool:
        """Whether backward recomputes the layer that got these rotary cosines, and no later layer with it.

        A checkpoint around several layers runs the decoder again, and that makes new cosines. A selective checkpoint
        does not count, since its recomputation may skip nothing.
        """
        if not in_backward():
            self._cosines = weakref.ref(cosines)
            return False
        return self._cosines is not None and self._cosines() is cosines and not in_selective_checkpoint()

    def begin_backward(self, loss_gradient: Tensor) -> None:
        """Record the gradient of the indexer losses' sum, and arrange the cleanup at the end of backward."""
        self.loss_gradient = loss_gradient
        if self.refetcher is not None:
            self.refetcher.begin_backward()
        # If backward fails, autograd drops its callbacks, and the stack unwinds as it is freed.
        until_the_end = ExitStack()
        until_the_end.enter_context(fast_cpu_products(loss_gradient.device.type))
        if self._selections is not None:
            until_the_end.callback(self._selections.clear)  # the caller's loss keeps this object alive
        until_the_end.callback(self.indexer_gradients.clear)
        # A later backward from a hooked tensor does not pass through here, and has no indexer loss.
        until_the_end.callback(setattr, self, "loss_gradient", None)
        call_after_backward(until_the_end.close)

    # If compiled, its backward would use the loss's gradient as it was in forward, and the indexers would get none.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attach_loss(self, layer: int, output: Tensor, loss: Tensor) -> Tensor:
        """Return `output` with a backward that also backpropagates `loss`."""
        self._losses[layer] = loss.detach()
        attached: Tensor = _Attach.apply(self, output, loss)  # type: ignore[no-untyped-call]
        return attached

    def collect_losses(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the last hidden states, to be used from here on, and the sum of this rank's indexer losses."""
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
        ctx.forward_pass.begin_backward(d_total)
        return None, d_hidden, None
