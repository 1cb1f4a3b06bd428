"""Avoid torch's slow matmuls on a CPU.

If the processor has no instructions for a half-precision dtype, matmuls in that dtype are tens of times slower than in
fp32.

On AMD processors, torch's default library runs fp32 matmuls at half of oneDNN's rate. torch hands an fp32 matmul to
oneDNN only if oneDNN is allowed to downcast to bf16. On x86, oneDNN downcasts only with AMX. Without AMX, the
permission changes nothing but the library, and the matmuls stay in fp32.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from threading import RLock

import torch
from torch import Tensor

_LOCK = RLock()
_BEFORE: list[str] = []
"""The setting as each open block found it. Blocks may end in any order, so the last to end restores the first's."""


def matmul_dtype(tensor: Tensor, dtype: torch.dtype | None = None) -> torch.dtype:
    """Return the dtype to run a matmul in: `dtype` (by default the tensor's), or fp32 if the device is slow at that."""
    dtype = dtype or tensor.dtype
    return (
        torch.float32
        if tensor.is_cpu and dtype.itemsize == 2 and not _has_instructions(dtype == torch.bfloat16)
        else dtype
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_instructions(bf16: bool) -> bool:
    return _native_dtypes()[bf16]


@cache
def _native_dtypes() -> tuple[bool, bool]:
    """Return whether this CPU has matmul instructions for fp16, and for bf16."""
    if not torch.backends.mkldnn.is_available():
        return False, False
    # With AVX-512 but without its bf16 instructions, oneDNN emulates them.
    emulated = torch.backends.cpu.get_cpu_capability() == "AVX512" and not torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_fp16_supported(), torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated


@contextmanager
def fast_cpu_products(device_type: str = "cpu") -> Iterator[None]:
    """Run fp32 matmuls on oneDNN inside this block, on processors where that is faster and just as exact.

    Those processors have AVX-512 BF16 and no AMX, as AMD's do. The block sets
    `torch.backends.mkldnn.matmul.fp32_precision`, which holds for the whole process. Inside it, torch's older
    `get_float32_matmul_precision()` raises an error.

    Args:
        device_type: The type of the device that the block computes on. For any but `"cpu"`, nothing changes.
    """
    with _on_onednn() if device_type == "cpu" and _stays_exact() else nullcontext():
        yield


@contextmanager
def _on_onednn() -> Iterator[None]:
    setting = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with _LOCK:
        _BEFORE.append(setting.fp32_precision)
        setting.fp32_precision = "bf16"
    try:
        yield
    finally:
        with _LOCK:
            setting.fp32_precision = _BEFORE.pop()


@cache
def _stays_exact() -> bool:
    if not _native_dtypes()[1] or not torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
        return False
    # The result is also tested, in case a later oneDNN does downcast on such a processor.
    with _on_onednn(), torch.autocast("cpu", enabled=False):
        fine = torch.full((256, 256), 1 + 2**-20, dtype=torch.float32, device="cpu")
        return torch.equal(fine @ torch.eye(256, dtype=torch.float32, device="cpu"), fine)
