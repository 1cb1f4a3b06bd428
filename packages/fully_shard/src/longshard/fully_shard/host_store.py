"""Offload the tensors that backward needs to pinned host memory, layer by layer, without blocking the host.

Copies run on a side stream. A layer's tensors leave while the next layer computes, and return while the next layer
runs its backward. Device memory is allocated and freed on the compute stream only, after that has waited for the copy.
`record_stream` would instead let a host that runs ahead of the device allocate for many layers at once.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from longshard.dtensor import get_device_handle


@cache
def _copy_stream(device: torch.device) -> torch.Stream:
    stream: torch.Stream = get_device_handle(device.type).Stream(device)
    return stream


class _Copy:
    """A saved tensor, which is on the host and sometimes also on the device."""

    def __init__(self, tensor: Tensor) -> None:
        self.source = weakref.ref(tensor)
        self._device = tensor.device
        self._copied: torch.Event | None = None
        self._on_device: Tensor | None = tensor.detach()
        self._on_host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        self._copy(self._on_host, self._on_device)

    def release(self) -> None:
        """Free the copy on the device."""
        self._wait()
        self._on_device = None

    __del__ = release

    def prefetch(self) -> Tensor:
        if self._on_device is None:
            self._on_device = torch.empty_like(self._on_host, device=self._device)
            self._copy(self._on_device, self._on_host)
        return self._on_device

    def fetch(self) -> Tensor:
        tensor = self.prefetch()
        self._wait()
        return tensor

    def _copy(self, target: Tensor, source: Tensor) -> None:
        devices, stream = get_device_handle(self._device.type), _copy_stream(self._device)
        stream.wait_stream(devices.current_stream(self._device))
        with devices.stream(stream):
            target.copy_(source, non_blocking=True)
            self._copied = stream.record_event()

    def _wait(self) -> None:
        if self._copied is not None:
            get_device_handle(self._device.type).current_stream(self._device).wait_event(self._copied)
            self._copied = None


_Layer = weakref.WeakValueDictionary[int, _Copy]
"""A layer's copies, by the `id` of their sources. Autograd owns them, and frees each after its last use."""


class HostStore:
    """Moves the saved tensors of one forward pass to the host. The last layer's stay on the device too."""

    def __init__(self) -> None:
        self._previous = _Layer()

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Offload what one layer's forward saves. A tensor that it or the previous layer has saved is copied once."""
        previous, current = self._previous, _Layer()

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            if tensor.is_cpu or not tensor.numel():
                return tensor.detach().detach
            copy = current.get(id(tensor)) or previous.get(id(tensor))
            if copy is None or copy.source() is not tensor:
                copy = _Copy(tensor)
            current[id(tensor)] = copy
            return partial(unpack, copy)

        def unpack(copy: _Copy) -> Tensor:
            tensor = copy.fetch()
            for each in current.values():
                each.prefetch()
            for each in previous.values():
                each.prefetch()
            return tensor

        with saved_tensors_hooks(pack, lambda fetch: fetch()):
            yield
        for copy in previous.values():
            copy.release()
        self._previous = current
