"""Helpers for tensors in containers, and for writing into parameters."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import PackedSequence

from longshard.dtensor import UserError

from .torch_private import sharded_like

Value = TypeVar("Value")


def cast_fp_tensor(dtype: torch.dtype | None, x: Value) -> Value | Tensor:
    """Cast a value if it is a floating-point tensor.

    Args:
        dtype: The dtype to cast to. `None` means no cast.
        x: Any value.

    Returns:
        `x` in `dtype` if it is a floating-point tensor, and otherwise `x` itself.
    """
    return x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() and dtype is not None else x


def apply_to_tensors(fn: Callable[[Tensor], object], container: Value) -> Value:
    """Apply a function to every tensor in a nested container.

    Args:
        fn: The function.
        container: A tensor, or any nesting of dataclasses, dicts, named tuples, lists, tuples, sets and
            `PackedSequence`. Other values pass through.

    Returns:
        A container of the same types, with `fn(tensor)` in place of each tensor. The original is unchanged.
    """

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            return fn(value)
        if isinstance(value, PackedSequence):  # its other fields are bookkeeping
            return value._replace(data=visit(value.data))
        if isinstance(value, dict):
            copied = copy.copy(value)
            for key, item in value.items():
                copied[key] = visit(item)
            return copied
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            record = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(record, field.name, visit(getattr(value, field.name)))  # it may be frozen
            return record
        if isinstance(value, list | tuple | set | frozenset):
            return getattr(type(value), "_make", type(value))([visit(item) for item in value])
        return value

    mapped: Value = visit(container)
    return mapped


@torch.no_grad()
def load_into_param(param: Tensor, data: Tensor) -> None:
    """Write this rank's shard into a parameter, which keeps its identity, dtype and `requires_grad`.

    A parameter on the meta device moves to `data`'s device, and takes over its memory if the dtypes agree.

    Args:
        param: A plain or DTensor parameter.
        data: The values, in the shape of `local_part(param)`.

    Raises:
        UserError: If `data` has another shape.
    """
    data, local = local_part(data), local_part(param)
    if data.shape != local.shape:
        raise UserError(f"This rank's shard of the parameter is {list(local.shape)}, but data is {list(data.shape)}.")
    if not param.is_meta:
        local.copy_(data)
        return
    loaded = data.detach().to(param.dtype).contiguous()
    if isinstance(param, DTensor):
        loaded = sharded_like(param, loaded)
    copied = nn.Parameter(loaded, param.requires_grad)
    copied.__dict__.update(param.__dict__)
    torch.utils.swap_tensors(param, copied)


def local_part(tensor: Tensor) -> Tensor:
    """Get this rank's values of a tensor.

    Args:
        tensor: A plain tensor or a DTensor.

    Returns:
        A plain tensor itself, or a DTensor's local tensor outside autograd. Writing to it changes `tensor`.
    """
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor
