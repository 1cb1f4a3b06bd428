"""Convert between a rank's local tokens and DTensors on the context-parallel (CP) mesh.

With tensor parallelism (TP), those DTensors lie on the 2-D mesh that joins CP and TP.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .gathered import as_gathered
from .torch_private import concatenate_meshes


class TensorParallel(NamedTuple):
    """Describes how a local tensor is distributed over the tensor-parallel (TP) ranks."""

    mesh: DeviceMesh
    """The 1-D TP mesh."""
    placement: Placement
    """The tensor's placement on that mesh."""
    shape: Sequence[int]
    """The shape over all TP ranks. Only the size of the sharded dimension is read."""

    def wrap(self, local: Tensor) -> DTensor:
        """Make a DTensor on the TP mesh.

        Args:
            local: This rank's part.

        Returns:
            The DTensor, with this placement.
        """
        return as_dtensor(local, self.mesh, [self.placement], self.whole_shape(local))

    def whole_shape(self, local: Tensor) -> list[int]:
        """Compute a tensor's shape over all TP ranks.

        Args:
            local: This rank's part.

        Returns:
            Its shape, with the full size in the sharded dimension.
        """
        shape = list(local.shape)
        if isinstance(self.placement, Shard):
            shape[self.placement.dim] = self.shape[self.placement.dim]
        return shape


def as_dtensor(local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    """Call `DTensor.from_local` with a global shape. Without one, it silently assumes that all shards are equal.

    Args:
        local: This rank's part. Uneven parts must have the sizes that `torch.chunk` gives.
        mesh: The DTensor's mesh.
        placements: One placement for each dimension of the mesh.
        shape: The global shape.

    Returns:
        A contiguous DTensor, whose gradient flows back to `local`.
    """
    stride = torch.empty(shape, device="meta").stride()
    if torch.is_inference_mode_enabled():
        local = local.detach()  # torch 2.11 would call `detach_`, which its DTensor lacks
    return DTensor.from_local(local.contiguous(), mesh, placements, shape=torch.Size(shape), stride=stride)


def lift(local: Tensor, cp: DeviceMesh, seq_dim: int, length: int | None, tp: TensorParallel | None = None) -> DTensor:
    """Wrap a local tensor as a DTensor on the CP mesh, or on the joined (CP, TP) mesh.

    Args:
        local: This rank's tokens, or all tokens if they have been gathered.
        cp: The 1-D CP mesh.
        seq_dim: The dimension of the tokens.
        length: The number of tokens on all ranks together. `None` says that `local` has been gathered.
        tp: How `local` is distributed over the TP ranks, if it is.

    Returns:
        A DTensor whose first placement is `Shard(seq_dim)`. With `length=None` it is a `GatheredTensor`, and the
        gradient of `local` is this rank's part of the sum over `cp`.
    """
    mesh = cp if tp is None else concatenate_meshes([cp, tp.mesh])
    tp_placements, shape = ([], list(local.shape)) if tp is None else ([tp.placement], tp.whole_shape(local))
    if length is None:
        return as_gathered(_FromGathered.apply(local, mesh, tp_placements, shape))  # type: ignore[no-untyped-call]
    shape[seq_dim] = length
    return as_dtensor(local, mesh, [Shard(seq_dim % local.ndim), *tp_placements], shape)


def lower(tensor: DTensor, tp: DeviceMesh) -> DTensor:
    """Move a DTensor from the joined (CP, TP) mesh to the TP mesh.

    Args:
        tensor: A DTensor on the joined mesh. If it is `Partial` on CP, it is summed over the CP ranks.
        tp: The 1-D TP mesh.

    Returns:
        A DTensor on `tp`, with this CP rank's tokens.
    """
    along_cp, along_tp = tensor.placements
    if along_cp.is_partial():
        tensor = tensor.redistribute(placements=[Replicate(), along_tp])
    return TensorParallel(tp, along_tp, tensor.shape).wrap(tensor.to_local())


class _FromGathered(torch.autograd.Function):
    """Like `from_local`, but backward leaves the sum over CP to the gather, which sends each rank only its shard."""

    @staticmethod
    def forward(
        ctx: "_Context", local: Tensor, mesh: DeviceMesh, tp_placements: list[Placement], shape: list[int]
    ) -> DTensor:
        ctx.tp_placements = tp_placements
        return as_dtensor(local.detach(), mesh, [Replicate(), *tp_placements], shape)

    @staticmethod
    def backward(ctx: "_Context", gradient: DTensor) -> tuple[Tensor, None, None, None]:
        is_partial = gradient.placements[0] == Partial()
        local = gradient.redistribute(
            placements=[Partial() if is_partial else Replicate(), *ctx.tp_placements]
        ).to_local()
        if not is_partial and gradient.device_mesh.get_local_rank(0) > 0:
            local = torch.zeros_like(local)  # The gradient is the total already, so only the first rank passes it on.
        return local, None, None, None


class _Context(torch.autograd.function.FunctionCtx):
    tp_placements: list[Placement]
