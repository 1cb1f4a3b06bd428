"""A transfer that later boundaries can reuse, if they receive the same values that it was started on."""

import weakref
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from longshard.collectives import Pending
from longshard.collectives.internal import version_of
from longshard.dtensor import SequenceLayout

from ..torch_private import awaited
from .collective import Collective


class SharedTransfer:
    """A started collective, with the identity of its source tensor. Its buffers are freed with that tensor's memory.

    Args:
        source: The tensor that was sent.
        collective: The collective that was started.
        pending: Its result.
        serial: A number that is the same on every rank, by which the ranks check that they reuse the same transfer.
    """

    def __init__(self, source: Tensor, collective: Collective, pending: Pending, serial: int) -> None:
        self.collective = collective
        self.serial = serial
        self.users = 0
        self._storage = weakref.ref(storage_of(source), self.release_callback())
        self._view, self._version = _view(source), _version(source)
        self._values: Pending | None = pending.for_inputs([source.detach()])
        self._order: int | None = None
        # The autograd graph may hold the source's memory, so only the source itself may hold the graph.
        self._with_gradient = WeakIdKeyDictionary()
        if source.requires_grad and not source.is_leaf and torch.is_grad_enabled():
            self._with_gradient[source] = pending

    @property
    def orphaned(self) -> bool:
        """Whether the source's memory has been freed."""
        return self._storage() is None

    def has_source(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is the same view of the same storage as the source.

        Args:
            tensor: A plain tensor or a DTensor.
        """
        return self._storage() is storage_of(tensor) and self._view == _view(tensor)

    def has_values_of(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is the source, and has not been written to since the transfer started.

        Args:
            tensor: A plain tensor or a DTensor.
        """
        # An in-place write keeps a tensor's identity, and an inference tensor has no version counter to reveal it.
        return self.has_source(tensor) and self._version is not None and self._version == _version(tensor)

    def reusable_for(
        self, tensor: Tensor, collective: Collective, layout: SequenceLayout | None
    ) -> tuple[Pending, bool] | None:
        """Check whether a boundary can use this transfer in place of a new one.

        Args:
            tensor: The tensor that the boundary would send.
            collective: The collective that it would start.
            layout: The layout of its call, if there is one.

        Returns:
            The transfer's `Pending`, and whether its gradient already goes to `tensor`. `None` if it cannot be used.
        """
        if self._values is None or collective != self.collective or not self.has_values_of(tensor):
            return None
        if self._values.modified_in_place or self._order not in (None, _order(layout)):
            return None
        return (self._with_gradient[tensor], True) if tensor in self._with_gradient else (self._values, False)

    def set_order(self, layout: SequenceLayout | None) -> None:
        """Record that the result has the token order of `layout`, so that it is not reused for another order.

        Args:
            layout: The call's layout, if it has one.
        """
        self._order = _order(layout)

    def release(self) -> None:
        """Drop the references to the buffers. The transfer cannot be reused afterwards."""
        self._values = None
        self._with_gradient.clear()

    def release_callback(self) -> Callable[..., None]:
        """Return a callback for hooks and finalizers that calls `release`, without keeping the transfer alive."""
        method = weakref.WeakMethod(self.release)

        def release(*_: object) -> None:
            if (bound := method()) is not None:
                bound()

        return release


class TransferStore(Protocol):
    """A handoff or a cache, in which a boundary looks for a transfer before it starts its own."""

    def find(self, tensor: Tensor) -> SharedTransfer | None:
        """Return a transfer that may have been started on `tensor`, if there is one."""


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    """Get the memory behind a tensor.

    Args:
        tensor: A plain tensor or a DTensor.

    Returns:
        The storage of its local values.
    """
    return _local(tensor).untyped_storage()


def _local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return awaited(local)


def _view(tensor: Tensor) -> tuple[object, ...]:
    local = _local(tensor)
    return local.storage_offset(), local.shape, local.stride(), local.dtype, getattr(tensor, "placements", None)


def _version(tensor: Tensor) -> tuple[int, int] | None:
    return None if tensor.is_inference() else (version_of(tensor), version_of(_local(tensor)))


def _order(layout: SequenceLayout | None) -> int:
    return 0 if layout is None else layout.assignment.digest
