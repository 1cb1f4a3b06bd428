"""The start/wait engine: a collective as two autograd nodes, with room for compute between them.

    forward    start: launch the transfer  ...  wait: take its result
    backward   start: take the gradients   ...  wait: launch their exchange

An empty token joins the nodes. Autograd runs the latest node first, so whatever forward computed between start and
wait is what backward computes while the gradients travel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.profiler import record_function

Tensors = tuple[Tensor, ...]


class Transfer:
    """A collective in flight, and the step that turns what it receives into tensors."""

    def __init__(self, work: dist.Work | None, unpack: Callable[[], Tensors]) -> None:
        self._work = work
        self._unpack: Callable[[], Tensors] | None = unpack
        self._result: Tensors = ()

    def result(self) -> Tensors:
        if self._unpack is not None:
            # Only once: on gloo a second wait can write the output again.
            if self._work is not None:
                self._work.wait()
            self._result = self._unpack()
            self._work = self._unpack = None  # frees the send and receive buffers
        return self._result


class Route(Protocol):
    """How tensors travel, and how their gradients travel back. Both directions map tensors one to one."""

    @property
    def name(self) -> str: ...

    def send(self, tensors: Sequence[Tensor]) -> Transfer: ...

    def send_back(self, gradients: Sequence[Tensor]) -> Transfer: ...


@dataclass
class _Link:
    """What the two nodes of one call share. It never refers to their outputs, which would make a cycle."""

    route: Route
    differentiable: tuple[bool, ...]
    exchange: Transfer | None = None


class _Context(FunctionCtx):
    link: _Link


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, link: _Link, *tensors: Tensor) -> Tensor:
        ctx.link = link
        # On the tensors' device, so that both nodes share autograd's queue with the compute between them.
        return tensors[0].new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, _token: Tensor) -> tuple[Tensor | None, ...]:
        exchange, ctx.link.exchange = ctx.link.exchange, None
        assert exchange is not None, "only the wait node consumes the token"
        with record_function(f"longshard::{ctx.link.route.name}.backward_wait"):
            return None, *exchange.result()


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, link: _Link, _token: Tensor, received: Tensors) -> Tensors:
        ctx.link = link
        outputs = tuple(tensor.detach() for tensor in received)
        ctx.mark_non_differentiable(*(t for t, wanted in zip(outputs, link.differentiable, strict=True) if not wanted))
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, *gradients: Tensor) -> tuple[None, Tensor, None]:
        wanted = [gradient for gradient, keep in zip(gradients, ctx.link.differentiable, strict=True) if keep]
        with record_function(f"longshard::{ctx.link.route.name}.backward_start"):
            ctx.link.exchange = ctx.link.route.send_back(wanted)
        return None, wanted[0].new_empty(0), None


class Pending:
    """Tensors on their way. Every rank of the group must start the same transfers in the same order."""

    def __init__(self, tensors: Sequence[Tensor], route: Route) -> None:
        with record_function(f"longshard::{route.name}.start"), torch.no_grad():
            self._transfer = route.send(tensors)
        self._link = _Link(route, tuple(t.requires_grad and torch.is_grad_enabled() for t in tensors))
        sources = [t for t, wanted in zip(tensors, self._link.differentiable, strict=True) if wanted]
        self._token: Tensor | None = None
        if sources:
            self._token = _Start.apply(self._link, *sources)  # type: ignore[no-untyped-call]
        self._outputs: Tensors | None = None

    def wait(self) -> Tensors:
        """One tensor for each that was sent. Later calls return the same ones, so their gradients travel once."""
        with record_function(f"longshard::{self._link.route.name}.wait"), torch.no_grad():
            received = self._transfer.result()
        if self._token is None or not torch.is_grad_enabled():
            return received
        if self._outputs is None:
            self._outputs = _Wait.apply(self._link, self._token, received)  # type: ignore[no-untyped-call]
        return self._outputs
