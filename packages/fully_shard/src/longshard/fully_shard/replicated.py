"""Parameters that every rank keeps whole.

Outside forward and backward they are `Replicate()` DTensors. Inside, the module computes with *proxies*. These are the
outputs of one autograd node for the unit, whose backward gets all their gradients at once and launches the all-reduce.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.distributed.tensor import DTensor

from longshard.collectives import in_backward
from longshard.collectives.internal import call_after_backward
from longshard.dtensor import as_dtensor

from .grad_ready import wait_grad_handle
from .locations import ParamLocation
from .reduction import Reducer
from .source_layout import SourceShardMetaInfo
from .tensors import apply_to_tensors, local_part
from .unused import record_use


@dataclass(frozen=True)
class Replica:
    """A replicated parameter: where it is registered, and its tensor- or expert-parallel layout, if it has one."""

    locations: list[ParamLocation]
    source: SourceShardMetaInfo | None

    def make_proxy(self, param: Tensor) -> Tensor:
        """Return the tensor that the module computes with. It shares the parameter's memory."""
        local = local_part(param).detach()
        if self.source is None or not self.source.origin_is_dtensor:
            return local
        return as_dtensor(local, self.source.mesh, self.source.placements, param.shape)

    def local_gradient(self, gradient: Tensor | None, param: Tensor) -> Tensor:
        """Return a proxy's gradient as a plain tensor, with zeros if it has none."""
        if gradient is None:  # unused here, but perhaps not on another rank
            return torch.zeros_like(local_part(param))
        if isinstance(gradient, DTensor) and self.source is not None:
            return gradient.redistribute(placements=self.source.placements).to_local()
        return gradient


class ReplicatedParams:
    """The hooks that swap one module's replicated parameters for proxies during forward and backward."""

    def __init__(self, module: nn.Module, replicas: Sequence[Replica], reducer: Reducer) -> None:
        self.replicas, self.reducer = replicas, reducer
        self.params: list[Tensor] = []
        self.in_backward_pass = False
        self._running: list[tuple[_ForwardCall, list[Tensor]]] = []
        module.register_forward_pre_hook(self._pre_hook, prepend=True)
        module.register_forward_hook(self._post_hook, always_call=True)

    def installed(self) -> list[Tensor]:
        """Return the tensors that are registered now: either the parameters or their proxies."""
        return [replica.locations[0].get() for replica in self.replicas]

    def install(self, tensors: Sequence[Tensor]) -> None:
        """Register these tensors in place of the current ones."""
        for replica, tensor in zip(self.replicas, tensors, strict=True):
            for location in replica.locations:
                location.set(tensor)

    def end_backward(self) -> None:
        """Restore the parameters, and wait for their gradients."""
        self.install(self.params)
        self.in_backward_pass = False
        wait_grad_handle()

    def _pre_hook(self, _module: nn.Module, _args: object) -> None:
        # A failed backward has left its proxies and a reduction behind.
        if self.in_backward_pass and not in_backward():
            self.end_backward()
        installed = self.installed()
        # Read the parameters again, since `to_empty` and `load_state_dict(assign=True)` replace them. A recomputation
        # instead finds the proxies of the forward that it repeats.
        if all(isinstance(tensor, nn.Parameter) for tensor in installed):
            self.params = installed
        dummy, *proxies = _MakeProxies.apply(self, *self.params)  # type: ignore[no-untyped-call]
        self._running.append((_ForwardCall(self, dummy, proxies), installed))
        self.install(proxies)

    def _post_hook(self, _module: nn.Module, _args: object, output: object) -> object:
        if not self._running:  # an earlier pre-hook raised
            return output
        call, installed = self._running.pop()
        self.install(installed)
        return apply_to_tensors(call.attach, output) if torch.is_grad_enabled() else output


@dataclass(frozen=True)
class _ForwardCall:
    """The proxies of one forward call, and an empty dummy output of the node that made them."""

    unit: ReplicatedParams
    dummy: Tensor
    proxies: list[Tensor]

    def attach(self, output: Tensor) -> Tensor:
        """Make an output depend on the dummy, so that backward reduces even on a rank that used no proxy."""
        if not output.requires_grad:
            return output
        attached: Tensor = _AttachOutput.apply(self, self.dummy, output)  # type: ignore[no-untyped-call]
        return attached


class _Context(FunctionCtx):
    unit: ReplicatedParams
    params: tuple[Tensor, ...]
    call: _ForwardCall


class _MakeProxies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, unit: ReplicatedParams, *params: Tensor) -> tuple[Tensor, ...]:
        ctx.unit, ctx.params = unit, params
        ctx.set_materialize_grads(False)
        proxies = [replica.make_proxy(param) for replica, param in zip(unit.replicas, params, strict=True)]
        ctx.mark_non_differentiable(*(t for t, param in zip(proxies, params, strict=True) if not param.requires_grad))
        return torch.empty(0, device=proxies[0].device), *proxies

    @staticmethod
    def backward(ctx: _Context, d_dummy: Tensor | None, *gradients: Tensor | None) -> tuple[None, ...]:
        for param, gradient in zip(ctx.params, gradients, strict=True):
            record_use(param, gradient is not None)
        triples = zip(ctx.unit.replicas, gradients, ctx.params, strict=True)
        ctx.unit.reducer.launch({p: replica.local_gradient(g, p) for replica, g, p in triples if p.requires_grad})
        # A reentrant checkpoint inside the unit gets here without the dummy, while the rest still needs the proxies.
        if d_dummy is not None:
            ctx.unit.install(ctx.params)
        call_after_backward(wait_grad_handle)
        return (None,) * (1 + len(gradients))


class _AttachOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, call: _ForwardCall, _dummy: Tensor, output: Tensor) -> Tensor:
        ctx.call = call
        return output.detach()

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[None, Tensor, Tensor]:
        # A checkpoint inside the unit computes again, without passing through the unit's hooks.
        ctx.call.unit.install(ctx.call.proxies)
        ctx.call.unit.in_backward_pass = True
        call_after_backward(ctx.call.unit.end_backward)
        return None, torch.empty_like(ctx.call.dummy), gradient
