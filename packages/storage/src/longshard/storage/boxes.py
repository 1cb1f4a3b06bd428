"""Compute which part of a sharded tensor each rank holds, without communication."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from weakref import WeakKeyDictionary

from torch import Size, Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

Box = tuple[range, ...]
"""A part of a tensor: its indices along each dimension."""


@dataclass(frozen=True, eq=False)
class Boxes:
    """Says how a tensor is distributed. Tensors that are sharded alike share one instance, which caches can key on."""

    own: Box
    """This rank's part, which may be empty."""
    replicas: list[dict[int, Box]]
    """For each whole copy of the tensor, the parts that are not empty, by global rank."""


_BOXES: WeakKeyDictionary[DeviceMesh, dict[object, Boxes]] = WeakKeyDictionary()


def boxes_of(tensor: Tensor) -> Boxes:
    """Find every rank's part of a tensor.

    Args:
        tensor: A tensor that `fully_shard` has sharded, or a plain one, which counts as the first rank's.

    Returns:
        The parts.

    Raises:
        RuntimeError: If this rank's shard does not have the size that its placements imply.
    """
    if not isinstance(tensor, DTensor):
        whole = tuple(map(range, tensor.shape))
        return Boxes(whole, [{0: whole}])
    cache = _BOXES.setdefault(tensor.device_mesh, {})
    dims = tuple(getattr(placement, "dim", None) for placement in tensor.placements)
    if (key := (tensor.shape, dims)) not in cache:
        cache[key] = _compute_boxes(tensor.shape, dims, tensor.device_mesh)
    local, sizes = tensor.to_local(), tuple(map(len, cache[key].own))
    if local.shape != sizes and (local.numel() or all(sizes)):  # a checkpoint would be silently wrong
        raise RuntimeError(f"A shard of {tensor.placements} has the shape {local.shape}, where {sizes} is expected.")
    return cache[key]


def _compute_boxes(shape: Size, dims: tuple[int | None, ...], mesh: DeviceMesh) -> Boxes:
    """Compute every rank's part. `dims` has, for each dimension of the mesh, the tensor dimension that it shards."""
    grid, replicas = mesh.mesh, defaultdict[object, dict[int, Box]](dict)

    def box(coordinate: tuple[int, ...]) -> Box:
        held = list(map(range, shape))
        # Start from the last mesh dimension, because FSDP shards the part that expert parallelism has left to a rank.
        for dim, index, ranks in reversed(list(zip(dims, coordinate, grid.shape, strict=True))):
            if dim is not None:
                size = -(-len(held[dim]) // ranks)
                held[dim] = held[dim][index * size : (index + 1) * size]
        return tuple(held)

    for rank, coordinate in zip(grid.flatten().tolist(), product(*map(range, grid.shape)), strict=True):
        replica = replicas[tuple(index for dim, index in zip(dims, coordinate, strict=True) if dim is None)]
        if all(held := box(coordinate)):
            replica[rank] = held
    return Boxes(box(tuple(mesh.get_coordinate() or ())), list(replicas.values()))
