"""Run transformers' routed experts on longshard's grouped matmul, where torch's would fail or be slow.

torch's needs rows that are multiples of 16 bytes. It is also slow in half precision on a CPU that has no instructions
for that, and on Ascend it makes the host wait.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from longshard.kernels.internal import Groups, grouped_linear, has_ascend_kernel, matmul_dtype

_ALIGNMENT = 8
"""The values in 16 bytes of half precision. The experts may compute in that, whichever dtype they have now."""


def experts_forward(experts: nn.Module, device_type: str | None = None) -> Callable[..., Tensor]:
    """Return the experts' `forward`, with longshard's grouped matmul in place of torch's if they need that.

    Args:
        experts: transformers' module of routed experts.
        device_type: The type of device that they will run on. Without it, only their widths count.
    """
    is_aligned = all(width % _ALIGNMENT == 0 for weight in experts.parameters() for width in weight.shape[1:])
    if is_aligned and device_type not in ("cpu", "npu"):
        return experts.forward
    return partial(_forward, experts.forward, is_aligned)


def _forward(
    forward: Callable[..., Tensor], is_aligned: bool, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    # Under autocast, the matmuls may have another dtype than the input.
    may_replace = not is_aligned or _is_slow_in_torch(hidden_states) or torch.is_autocast_enabled("cpu")
    with _OwnGroupedMatmul(is_aligned) if may_replace else nullcontext():
        return forward(hidden_states, *args, **kwargs)


def _is_slow_in_torch(rows: Tensor) -> bool:
    return matmul_dtype(rows) != rows.dtype or has_ascend_kernel(rows)


class _OwnGroupedMatmul(TorchFunctionMode):
    def __init__(self, is_aligned: bool) -> None:
        super().__init__()
        self._is_aligned = is_aligned

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_grouped = getattr(func, "__name__", "") in ("_grouped_mm", "grouped_mm_fallback")
        if is_grouped and (not self._is_aligned or _is_slow_in_torch(args[0])):
            return grouped_linear(args[0], args[1].mT, Groups((kwargs or {})["offs"]))
        return func(*args, **(kwargs or {}))
