"""Run a half-precision model's matmuls in fp32, on a CPU that has no instructions for its dtype.

Inputs, results and what backward keeps stay in half precision, so memory and rounding are as with the instructions.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from longshard.kernels.backend import without_autocast
from longshard.kernels.internal import matmul_dtype


def upcast_slow_matmuls(model: nn.Module) -> None:
    """Replace the `forward` of the plain linear layers, and wrap that of their subclasses."""
    for module in model.modules():
        if isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward:
            vars(module).setdefault("forward", MethodType(_linear_forward, module))
        elif isinstance(module, nn.Linear):
            vars(module).setdefault("forward", MethodType(_subclass_forward, module))


def with_upcast_linears(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap the `forward` of a module that multiplies by its weights itself, as transformers' eager experts do."""
    return partial(_upcasting_forward, forward)


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear`, in fp32 if this CPU has no instructions for the inputs' dtype."""
    if not _is_slow(hidden):
        return functional.linear(hidden, weight, bias)
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    elif weight.dtype != hidden.dtype:
        return functional.linear(hidden, weight, bias)  # which raises
    output: Tensor = _Linear.apply(hidden, weight, bias)  # type: ignore[no-untyped-call]
    return output


def _is_slow(tensor: Tensor) -> bool:
    casts = torch.is_autocast_enabled("cpu") and tensor.dtype != torch.float64
    dtype = torch.get_autocast_dtype("cpu") if casts else tensor.dtype
    return matmul_dtype(tensor, dtype) != dtype


def _linear_forward(module: nn.Linear, input: Tensor) -> Tensor:  # noqa: A002
    return linear(input, module.weight, module.bias)


def _subclass_forward(module: nn.Linear, *args: Any, **kwargs: Any) -> Tensor:
    return _upcasting_forward(partial(type(module).forward, module), *args, **kwargs)


def _upcasting_forward(forward: Callable[..., Tensor], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    with _UpcastLinears() if _is_slow(hidden_states) else nullcontext():
        return forward(hidden_states, *args, **kwargs)


class _UpcastLinears(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.linear:
            return linear(*args, **(kwargs or {}))
        if func is torch.bmm and _is_slow(args[0]):  # of a block-diagonal linear layer
            return torch.stack([linear(rows, matrix.T) for rows, matrix in zip(*args, strict=True)])
        return func(*args, **(kwargs or {}))


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor | None, ...]
    needs_input_grad: tuple[bool, ...]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_input, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(hidden if for_weight else None, weight if for_input else None)  # type: ignore[arg-type]
        with without_autocast(hidden.device):
            output = functional.linear(hidden.float(), weight.float(), None if bias is None else bias.float())
        return output.to(hidden.dtype)

    @staticmethod
    def backward(ctx: _Context, d_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        upcast = d_output.float()
        rows = upcast.reshape(-1, upcast.shape[-1])
        # Autograd rounds each gradient to its input's dtype.
        with without_autocast(upcast.device):
            d_input = None if weight is None else upcast @ weight.float()
            d_weight = None if hidden is None else rows.T @ hidden.reshape(-1, hidden.shape[-1]).float()
        return d_input, d_weight, rows.sum(0) if ctx.needs_input_grad[2] else None
