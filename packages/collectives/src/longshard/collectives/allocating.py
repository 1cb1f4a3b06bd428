"""Versions of torch's single-tensor collectives that allocate the output and check the ranks' sizes.

They are not differentiable.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import torch.distributed as dist
from torch import Tensor

from .agreement import agree, describe
from .arguments import group_or_world
from .rows import torch_collective

OutputAndWork = tuple[Tensor, dist.Work | None]
"""The output, and with `async_op` the work to wait for before reading it."""


def all_gather_single(
    tensor: Tensor, output_shape: Sequence[int], group: dist.ProcessGroup | None, async_op: bool = False
) -> OutputAndWork:
    """Concatenate the ranks' tensors along dimension 0, into a new tensor.

    Args:
        tensor: This rank's input, with the same shape on all ranks.
        output_shape: Any shape with as many values as all ranks' tensors together.
        group: The process group. Every rank in it must make this call. `None` means all ranks.
        async_op: Whether to return as soon as the hosts have compared their shapes and launched the collective.

    Returns:
        `(output, work)`. With `async_op`, call `work.wait()` once before reading the output. Otherwise it is `None`.

    Raises:
        UserError: On every rank, if the ranks' shapes or dtypes differ, or do not fit `output_shape`.
    """
    collective = torch_collective("all_gather_single", "all_gather_into_tensor")
    return _launch(collective, 1, tensor, output_shape, group_or_world(group), async_op)


def all_to_all_single(
    tensor: Tensor, output_shape: Sequence[int], group: dist.ProcessGroup | None, async_op: bool = False
) -> OutputAndWork:
    """Send an equal part of the tensor to each rank, and concatenate the parts that arrive.

    Args:
        tensor: This rank's input, with the same shape on all ranks.
        output_shape: Any shape with as many values as `tensor`.
        group: The process group. Every rank in it must make this call. `None` means all ranks.
        async_op: Whether to return as soon as the hosts have compared their shapes and launched the collective.

    Returns:
        `(output, work)`. With `async_op`, call `work.wait()` once before reading the output. Otherwise it is `None`.

    Raises:
        UserError: On every rank, if the ranks' shapes or dtypes differ, or do not fit `output_shape`.
    """
    return _launch(dist.all_to_all_single, 0, tensor, output_shape, group_or_world(group), async_op)


def reduce_scatter_single(
    tensor: Tensor, output_shape: Sequence[int], group: dist.ProcessGroup | None, async_op: bool = False
) -> OutputAndWork:
    """Sum the ranks' tensors, and keep this rank's equal part of the sum.

    Args:
        tensor: This rank's input, with the same shape on all ranks.
        output_shape: Any shape with `tensor.numel() / ranks` values.
        group: The process group. Every rank in it must make this call. `None` means all ranks.
        async_op: Whether to return as soon as the hosts have compared their shapes and launched the collective.

    Returns:
        `(output, work)`. With `async_op`, call `work.wait()` once before reading the output. Otherwise it is `None`.

    Raises:
        UserError: On every rank, if the ranks' shapes or dtypes differ, or do not fit `output_shape`.
    """
    collective = torch_collective("reduce_scatter_single", "reduce_scatter_tensor")
    return _launch(collective, -1, tensor, output_shape, group_or_world(group), async_op)


def _launch(
    collective: Callable[..., dist.Work | None],
    exponent: int,
    tensor: Tensor,
    output_shape: Sequence[int],
    group: dist.ProcessGroup,
    async_op: bool,
) -> OutputAndWork:
    """Check the sizes and launch `collective`, whose output is `ranks ** exponent` times as large as its input."""
    ranks, problem, tensor = group.size(), None, tensor.detach()
    if exponent < 1 and tensor.numel() % ranks:
        problem = f"{tensor.numel()} values cannot be cut into {ranks} equal parts. Pad the tensor."
    elif math.prod(output_shape) != (expected := tensor.numel() * Fraction(ranks) ** exponent):
        problem = f"output_shape must hold {expected} values, and {list(output_shape)} holds {math.prod(output_shape)}."
    agree(group, {"the call": collective.__name__, **describe("the tensor", tensor)}, problem=problem)
    output = tensor.new_empty(output_shape)
    # A later write to the tensor would change what an asynchronous launch sends.
    sent = tensor.flatten().clone() if async_op else tensor.contiguous().view(-1)
    return output, collective(output.view(-1), sent, group=group, async_op=async_op)
