"""Expert parallelism: each rank holds some of a layer's experts, and tokens are sent to them and back."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

from longshard.collectives import in_backward
from longshard.context_parallel.torch_private import (
    hidden_from_selective_checkpoint,
    output_hooks,
    saved_tensors_pack_hook,
)
from longshard.fully_shard.torch_private import call_after_backward
from longshard.fully_shard.user_hooks import is_user_hook
from longshard.models import ModelSpec, MoE
from longshard.models.transformers_private import is_checkpointed
from longshard.moe.matmuls import forward_for_any_width
from longshard.moe.parallel.dispatch import Dispatch
from longshard.moe.parallel.local_experts import LocalExperts
from longshard.moe.parallel.routing import Routing

from ..modules.upcast_matmuls import with_fast_matmuls

_TOP_K = (torch.topk, Tensor.topk)


def replace_experts(model: nn.Module, spec: ModelSpec, device_type: str, mesh: DeviceMesh | None) -> None:
    """Give the routed experts the device's fast matmuls, and split them over `mesh`, if there is one."""
    routings = None if mesh is None else _RoutingCache(spec.decoder(model))
    for layer in spec.layers(model):
        if (moe := layer.moe) is None:
            continue
        forward = with_fast_matmuls(forward_for_any_width(moe.experts), device_type)
        if mesh is not None and routings is not None:
            experts = LocalExperts(moe, mesh.get_local_rank(), mesh.size(), forward)
            moe.block.forward = ParallelMoE(moe, experts, mesh.get_group(), routings, layer.module)
            forward = _run_dispatch
        vars(moe.experts)["forward"] = forward


def _run_dispatch(link: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
    """Replace the split experts' `forward`. All chunks run in this one call, so FSDP gathers and reduces once."""
    return work(link)


class _RoutingCache:
    """Keeps the routings of each call of the decoder, and makes them available when backward enters that call."""

    def __init__(self, decoder: nn.Module) -> None:
        self.in_forward: dict[object, Routing] | None = None
        """The routings of the current call, by MoE layer, or `None` while the decoder is not running."""
        self.for_backward: dict[object, Routing] = {}
        decoder.register_forward_pre_hook(self._begin)
        decoder.register_forward_hook(self._end)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, *_: object) -> None:
        # This also runs in backward, where a checkpoint around the whole decoder may recompute it before backward has
        # entered it.
        self.in_forward, self.for_backward = {}, {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self, _decoder: nn.Module, _args: object, output: Sequence[Tensor]) -> None:
        routings, self.in_forward = self.in_forward or {}, None
        if output[0].requires_grad:
            output[0].register_hook(partial(self._begin_backward, routings))

    def _begin_backward(self, routings: dict[object, Routing], _gradient: Tensor) -> None:
        self.for_backward = routings
        call_after_backward(routings.clear)


class ParallelMoE:
    """The `forward` of a mixture of experts that is split over ranks. Experts have no capacity, so no token is lost."""

    def __init__(
        self,
        moe: MoE,
        experts: LocalExperts,
        group: dist.ProcessGroup,
        routings: _RoutingCache,
        layer: nn.Module,
    ) -> None:
        self._moe, self._experts, self._group, self._routings = moe, experts, group, routings
        self._layer = layer

    # If compiled, forward and recomputation would be different graphs, which save different tensors.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, hidden_states: Tensor, *router_args: object, **router_kwargs: object) -> Tensor:
        """Route the tokens, `[B, S, hidden size]`, and return the sum of the routed and the shared experts' outputs."""
        recomputing, in_forward = in_backward(), self._routings.in_forward
        kept = self._routings.for_backward.pop(self, None) if recomputing else None
        with nullcontext() if kept is None else _ReplayTopk(kept.chosen, self._experts.count * self._group.size()):
            _, weights, chosen = self._moe.route(hidden_states, *router_args, **router_kwargs)

        # Hooks change what is sent in backward. Often only one rank has them, so all ranks act as if they did.
        has_pack_hook = saved_tensors_pack_hook() is not None  # as in a non-reentrant checkpoint
        # The layer's own hooks are outside its checkpoint.
        readers = [self._moe.experts, self._moe.block, *([] if is_checkpointed(self._layer) else [self._layer])]
        flags = (has_pack_hook, any(is_user_hook(hook) for module in readers for hook in output_hooks(module)))
        tokens = hidden_states.flatten(0, -2)
        with hidden_from_selective_checkpoint():
            routing = kept or Routing(chosen, self._experts.count, tokens.shape[1], self._group, flags)
            if in_forward is not None:
                in_forward[self] = routing
            dispatch = Dispatch(routing, self._experts)
            link = dispatch.connect(tokens, weights, send=not recomputing)

        def work(link: Tensor) -> Tensor:
            output = dispatch.attach(link)
            any_pack_hook, any_hook = routing.counts.any_flags
            dispatch.compute(output, keep=kept is not None or not any_pack_hook)
            if any_hook and output.requires_grad:
                # A non-reentrant checkpoint stops at its last saved tensor, which may be a hook's. `sin` saves one.
                link.detach().requires_grad_().sin()
            return output

        shared = None if self._moe.shared is None else self._moe.shared(hidden_states)
        with hidden_from_selective_checkpoint():
            routed = self._moe.experts(link, work)
        output: Tensor = routed.view_as(hidden_states)
        return output if shared is None else output + shared


class _ReplayTopk(TorchFunctionMode):
    """Makes a recomputed router choose what it chose in forward, even if its scores have changed in their last bits."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        super().__init__()
        self._chosen, self._experts = chosen, experts

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_top_k = func in _TOP_K and args and args[0].shape[-1] == self._experts
        if is_top_k and result.indices.shape == self._chosen.shape:
            # The writes go through `data`, which leaves the version counters alone, since autograd has saved these
            # tensors.
            with hidden_from_selective_checkpoint():
                result.indices.data.copy_(self._chosen)
                result.values.data.copy_(args[0].data.gather(-1, result.indices))
        return result
