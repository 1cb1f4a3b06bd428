"""Faster fp32 matrix products on AMD processors, where torch's default library runs at under half of oneDNN's rate.

torch hands an fp32 product to oneDNN only if that is allowed to round to bf16. On x86, oneDNN does so only with AMX.
Without AMX, the permission changes nothing but the library, and the products stay in fp32.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import torch


@contextmanager
def fast_cpu_products() -> Iterator[None]:
    """Run fp32 products on oneDNN, where that is faster and as exact. The setting is the whole process's."""
    with _on_onednn() if _stays_exact() else nullcontext():
        yield


@contextmanager
def _on_onednn() -> Iterator[None]:
    setting = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, setting.fp32_precision = setting.fp32_precision, "bf16"
    try:
        yield
    finally:
        setting.fp32_precision = before


@cache
def _stays_exact() -> bool:
    if not torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
        return False
    # Tried too, in case a later oneDNN learns to round here.
    with _on_onednn(), torch.autocast("cpu", enabled=False):
        fine = torch.full((256, 256), 1 + 2**-20, dtype=torch.float32, device="cpu")
        return torch.equal(fine @ torch.eye(256, dtype=torch.float32, device="cpu"), fine)
