"""The replacement for a decoder layer's `forward`. A checkpointed layer with many tokens runs as a `ChunkedLayer`.

The parts before and after attention are both the layer's own `forward`: once stopped at attention, and once given
attention's output. So nothing here depends on where a model type has its norms, or on the shape of its residual stream.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from longshard.collectives import agree, in_backward
from longshard.context_parallel.torch_private import module_hooks, saved_tensors_pack_hook
from longshard.dsa.chunks import ChunkedLayer
from longshard.dtensor.torch_private import tree_leaves, tree_map_only
from longshard.fully_shard.fsdp2 import call_with_inner_units
from longshard.fully_shard.user_hooks import is_user_hook
from longshard.models import Layer
from longshard.models.transformers_private import has_default_checkpoint, is_checkpointed, without_checkpoint

from ..batches.sharding import BatchShard
from .forward_pass import ForwardPass
from .state import ParallelState

_CPU_TOKENS, _ACCELERATOR_TOKENS = 4096, 8192
Arguments = TypeVar("Arguments")


def chunk_tokens(tokens: int, longest_document: int, *, on_cpu: bool) -> int:
    """Choose the chunk size for a rank that has `tokens` tokens. If they fit in two chunks, they are not split."""
    # Each chunk makes one pass over all the keys that it sees. On a CPU that cost matters, so longer documents get
    # larger chunks.
    size = max(_CPU_TOKENS, longest_document // 32) if on_cpu else _ACCELERATOR_TOKENS
    return size if tokens > 2 * size else tokens


def agreed_chunk_tokens(model: nn.Module, state: ParallelState, shard: BatchShard, *, evaluates: bool) -> int | None:
    """Choose the chunk size of this forward pass, the same on all ranks, or `None` if no layer runs in chunks.

    A pass that only `evaluates` has nothing to recompute, so its layers need no checkpoints to run in chunks.
    """
    size = chunk_tokens(shard.most_tokens, shard.longest_document, on_cpu=state.mesh.device_type == "cpu")
    # Where only the indexers train, torch's checkpoint would run the experts again to reach the streams' last mixing,
    # and FSDP would hold them until backward ends. A chunked layer recomputes nothing there, so even one chunk helps.
    even_one_chunk = state.offload_activations or (state.sizes.mixes_streams and not state.stage.trains_model)
    if not (evaluates or torch.is_grad_enabled()) or (size == shard.most_tokens and not even_one_chunk):
        return None
    layers = [layer.module for layer in state.spec.layers(model) if evaluates or is_checkpointed(layer.module)]
    if not layers:
        return None
    # A hook would see chunks of its tensors, without a graph, so a loss made from them would train nothing. Often only
    # one rank has hooks, on modules or on saved tensors. The others must do as it does, since the collectives differ.
    hooks = [hook for layer in layers for module in list(layer.modules())[1:] for hook in module_hooks(module)]
    local = [any(map(is_user_hook, hooks)), saved_tensors_pack_hook() is not None]
    on_modules, on_saved_tensors = map(any, agree(state.group, {"the call": "forward"}, local))
    if on_modules:
        warnings.warn(
            "A module inside a checkpointed layer has a hook, its own or a global one, so the layers run on all their "
            "tokens at once. That takes more memory than chunks. Remove the hook, or move it to the layer itself.",
            stacklevel=1,
        )
    return None if on_modules or on_saved_tensors else size


class _ReachedAttention(Exception):
    """Ends a layer's forward early. Its argument is attention's input."""


def _stop(normed: Tensor) -> NoReturn:
    raise _ReachedAttention(normed)


def _slice_tokens(arguments: Arguments, rows: slice, shape: torch.Size) -> Arguments:
    """Slice the tensors whose shapes begin with `shape`, which is `[B, S]`: positions, token ids and rotary angles."""
    cut = tree_map_only(Tensor, lambda tensor: tensor[:, rows] if tensor.shape[:2] == shape else tensor, arguments)
    return cast(Arguments, cut)


class LayerForward:
    """Runs a decoder layer in chunks, or with offloaded activations, where it can, and otherwise as it is.

    Args:
        number: The layer's index.
        layer: The layer and its submodules.
        state: The parallelized model's settings.
        splits_experts: Whether the layer's experts are split over ranks. They then need all tokens in one call.
    """

    def __init__(self, number: int, layer: Layer, state: ParallelState, splits_experts: bool) -> None:
        self._number, self._layer, self._spec = number, layer, state.spec
        self._splits_experts = splits_experts
        self._patched: Callable[..., Any] | None = vars(layer.module).get("forward")  # by another library

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Take the arguments of the layer's own `forward`, among which is the `forward_pass`."""
        forward_pass = kwargs.get("forward_pass")
        if forward_pass is None or (forward_pass.chunk_tokens is None and forward_pass.host_store is None):
            return self._forward(*args, **kwargs)
        return self._chunked_or_offloaded(forward_pass, args, kwargs)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        module = self._layer.module
        return self._patched(*args, **kwargs) if self._patched else type(module).forward(module, *args, **kwargs)

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def _chunked_or_offloaded(self, forward_pass: ForwardPass, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the layer in the way that saves most memory. All ranks must choose alike, or their collectives differ."""
        # A checkpoint around several layers, or the user's saved-tensor hooks, would decide what is saved instead.
        controls_saving = torch.is_grad_enabled() and not in_backward() and saved_tensors_pack_hook() is None
        if not (forward_pass.attention or (controls_saving and is_checkpointed(self._layer.module))):
            return self._forward(*args, **kwargs)
        with forward_pass.host_store.saving() if forward_pass.host_store else nullcontext():
            if args and self._can_run_in_chunks(forward_pass, args[0], tree_leaves((args[1:], kwargs))):
                return self._in_chunks(forward_pass, args[0], args[1:], dict(kwargs))
            return self._forward(*args, **kwargs)

    def _can_run_in_chunks(self, forward_pass: ForwardPass, hidden: Tensor, arguments: list[object]) -> bool:
        stage, device_type = forward_pass.stage, hidden.device.type
        observed = forward_pass.observer is not None and (self._layer.indexer or self._spec.shared_topk_argument)
        if forward_pass.chunk_tokens is None or observed:
            return False
        if forward_pass.attention:
            return True
        if self._splits_experts and stage.trains_model and forward_pass.host_store is None and hidden.ndim == 3:
            # Chunks would save attention's output, which doubles what a layer with one residual stream saves.
            return False
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else hidden.dtype
        if dtype == torch.float16 and stage.trains_indexers and self._layer.indexer is not None:
            return False  # the indexer's gradients need the loss scale, which forward does not know
        differentiable = any(isinstance(each, Tensor) and each.requires_grad for each in arguments)
        return has_default_checkpoint(self._layer.module) and not differentiable

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _in_chunks(
        self, forward_pass: ForwardPass, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        layer, stage, shared_argument = self._layer, forward_pass.stage, self._spec.shared_topk_argument
        shared_indices = kwargs.pop(shared_argument, None) if shared_argument else None  # so backward does not hold it
        shape, has_indexer = hidden.shape[:2], layer.indexer is not None

        def run(hidden: Tensor, rows: slice, attention: Callable[[Tensor], Tensor]) -> Tensor:
            chunk_args, chunk_kwargs = _slice_tokens((args, kwargs), rows, shape)
            with without_checkpoint(layer.module):
                result = self._forward(hidden, *chunk_args, **chunk_kwargs, attention_override=attention)
            return cast(Tensor, result[0] if shared_argument else result)

        def before(hidden: Tensor, rows: slice) -> Tensor:
            try:
                run(hidden, rows, _stop)
            except _ReachedAttention as reached:
                normed: Tensor = reached.args[0]
            return normed

        def after(hidden: Tensor, attended: Tensor, rows: slice) -> Tensor:
            return run(hidden, rows, lambda _: attended)

        assert forward_pass.chunk_tokens is not None
        chunked = ChunkedLayer(
            before=before,
            steps=lambda normed, rows: self._spec.attention(
                layer.attention, normed, _slice_tokens(kwargs["position_embeddings"], rows, shape)
            ),
            after=(lambda _, attended, _rows: attended) if self._splits_experts else after,
            layout=forward_pass.layout,
            pattern=layer.pattern,
            chunk_tokens=forward_pass.chunk_tokens,
            topk=forward_pass.topk if has_indexer and forward_pass.attends_sparsely(layer.pattern) else None,
            loss_factor=forward_pass.token_share if has_indexer and stage.trains_indexers else None,
            recomputes=stage.trains_model,
            # Recomputing attention over a window and entries is faster than copying its large output to the host.
            keeps_output=forward_pass.host_store is not None and layer.pattern is None,
        )

        def run_layer(hidden: Tensor) -> tuple[Tensor, Tensor | None]:
            trained = [p for p in layer.module.parameters() if p.requires_grad and not isinstance(p, DTensor)]
            given = forward_pass.window(layer.pattern, hidden.device) if has_indexer else shared_indices
            output, loss, indices = chunked(hidden, given, trained)
            forward_pass.report_selection(self._number, indices)
            output = output if loss is None else forward_pass.attach_loss(self._number, output, loss)
            if self._splits_experts:
                rest = partial(checkpoint, after, use_reentrant=False) if stage.trains_model else after
                output = rest(hidden, output, slice(None))
            return output, indices

        outside = layer.moe.block.modules() if layer.moe and self._splits_experts else ()
        result = call_with_inner_units(run_layer, hidden, layer.module, excluded=set(outside))
        return result if shared_argument else result[0]
