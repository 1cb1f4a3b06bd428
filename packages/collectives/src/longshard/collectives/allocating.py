"""torch's single-tensor collectives, with the output allocated and the ranks' sizes checked. They have no gradient."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import torch.distributed as dist
from torch import Tensor

from .agreement import agree, describe
from .arguments import group_or_world
from .rows import renamed

Launched = tuple[Tensor, dist.Work | None]
"""The output, and with `async_op` the work to wait for, once, before reading it."""


def all_gather_single(
    tensor: Tensor, output_shape: Sequence[int], group: dist.ProcessGroup | None, async_op: bool = False
) -> Launched:
    """The ranks' tensors, one after the other."""
    collective = renamed("all_gather_single", "all_gather_into_tensor")
    return _launch(collective, 1, tensor, output_shape, group_or_world(group), async_op)


def all_to_all_single(
    tensor: Tensor, output_shape: Sequence[int], group: dist.ProcessGroup | None, async_op: bool = False
) -> Launched:
    """This rank's equal part of every rank's tensor."""
    return _launch(dist.all_to_all_single, 0, tensor, output_shape, group_or_world(group), async_op)


def reduce_scatter_single(
    tensor: Tensor, output_shape: Sequence[int], group: dist.ProcessGroup | None, async_op: bool = False
) -> Launched:
    """This rank's equal part of the sum over ranks."""
    collective = renamed("reduce_scatter_single", "reduce_scatter_tensor")
    return _launch(collective, -1, tensor, output_shape, group_or_world(group), async_op)


def _launch(
    collective: Callable[..., dist.Work | None],
    growth: int,
    tensor: Tensor,
    output_shape: Sequence[int],
    group: dist.ProcessGroup,
    async_op: bool,
) -> Launched:
    """The output is `ranks ** growth` times as large as the input."""
    ranks, problem, tensor = group.size(), None, tensor.detach()
    if growth < 1 and tensor.numel() % ranks:
        problem = f"{tensor.numel()} values cannot be cut into {ranks} equal parts. Pad the tensor."
    elif math.prod(output_shape) != (wanted := tensor.numel() * Fraction(ranks) ** growth):
        problem = f"output_shape must hold {wanted} values, and {list(output_shape)} holds {math.prod(output_shape)}."
    agree(group, {"the call": collective.__name__, **describe("the tensor", tensor)}, problem=problem)
    output = tensor.new_empty(output_shape)
    # A later write to the tensor would change what an asynchronous launch sends.
    sent = tensor.flatten().clone() if async_op else tensor.contiguous().view(-1)
    return output, collective(output.view(-1), sent, group=group, async_op=async_op)
