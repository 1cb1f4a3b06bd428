"""The device's memory, and the host's pinned memory.

A device tensor points at no real memory. Its storage has a `Block`, which holds a CPU storage with the values, or a
meta storage if there are none.
"""

import functools
import itertools
import weakref

import torch
from torch.utils._device import _device_constructors

from . import log

CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ADDRESSES = itertools.count(2**40, 2**40)
_resize, _size = torch.UntypedStorage.resize_, torch.UntypedStorage.size


class Block:
    """One allocation. It counts as held for as long as it lives."""

    def __init__(self, values):
        self.values, self._site, self._bytes = values, log.calling_site(), 0
        self._count(values.nbytes())

    def resize(self, size):
        _resize(self.values, size)
        self._count(size)

    def forget_values(self):
        self.values = torch.UntypedStorage(self.values.nbytes(), device="meta")

    def _count(self, size, count_bytes=log.count_bytes):  # bound early, for blocks that outlive the modules
        count_bytes(self._site, size - self._bytes)
        self._bytes = size

    def __del__(self):
        self._count(0)


def on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type not in ("cpu", "meta")


def block_of(tensor):
    return tensor.untyped_storage().block


def backing(tensor):
    """Return the CPU or meta tensor that shares a device tensor's values."""
    values = block_of(tensor).values
    if tensor.numel() and not values.nbytes():
        raise RuntimeError("This tensor's memory has been freed.")
    empty = torch.empty(0, dtype=tensor.dtype, device=values.device)
    return empty.set_(values, tensor.storage_offset(), tensor.shape, tensor.stride())


def to_device(source, tensor=None):
    """Return a device tensor that takes over the storage of a CPU or meta tensor. It is `tensor`, if that is given."""
    tensor = torch._C._acc.create_empty_tensor((0,), source.dtype) if tensor is None else tensor
    values = source.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(next(_ADDRESSES), tensor.device, values.nbytes())
    storage.block = Block(values)
    geometry = source.storage_offset(), source.shape, source.stride()
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *geometry)


def pin(tensor):
    storage = tensor.untyped_storage()
    storage.pinned = True
    size = 1 << (storage.nbytes() - 1).bit_length()  # as torch's allocator rounds it
    log.count_pinned_bytes(size)
    weakref.finalize(storage, log.count_pinned_bytes, -size)
    return tensor


def is_pinned(tensor, device=None):
    return getattr(tensor.untyped_storage(), "pinned", False)


def install():
    # FSDP2 frees and refills parameters through their storage.
    def resize(storage, size):
        storage.block.resize(size) if hasattr(storage, "block") else _resize(storage, size)
        return storage

    torch.UntypedStorage.resize_ = resize
    torch.UntypedStorage.size = lambda storage: _size(storage.block.values if hasattr(storage, "block") else storage)

    # A device that is written in Python cannot give torch an allocator for pinned memory.
    _device_constructors()  # `with torch.device(...)` must list the factories before they are wrapped
    torch.Tensor.is_pinned = is_pinned
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor if is_pinned(tensor) else pin(tensor.clone())
    for name in ("empty", "empty_like", "empty_strided", "zeros", "zeros_like", "full", "tensor"):
        setattr(torch, name, _pinning(getattr(torch, name)))
    for name in ("new_empty", "new_zeros"):
        setattr(torch.Tensor, name, _pinning(getattr(torch.Tensor, name)))


def _pinning(factory):
    @functools.wraps(factory)
    def create(*args, pin_memory=False, **kwargs):
        tensor = factory(*args, **kwargs)
        if pin_memory and not tensor.is_cpu:
            raise RuntimeError("Only CPU tensors can be pinned.")
        return pin(tensor) if pin_memory else tensor

    return create
