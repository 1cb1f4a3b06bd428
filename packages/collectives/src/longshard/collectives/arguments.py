"""Checks of a collective's arguments that one rank can make without communication."""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from longshard.dtensor import SequenceLayout, UserError


def group_or_world(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """Return `group`, or the default group if it is `None`. Raise `UserError` for anything else."""
    if isinstance(group, DeviceMesh):
        raise UserError("This collective takes a process group. Pass mesh.get_group().")
    group = group or dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise UserError("Collectives need a process group that this rank belongs to. Call init_mesh first.")
    return group


def missing_dim(tensor: Tensor, dim: int) -> str | None:
    """Return an error message if `tensor` has no dimension `dim`, and otherwise `None`."""
    return None if -tensor.ndim <= dim < tensor.ndim else f"A tensor of shape {list(tensor.shape)} has no dim={dim}."


def check_list(tensors: Sequence[Tensor], dim: int) -> None:
    """Raise `UserError` unless `tensors` is a non-empty list of tensors that all have the dimension `dim`."""
    if isinstance(tensors, Tensor) or not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise UserError("Pass a non-empty list of tensors, as in start_gather([key], layout).")
    if problem := next(filter(None, (missing_dim(tensor, dim) for tensor in tensors)), None):
        raise UserError(problem)


def check_tokens(tensors: Sequence[Tensor], dim: int, layout: SequenceLayout, *, whole: bool = False) -> None:
    """Raise `UserError` unless each tensor has this rank's tokens in `dim`, or with `whole` all tokens."""
    if not isinstance(layout, SequenceLayout):
        raise UserError(f"The layout must be a SequenceLayout, not a {type(layout).__name__}.")
    check_list(tensors, dim)
    tokens = layout.length if whole else len(layout.positions)
    for tensor in tensors:
        if tensor.shape[dim] != tokens:
            raise UserError(
                f"The layout gives this rank {tokens} tokens, but dimension {dim} of {tuple(tensor.shape)} has "
                f"{tensor.shape[dim]}. Cut the tensor with layout.shard(tensor, dim)."
            )
