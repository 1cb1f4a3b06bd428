"""One call of the model: it chooses the layers' policies, makes their mixers, and collects their losses.

A decoder layer returns only hidden states, and a loss kept in a side list gets no gradient under reentrant
checkpointing. So each layer attaches its loss to its output. The caller gets the sum of the losses from an autograd
node after the last layer. Backward reaches that node first, and records there the gradient that every layer's loss then
receives.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from longshard.collectives import agree
from longshard.collectives.internal import call_after_backward
from longshard.dsa import KeyPattern, Queries, Refetcher, Selection, start_convolution, visible_keys
from longshard.dsa.internal import LayerPolicy, LinearMixer, Mixer, SoftmaxMixer, call_in_forward_only, selectable_keys
from longshard.dtensor import mesh_device
from longshard.fully_shard.internal import HostStore, Watched
from longshard.kernels import fast_cpu_products
from longshard.models import Layer
from longshard.models.internal import NGrams, is_checkpointed

from ..batches.sharding import BatchShard
from ..state import ParallelState
from .attention_kinds import Attention, WindowSelector
from .policy import LayerTraits, Workload, layer_policy
from .replay import Replay
from .user_settings import has_user_hook, is_opaque

SelectionObserver = Callable[[Queries, Sequence[Tensor], Selection], None]
"""Receives a layer's queries, its fetched keys and its selection, for all of this rank's tokens at once."""
SelectionCallback = Callable[[int, Selection], object]
"""Receives a layer's number and the selection that it has attended to. Unlike an observer, it allows chunks."""


# This is not a dataclass, because FSDP2 would hand each layer a copy.
class ForwardPass:
    """The state of one call of the model. The decoder hands it to every layer as a keyword argument.

    Args:
        shard: This rank's part of the micro-batch.
        state: The parallelized model's settings.
        layers: Each decoder layer, and whether it has parts.
        attention: The attention that the caller has asked for. Such a pass only evaluates, and has no gradients.
        observer: With one, every indexer selects, also if attention is dense.
        on_selection: Called after each layer that has a selection.
        replay: The batch's choices, if the layers are to follow any.
    """

    def __init__(
        self,
        shard: BatchShard,
        state: ParallelState,
        layers: Sequence[tuple[Layer, bool]],
        attention: Attention | None,
        observer: SelectionObserver | None,
        on_selection: SelectionCallback | None,
        replay: Replay | None = None,
    ) -> None:
        self.replay = replay
        self._shard, self._stage = shard, attention.stage if attention else state.stage
        self._observer, self._on_selection = None if observer is None else Watched(observer), on_selection
        self._selector = state.spec.make_selector(state.sizes)
        if attention is Attention.WINDOW:
            self._selector = WindowSelector(self._selector, mesh_device(state.mesh))
        self.policies = self._policies(state, layers, evaluates=attention is not None)
        self.host_store = HostStore() if state.offload_activations and not attention else None
        self._refetcher = Refetcher(shard.layout) if state.refetch_keys else None
        self.ngram_embeddings = {
            number: _looked_up(layer.ngrams, shard).to(state.compute_dtype)
            for number, (layer, _) in enumerate(layers)
            if layer.ngrams is not None
        }
        """By the layer's number. They are fetched now, because the host must wait to count them."""
        self.token_share = 1 / max(1, shard.totals.tokens)
        self.loss_gradient: Tensor | None = None
        # The losses are keyed by layer, so that a recomputed layer replaces its earlier one.
        self._losses: dict[int, Tensor] = {}

    def _policies(
        self, state: ParallelState, layers: Sequence[tuple[Layer, bool]], *, evaluates: bool
    ) -> list[LayerPolicy]:
        """Choose each layer's policy. All ranks choose alike, or their collectives would differ."""
        device = state.mesh.device_type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else state.compute_dtype
        work = Workload(
            stage=self._stage,
            tokens=self._shard.most_tokens,
            longest_document=self._shard.longest_document,
            on_cpu=device == "cpu",
            offloads=state.offload_activations and not evaluates,
            scales_loss=dtype == torch.float16,
            evaluates=evaluates,
        )
        traits = [
            LayerTraits(
                checkpointed=torch.is_grad_enabled() and is_checkpointed(layer.module) and not is_opaque(layer.module),
                has_parts=has_parts,
                has_indexer=layer.indexer is not None,
                has_entries=isinstance(layer.pattern, KeyPattern),
                splits_experts=state.ep > 1 and layer.moe is not None,
                streams=state.sizes.streams,
            )
            for layer, has_parts in layers
        ]
        policies = [layer_policy(work, each) for each in traits]
        if any(layer_policy(work, replace(each, has_parts=True)) != layer_policy(work, each) for each in traits):
            warnings.warn(
                "The layers run on all their tokens at once, which takes more memory than chunks. Give their spec "
                "layer_parts, and do not replace their own forward.",
                stacklevel=1,
            )
        whole = [replace(each, chunk_tokens=None) for each in policies]
        chunked = [layer.module for (layer, _), each in zip(layers, policies, strict=True) if each.chunk_tokens]
        if not chunked or self._observer is not None:
            return whole
        # A hook would see chunks of its tensors, without a graph, so a loss made from them would train nothing. Often
        # only one rank has hooks.
        if not any(agree(state.group, {"the call": "forward"}, [any(map(has_user_hook, chunked))])[0]):
            return policies
        warnings.warn(
            "A module inside a checkpointed layer has a hook, its own or a global one, so the layers run on all their "
            "tokens at once. That takes more memory than chunks. Remove the hook, or move it to the layer itself.",
            stacklevel=1,
        )
        return whole

    def mixer(self, layer: Layer) -> Mixer:
        """Make a layer's mixer."""
        if layer.is_linear:
            return LinearMixer.of(self._shard.layout)
        visible, has_indexer = visible_keys(self._shard.layout, layer.pattern), layer.indexer is not None
        observer, keys = self._observer, selectable_keys(layer.pattern, self._shard.longest_document)
        # If no document has more keys than top-k, dense attention is equal and cheaper.
        is_sparse = self._stage.attends_sparsely and keys > self._selector.topk
        selection = partial(Selection, visible=visible, block_size=self._selector.block_size)
        return SoftmaxMixer(
            source=visible,
            selector=self._selector,
            selects=has_indexer and (is_sparse or observer is not None),
            replay=self.replay.keys(layer) if self.replay else None,
            dense=not is_sparse,
            has_loss=has_indexer and self._stage.trains_indexers,
            refetcher=self._refetcher,
            observer=observer and (lambda queries, keys, indices: observer(queries, keys, selection(indices))),
        )

    def convolve(self, hidden: Tensor, weight: Tensor, dilation: int) -> Tensor:
        """Convolve this rank's tokens causally, within their documents."""
        return start_convolution(hidden, weight, self._shard.layout, dilation).wait()

    def report_selection(self, number: int, layer: Layer, indices: Tensor | None) -> None:
        """Pass the indices that a layer has attended to, if any, to the caller's `on_selection`."""
        if self._on_selection is not None and indices is not None:
            selection = Selection(indices, visible_keys(self._shard.layout, layer.pattern), self._selector.block_size)
            call_in_forward_only(self._on_selection, number, selection)

    def begin_backward(self, loss_gradient: Tensor) -> None:
        """Record the gradient of the indexer losses' sum, and arrange the cleanup at the end of backward."""
        self.loss_gradient = loss_gradient
        if self._refetcher is not None:
            self._refetcher.begin_backward()
        # If backward fails, autograd drops its callbacks, and the stack unwinds as it is freed.
        until_the_end = ExitStack()
        until_the_end.enter_context(fast_cpu_products(loss_gradient.device.type))
        # A later backward from a hooked tensor does not pass through here, and has no indexer loss.
        until_the_end.callback(setattr, self, "loss_gradient", None)
        call_after_backward(until_the_end.close)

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


def _looked_up(ngrams: NGrams, shard: BatchShard) -> Tensor:
    """Fetch the embeddings of the n-grams of this rank's tokens, `[1, S, width]`."""
    embeddings: Tensor = ngrams.table(ngrams.rows(shard.history(ngrams.order)))
    return embeddings.flatten(2)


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
