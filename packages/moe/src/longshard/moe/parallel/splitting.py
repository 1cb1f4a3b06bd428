"""`ExpertParallel`, which splits mixtures of experts over ranks, and the `forward` that it gives them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from longshard.collectives import in_backward
from longshard.collectives.internal import call_after_backward
from longshard.context_parallel.internal import hidden_from_selective_checkpoint, saved_tensors_pack_hook
from longshard.dtensor import UserError

from ..block import MoE
from ..matmuls import experts_forward
from ..replay import ChosenExperts
from .dispatch import Dispatch
from .local_experts import LocalExperts
from .routing import Routing


class ExpertParallel:
    """Splits a model's mixtures of experts over ranks. Experts have no capacity, so no token is lost.

    Args:
        decoder: The module around all the layers, whose first output is the hidden states. Each of its calls keeps the
            routers' choices until backward, so that a recomputed layer makes the same ones.
        group: The ranks that split the experts. Each has tokens of its own, and all call the model together.
    """

    def __init__(self, decoder: nn.Module, group: dist.ProcessGroup) -> None:
        self._group, self._routings = group, _RoutingCache(decoder)

    def split(
        self, moe: MoE, forward: Callable[..., Tensor] | None = None, *, is_hooked: Callable[[], bool] = lambda: False
    ) -> None:
        """Drop the other ranks' experts from a mixture, and make it send its tokens to them.

        Args:
            moe: The mixture, which is changed in place.
            forward: What runs this rank's experts if two grouped matmuls cannot. The default is their own `forward`.
            is_hooked: Tells at each call whether a hook inside an activation checkpoint may make a loss from the
                mixture's output. The recomputation then computes that output too.

        Raises:
            UserError: If the number of ranks does not divide that of the experts.
        """
        if (count := len(next(moe.experts.parameters()))) % self._group.size():
            raise UserError(f"{count} experts cannot be split evenly over {self._group.size()} ranks.")
        experts = LocalExperts(moe, self._group.rank(), self._group.size(), forward or experts_forward(moe.experts))
        moe.block.forward = _SplitForward(moe, experts, self._group, self._routings, is_hooked)
        vars(moe.experts)["forward"] = _run_dispatch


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


class _SplitForward:
    """The `forward` of a mixture of experts that is split over ranks."""

    def __init__(
        self,
        moe: MoE,
        experts: LocalExperts,
        group: dist.ProcessGroup,
        routings: _RoutingCache,
        is_hooked: Callable[[], bool],
    ) -> None:
        self._moe, self._experts, self._group, self._routings = moe, experts, group, routings
        self._is_hooked = is_hooked

    # If compiled, forward and recomputation would be different graphs, which save different tensors.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, hidden_states: Tensor, *router_args: object, **router_kwargs: object) -> Tensor:
        """Route the tokens, `[B, S, hidden size]`, and return the sum of the routed and the shared experts' outputs."""
        recomputing, in_forward = in_backward(), self._routings.in_forward
        kept = self._routings.for_backward.pop(self, None) if recomputing else None
        # A recomputed router must choose what it chose in forward, even if its scores have changed in their last bits.
        with nullcontext() if kept is None else ChosenExperts(kept.chosen, self._experts.count * self._group.size()):
            _, weights, chosen = self._moe.route(hidden_states, *router_args, **router_kwargs)

        # Hooks change what is sent in backward. Often only one rank has them, so all ranks act as if they did.
        has_pack_hook = saved_tensors_pack_hook() is not None  # as in a non-reentrant checkpoint
        flags = (has_pack_hook, self._is_hooked())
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

        shared = self._moe.shared_output(hidden_states)
        with hidden_from_selective_checkpoint():
            routed = self._moe.experts(link, work)
        output: Tensor = routed.view_as(hidden_states)
        return output if shared is None else output + shared
