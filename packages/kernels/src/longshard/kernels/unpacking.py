"""Upcast a packed weight with the device's fastest kernel."""

import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from .backend import CallKind
from .choice import usable_backend
from .packing import Packing
from .tiled import unpacking as portable

Unpack = Callable[[Tensor, Packing, Tensor], None]


def unpacked(packed: Tensor, packing: Packing, dtype: torch.dtype) -> Tensor:
    """Compute a packed weight's values: each code times its factor in fp32, rounded to `packing.dtype`.

    Args:
        packed: uint8 `[..., row_bytes]`.
        packing: Its layout.
        dtype: The dtype of the result.

    Returns:
        `[..., columns]`.
    """
    rounded = min(packing.dtype, dtype, torch.float32, key=lambda each: each.itemsize)
    output = packed.new_empty(*packed.shape[:-1], packing.columns, dtype=rounded)
    unpack = _fastest(packed.device, rounded, packing.bits, packing.factor_size)
    unpack(packed.contiguous().view(-1, packing.row_bytes), packing, output.view(-1, packing.columns))
    return output.to(dtype)


@cache
def _fastest(device: torch.device, dtype: torch.dtype, bits: int, factor_size: int) -> Unpack:
    for name in ("numba", "triton"):
        if backend := usable_backend(name, CallKind("unpack", device, dtype)):
            unpack: Unpack = backend.unpack
            if _is_exact(
                unpack, Packing(bits=bits, columns=2048 // bits, block=32, factor_size=factor_size, dtype=dtype), device
            ):
                return unpack
            warnings.warn(
                f"The {name} backend upcasts FP{bits} wrongly, so torch does it.", RuntimeWarning, stacklevel=1
            )
    return portable.unpack


def _is_exact(unpack: Unpack, packing: Packing, device: torch.device) -> bool:
    """Compare a kernel with torch's operators on every code, as each backend is checked at its first use."""
    steps = torch.arange(packing.blocks, device="cpu")[None]
    factors = (120 + steps).byte() if packing.factor_size == 1 else 1 / (3 + steps)
    packed = packing.pack(torch.arange(256, device="cpu").byte()[None], factors)
    expected = packed.new_empty(1, packing.columns, dtype=packing.dtype)
    portable.unpack(packed, packing, expected)
    unpack(packed.to(device), packing, found := torch.empty_like(expected, device=device))
    return torch.equal(found.cpu(), expected)
