"""Run transformers' routed experts at any width. torch's grouped matmul needs rows that are multiples of 16 bytes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from longshard.kernels.grouped_matmul import Groups, grouped_linear

_ALIGNMENT = 8
"""The values in 16 bytes of half precision. The experts may compute in that, whichever dtype they have now."""


def forward_for_any_width(experts: nn.Module) -> Callable[..., Tensor]:
    """Return the experts' `forward`, with longshard's grouped matmul in place of torch's if their widths need that."""
    widths = [width for weight in experts.parameters() for width in weight.shape[1:]]
    if all(width % _ALIGNMENT == 0 for width in widths):
        return experts.forward
    return partial(_with_own_matmul, experts.forward)


def _with_own_matmul(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with _OwnGroupedMatmul():
        return forward(*args, **kwargs)


class _OwnGroupedMatmul(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") == "_grouped_mm":
            return grouped_linear(args[0], args[1].mT, Groups((kwargs or {})["offs"]))
        return func(*args, **(kwargs or {}))
