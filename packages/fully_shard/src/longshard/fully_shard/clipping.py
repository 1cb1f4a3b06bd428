"""Clip by the norm of all gradients together, however each is sharded."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from longshard.dtensor import UserError, mesh_device

from .main_grad import get_gradient
from .tensors import local_part


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale all gradients in place, so that their total norm is at most `max_norm`.

    Unlike torch's function, it reads `main_grad`, and it accepts offloaded gradients and gradients on different meshes
    together. It assumes that plain gradients are equal on all ranks. Every rank must make this call.

    Args:
        parameters: The parameters whose gradients to clip.
        max_norm: The largest norm to allow. With `math.inf`, the norm is only measured.
        norm_type: The order of the norm. It may be `math.inf`.

    Returns:
        The norm before clipping, as a plain scalar tensor in fp32 or wider. It is equal on all ranks.

    Raises:
        UserError: If `max_norm` is negative, `norm_type` is not positive, or a gradient is `Partial`.
    """
    if not (max_norm >= 0 and norm_type > 0):
        raise UserError(f"max_norm must not be negative, and norm_type be positive; got {max_norm} and {norm_type}.")
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    gradients = [gradient for param in parameters if (gradient := get_gradient(param)) is not None]
    if not gradients:
        return torch.zeros(())
    by_sharding = defaultdict(list)
    for gradient in gradients:
        by_sharding[(gradient.device_mesh, gradient.placements) if isinstance(gradient, DTensor) else None].append(
            gradient
        )
    norms = [_norm(group, norm_type) for group in by_sharding.values()]
    total: Tensor = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), norm_type)
    if max_norm < math.inf:
        factor = (max_norm / (total + 1e-6)).clamp_max(1)
        for local in map(local_part, gradients):
            local.mul_(factor.to(local.device))
    return total


def _norm(gradients: list[Tensor], order: float) -> Tensor:
    """Return the norm of gradients that all have the same mesh and placements."""
    first, parts = gradients[0], [part for part in map(local_part, gradients) if part.numel()]
    device = mesh_device(first.device_mesh) if isinstance(first, DTensor) else first.device
    dtype = torch.float64 if any(gradient.dtype == torch.float64 for gradient in gradients) else torch.float32
    norms = [torch.linalg.vector_norm(part, order, dtype=dtype).to(device) for part in parts]
    norm: Tensor = torch.linalg.vector_norm(torch.stack([torch.zeros((), dtype=dtype, device=device), *norms]), order)
    for dim, placement in enumerate(first.placements if isinstance(first, DTensor) else ()):
        if placement.is_partial():
            raise UserError("A gradient is Partial, so its norm is unknown. Put its parameter under fully_shard.")
        if not placement.is_replicate() and isinstance(first, DTensor):
            # The norms are gathered, because an all-reduce of the maximum may lose a NaN.
            group = first.device_mesh.get_group(dim)
            all_norms = [torch.empty_like(norm) for _ in range(group.size())]
            dist.all_gather(all_norms, norm, group=group)
            norm = torch.linalg.vector_norm(torch.stack(all_norms), order)
    return norm
