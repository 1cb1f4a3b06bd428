"""Split a collective into a start and a wait, which are two autograd nodes with room for compute between them.

    forward    start: launch the transfer  ...  wait: take its result
    backward   start: take the gradients   ...  wait: launch their exchange

An empty dummy tensor connects the two nodes. Autograd runs the latest node first, so backward differentiates the work
between the start and the wait while the gradients are in flight.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self, TypeVar, cast, runtime_checkable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.profiler import record_function

from longshard.dtensor import Assignment, SequenceLayout, UserError

from .torch_private import version_of

Tensors = tuple[Tensor, ...]
_Method = TypeVar("_Method")


def _untraced(method: _Method) -> _Method:
    """Exclude a method from `torch.compile`. The two nodes share a transfer, which a compiled graph cannot hold."""
    return cast(_Method, torch.compiler.disable(method))


class Transfer:
    """A collective in flight, and the step that turns what it receives into tensors."""

    def __init__(self, work: dist.Work | None, unpack: Callable[[], Tensors]) -> None:
        self._work = work
        self._unpack: Callable[[], Tensors] | None = unpack
        self._result: Tensors = ()
        self._versions: list[int] = []

    @property
    def finished(self) -> bool:
        """Whether `result` has been called."""
        return self._unpack is None

    @property
    def modified_in_place(self) -> bool:
        """Whether a tensor that `result` returned has been written to since."""
        return any(version_of(tensor) != version for tensor, version in zip(self._result, self._versions, strict=True))

    def result(self) -> Tensors:
        """Wait for the collective, and return the unpacked tensors. Later calls return the same ones."""
        if self._unpack is not None:
            # Wait only once: on gloo, a second wait can write the output again.
            if self._work is not None:
                self._work.wait()
            self._result = self._unpack()
            self._versions = [version_of(tensor) for tensor in self._result]
            self._work = self._unpack = None  # frees the send and receive buffers
        return self._result


class Route(Protocol):
    """A collective and its backward. Both directions return one tensor for each that they are given."""

    name: str
    """The collective's name in a profile."""

    def send(self, tensors: Sequence[Tensor]) -> Transfer:
        """Launch the forward collective."""

    def send_backward(self, gradients: Sequence[Tensor]) -> Transfer:
        """Launch the collective that turns the outputs' gradients into the inputs'."""


@runtime_checkable
class _OrderedRoute(Protocol):
    """A route that puts tokens into global order."""

    assignment: Assignment


@dataclass
class _SharedState:
    """What the two nodes of one call share. It never refers to their outputs, which would make a cycle."""

    route: Route
    differentiable: tuple[bool, ...]
    exchange: Transfer | None = None


class _Context(FunctionCtx):
    state: _SharedState


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, state: _SharedState, *tensors: Tensor) -> Tensor:
        ctx.state = state
        # The dummy is on the tensors' device, so that both nodes share autograd's queue with the compute between them.
        return tensors[0].new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, _dummy: Tensor) -> tuple[Tensor | None, ...]:
        exchange, ctx.state.exchange = ctx.state.exchange, None
        assert exchange is not None, "only the wait node consumes the dummy tensor"
        with record_function(f"longshard::{ctx.state.route.name}.backward_wait"):
            return None, *exchange.result()


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, state: _SharedState, _dummy: Tensor, received: Tensors) -> Tensors:
        ctx.state = state
        outputs = tuple(tensor.detach() for tensor in received)
        ctx.mark_non_differentiable(*(t for t, wanted in zip(outputs, state.differentiable, strict=True) if not wanted))
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, *gradients: Tensor) -> tuple[None, Tensor, None]:
        wanted = [gradient for gradient, keep in zip(gradients, ctx.state.differentiable, strict=True) if keep]
        with record_function(f"longshard::{ctx.state.route.name}.backward_start"):
            ctx.state.exchange = ctx.state.route.send_backward(wanted)
        return None, wanted[0].new_empty(0), None


class Pending:
    """A differentiable collective that has been started. Call `wait` for its result.

    `start_gather`, `start_fetch`, `start_all_to_all` and `start_exchange` each return one. Every rank of the group must
    start the same transfers in the same order.

    Args:
        tensors: The tensors to send.
        route: The collective to launch.
    """

    _dummy: Tensor | None
    _outputs: Tensors | None

    @_untraced
    def __init__(self, tensors: Sequence[Tensor], route: Route) -> None:
        self._route = route
        with record_function(f"longshard::{route.name}.start"), torch.no_grad():
            self._transfer = route.send(tensors)
        self._connect(tensors)

    @_untraced
    def wait(self, layout: SequenceLayout | None = None) -> Tensors:
        """Wait for the collective.

        Args:
            layout: For a gather or an all-to-all, the order of the tokens, if that was unknown at the start. It must
                have the sizes of the layout that the start was given.

        Returns:
            One tensor for each that was sent. Later calls return the same tensors, so their gradients are sent only
            once.

        Raises:
            UserError: If `layout` has other sizes, comes after the first wait, or is passed for a fetch or an exchange.
        """
        if layout is not None:
            self._reorder(layout)
        with record_function(f"longshard::{self._route.name}.wait"), torch.no_grad():
            received = self._transfer.result()
        if self._dummy is None or not torch.is_grad_enabled():
            return received
        if self._outputs is None:
            self._outputs = _Wait.apply(self._state, self._dummy, received)  # type: ignore[no-untyped-call]
        return self._outputs

    @property
    def modified_in_place(self) -> bool:
        """Whether a tensor that `wait` returned has been written to since."""
        return self._transfer.modified_in_place

    def for_inputs(self, tensors: Sequence[Tensor]) -> Self:
        """Reuse this transfer and its buffers for other tensors that have the same values.

        Args:
            tensors: Tensors that equal those that were sent.

        Returns:
            A `Pending` with the same results, whose gradients go to `tensors`.
        """
        other = copy.copy(self)
        other._connect(tensors)
        return other

    def _reorder(self, layout: SequenceLayout) -> None:
        route = self._route
        if not isinstance(route, _OrderedRoute):
            raise UserError("An exchange of rows has no layout.")
        if layout.assignment.digest != route.assignment.digest:
            if layout.sizes != route.assignment.sizes or self._transfer.finished:
                raise UserError("Only the first wait can choose a layout, and only one with the sizes that were sent.")
            route.assignment = layout.assignment

    def _connect(self, tensors: Sequence[Tensor]) -> None:
        self._state = _SharedState(self._route, tuple(t.requires_grad and torch.is_grad_enabled() for t in tensors))
        self._dummy = self._outputs = None
        if sources := [t for t, wanted in zip(tensors, self._state.differentiable, strict=True) if wanted]:
            self._dummy = _Start.apply(self._state, *sources)  # type: ignore[no-untyped-call]
