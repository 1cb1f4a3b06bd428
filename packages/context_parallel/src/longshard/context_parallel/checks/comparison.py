"""Measure how far a context-parallel result is from the one-process result, and how far rounding may move it."""

import math
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from longshard.dtensor import Assignment, SequenceLayout

from ..calls.heads import ALL_HEADS, HeadShard

_ONE_RANK_GROUPS: WeakKeyDictionary[object, dist.ProcessGroup] = WeakKeyDictionary()


def one_rank_mesh(like: DeviceMesh) -> DeviceMesh:
    """Make a mesh of this rank alone, with the dimensions of `like`. No other rank takes part in the call."""
    if dist.group.WORLD not in _ONE_RANK_GROUPS:
        # The group uses gloo, because NCCL may split a new group off the default one, which involves every rank.
        group = dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True)
        _ONE_RANK_GROUPS[dist.group.WORLD] = group
    ranks = torch.full([1] * like.ndim, dist.get_rank(), device="cpu")
    names = like.mesh_dim_names or tuple(map(str, range(like.ndim)))
    return DeviceMesh.from_group(
        [_ONE_RANK_GROUPS[dist.group.WORLD]] * like.ndim, like.device_type, ranks, mesh_dim_names=names
    )


def one_rank_layout(documents: tuple[int, ...], like: DeviceMesh) -> SequenceLayout:
    """Make the layout of a single process that holds every token."""
    return SequenceLayout(Assignment.contiguous(sum(documents), 1, documents), one_rank_mesh(like))


def default_tolerance(min_float_bytes: int) -> float:
    """Return a few times the rounding error of fp8, bf16 or TF32, given the size of the smallest dtype in use."""
    return {1: 0.15, 2: 0.03}.get(min_float_bytes, 0.003)


def relative_error(actual: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """Return the L2 error divided by the larger of `floor` and the norm of `expected`.

    It is 1 unless both tensors have their masked scores and NaNs in the same places.
    """
    actual, expected = (tensor.detach().float() for tensor in (actual, expected))
    # Masks are also written as the dtype's minimum, which would swamp the norm.
    finite = [tensor.abs() < 1e8 for tensor in (actual, expected)]
    if not torch.equal(*finite):
        return 1.0
    error = float((actual - expected)[finite[0]].norm())
    return error and error / max(float(expected[finite[1]].norm()), floor, math.ulp(1.0))


def shard_error(
    shard: Tensor,
    whole: Tensor,
    layout: SequenceLayout,
    dim: int,
    *,
    heads: HeadShard = ALL_HEADS,
    is_selection: bool = False,
) -> float:
    """Compare this rank's result with its part of the result of one process. The probe and `check_model` both do.

    Args:
        shard: This rank's result.
        whole: The result of one process.
        layout: Which tokens this rank holds.
        dim: The dimension of the tokens.
        heads: Which heads `shard` has. They lie in the first other dimension in which the shapes differ.
        is_selection: Whether the results are top-k indices, whose order does not matter.

    Returns:
        The relative error, or infinity if `shard` has not the shape of that part.
    """
    expected = layout.shard(whole.to(shard.device), dim)
    if heads != ALL_HEADS and (differing := [d for d in range(shard.ndim) if shard.shape[d] != expected.shape[d]]):
        expected = heads.shard(expected, differing[0])
    if shard.shape != expected.shape:
        return math.inf
    if is_selection and shard.numel():
        return _selection_error(shard.movedim(dim, -2), expected.movedim(dim, -2), layout.key_ranges)
    return relative_error(shard, expected)


def _selection_error(actual: Tensor, expected: Tensor, key_ranges: Tensor) -> float:
    """Return the share of top-k indices `[..., queries, *, topk]` that only one side selected, in any order.

    `key_ranges` broadcasts against them, with `[start, end)` in its last dimension. A hand-written top-k fills spare
    slots with arbitrary masked keys, so all keys outside the range count as one.
    """
    starts, ends = key_ranges.to(actual.device).split(1, -1)
    first, second = (
        torch.where(indices < 0, -1, torch.where((indices >= starts) & (indices < ends), indices.long(), -2))
        .sort()
        .values.contiguous()
        for indices in (actual, expected)
    )
    missing = 0
    for these, others in ((first, second), (second, first)):
        nearest = others.gather(-1, torch.searchsorted(others, these).clamp(max=others.shape[-1] - 1))
        missing += int((nearest != these).sum())
    # Rounding may swap one pair of nearly equal scores, which would be a large share of a short probe.
    return max(0, missing - 2) / max(1, 2 * first.numel())
