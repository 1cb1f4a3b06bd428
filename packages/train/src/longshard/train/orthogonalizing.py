"""Orthogonalize the indexers' gradients during their warm-up.

A layer's inputs share a few large directions, and so do the gradients of its indexer. Under plain AdamW those take up
every step, while the small directions that tell one token from another hardly move. Retrieval needs the small ones.
An orthogonalized gradient has the same directions, with nearly equal weights.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from longshard.dtensor import mesh_device
from longshard.fully_shard import local_part
from longshard.fully_shard.internal import get_gradient
from longshard.kernels import fast_cpu_products
from longshard.models import is_indexer
from longshard.models.internal import is_head_weighting

from .state import parallel_state

_POLYNOMIAL, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
"""Muon's Newton-Schulz iteration, which takes any singular value from 1 down to 1/500 into about 0.7 to 1.2."""


@torch.no_grad()
def orthogonalize_indexer_gradients(model: nn.Module) -> None:
    """Even out the singular values of the gradients of the indexers' query and key projections, in place.

    Call it in stage `dense` on every rank, after any clipping and before AdamW's step. It keeps no state, and gathers
    one matrix at a time. It is meant for the indexers that `convert` has added, at a learning rate of about 4e-3.

    Args:
        model: A parallelized model.

    Raises:
        UserError: If the model is not parallelized.
    """
    device = mesh_device(parallel_state(model).mesh)
    for name, parameter in model.named_parameters():
        is_projection = is_indexer(name) and parameter.ndim == 2 and not is_head_weighting(name)
        if not is_projection or (gradient := get_gradient(parameter)) is None:
            continue
        if isinstance(gradient, DTensor):
            whole = _orthogonalized(cast(DTensor, gradient.to(device)).full_tensor())
            result: Tensor = distribute_tensor(whole, gradient.device_mesh, gradient.placements, src_data_rank=None)
        else:
            result = _orthogonalized(gradient.to(device))
        local_part(gradient).copy_(local_part(result))


def _orthogonalized(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:  # the Gram matrix of the shorter side is the smaller one
        return _orthogonalized(matrix.T).T
    linear, cubic, quintic = _POLYNOMIAL
    matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
    matrix = matrix / matrix.norm().clamp_min(torch.finfo(matrix.dtype).tiny)
    with fast_cpu_products(matrix.device.type):
        for _ in range(_ITERATIONS):
            gram = matrix @ matrix.T
            matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
