"""A transfer that later boundaries may use, if they are given the very values that it carries."""

import weakref
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from longshard.collectives import Pending
from longshard.dtensor import SequenceLayout

from .hops import Hop


class SharedTransfer:
    """It never keeps its source alive, and lets its buffers go when the source's memory is freed."""

    def __init__(self, source: Tensor, hop: Hop, pending: Pending, serial: int) -> None:
        self.hop = hop
        self.serial = serial
        """The same on every rank, so that they can tell whether they mean the same transfer."""
        self.users = 0
        self._storage = weakref.ref(storage_of(source), self.releaser())
        self._view, self._version = _view(source), _version(source)
        self._values: Pending | None = pending.for_inputs([source.detach()])
        self._order: int | None = None
        # The autograd graph may hold the source's memory, so only the source itself may hold the graph.
        self._with_gradient = WeakIdKeyDictionary()
        if source.requires_grad and not source.is_leaf and torch.is_grad_enabled():
            self._with_gradient[source] = pending

    @property
    def orphaned(self) -> bool:
        return self._storage() is None

    def is_of(self, tensor: Tensor) -> bool:
        return self._storage() is storage_of(tensor) and self._view == _view(tensor)

    def carries(self, tensor: Tensor) -> bool:
        # An in-place write keeps a tensor's identity. An inference tensor has no version that would betray one.
        return self.is_of(tensor) and self._version is not None and self._version == _version(tensor)

    def offer(self, tensor: Tensor, hop: Hop, layout: SequenceLayout | None) -> tuple[Pending, bool] | None:
        """The transfer, if it serves, and whether its gradient goes to `tensor` already."""
        if self._values is None or hop != self.hop or not self.carries(tensor):
            return None
        if self._values.written_to or self._order not in (None, _order(layout)):
            return None
        return (self._with_gradient[tensor], True) if tensor in self._with_gradient else (self._values, False)

    def settle_order(self, layout: SequenceLayout | None) -> None:
        self._order = _order(layout)

    def release(self) -> None:
        self._values = None
        self._with_gradient.clear()

    def releaser(self) -> Callable[..., None]:
        """A callback for hooks and finalizers, which does not keep the transfer alive."""
        method = weakref.WeakMethod(self.release)

        def release(*_: object) -> None:
            if (bound := method()) is not None:
                bound()

        return release


class Source(Protocol):
    """Where a boundary looks for a transfer before it starts its own."""

    def find(self, tensor: Tensor) -> SharedTransfer | None: ...


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    return _local(tensor).untyped_storage()


def _local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    # The result of an asynchronous redistribute has no memory of its own until it is awaited.
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


def _view(tensor: Tensor) -> tuple[object, ...]:
    local = _local(tensor)
    return local.storage_offset(), local.shape, local.stride(), local.dtype, getattr(tensor, "placements", None)


def _version(tensor: Tensor) -> tuple[int, int] | None:
    return None if tensor.is_inference() else (tensor._version, _local(tensor)._version)


def _order(layout: SequenceLayout | None) -> int:
    return 0 if layout is None else layout.assignment.digest
