"""Say which dimension of a mesh shards the parameters, and which replicates them."""

from dataclasses import dataclass

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from longshard.dtensor import UserError, concatenate_meshes


@dataclass
class DataParallelMeshInfo:
    """Names the dimensions of a mesh that shard and replicate parameters. `fully_shard` takes it as its `mesh`.

    Args:
        mesh: A mesh with any number of dimensions.
        shard_mesh_dim: The index of the dimension over which parameters are sharded.
        replicate_mesh_dim: The index of the dimension over which they are replicated.

    Raises:
        UserError: If neither dimension is given, both are the same, or one is out of range.
    """

    mesh: DeviceMesh
    shard_mesh_dim: int | None = None
    replicate_mesh_dim: int | None = None

    def __post_init__(self) -> None:
        dims = [dim for dim in (self.replicate_mesh_dim, self.shard_mesh_dim) if dim is not None]
        if not dims:
            raise UserError("At least one of shard_mesh_dim and replicate_mesh_dim is required.")
        if len(set(dims)) < len(dims) or not all(0 <= dim < self.mesh.ndim for dim in dims):
            raise UserError(f"The dimensions {dims} must be different ones of the mesh's {self.mesh.ndim}.")


@dataclass
class FSDPMeshInfo(DataParallelMeshInfo):
    """A `DataParallelMeshInfo` that shards parameters. It requires `shard_mesh_dim`.

    Attributes:
        shard_mesh_size: The number of ranks in that dimension.
        shard_process_group: Their process group.
        shard_mesh_rank: This rank's number within it.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shard_mesh_dim is None:
            raise UserError(f"{type(self).__name__} requires shard_mesh_dim.")
        self.shard_mesh_size: int = self.mesh.size(self.shard_mesh_dim)
        self.shard_process_group: dist.ProcessGroup = self.mesh.get_group(self.shard_mesh_dim)
        self.shard_mesh_rank: int = self.shard_process_group.rank()


@dataclass
class DDPMeshInfo(DataParallelMeshInfo):
    """A `DataParallelMeshInfo` that replicates parameters. It requires `replicate_mesh_dim`.

    Attributes:
        replicate_mesh_size: The number of ranks in that dimension.
        replicate_process_group: Their process group.
        replicate_mesh_rank: This rank's number within it.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.replicate_mesh_dim is None:
            raise UserError(f"{type(self).__name__} requires replicate_mesh_dim.")
        self.replicate_mesh_size: int = self.mesh.size(self.replicate_mesh_dim)
        self.replicate_process_group: dist.ProcessGroup = self.mesh.get_group(self.replicate_mesh_dim)
        self.replicate_mesh_rank: int = self.replicate_process_group.rank()


@dataclass
class HSDPMeshInfo(FSDPMeshInfo, DDPMeshInfo):
    """Shards over one dimension and replicates over another. It has the attributes of both its base classes."""


def mesh_info_of(mesh: DeviceMesh | DataParallelMeshInfo) -> DataParallelMeshInfo:
    """Normalize `fully_shard`'s `mesh` for FSDP2, to a mesh of just the dimensions in use: (replicate, shard)."""
    if isinstance(mesh, DataParallelMeshInfo):
        given, dims = mesh, [dim for dim in (mesh.replicate_mesh_dim, mesh.shard_mesh_dim) if dim is not None]
        mesh = given.mesh
        if dims != list(range(mesh.ndim)):
            if not mesh.mesh_dim_names:
                raise UserError("To use only some of a mesh's dimensions, or to reorder them, give them names.")
            parts = [mesh[mesh.mesh_dim_names[dim]] for dim in dims]
            mesh = parts[0] if len(parts) == 1 else concatenate_meshes(parts)
        if given.shard_mesh_dim is None:
            return DDPMeshInfo(mesh, replicate_mesh_dim=0)
    if mesh.ndim == 1:
        return FSDPMeshInfo(mesh, shard_mesh_dim=0)
    if mesh.ndim > 2:
        raise UserError(
            f"fully_shard takes a 1-D mesh, or a 2-D (replicate, shard) one, not {mesh.ndim} dimensions. "
            'Slice it, or join some: join_dims(mesh, "dp_shard", "cp").'
        )
    if not mesh.mesh_dim_names:  # FSDP2 insists on names
        groups = mesh.get_all_groups()
        mesh = DeviceMesh.from_group(groups, mesh.device_type, mesh.mesh, mesh_dim_names=("replicate", "shard"))
    return HSDPMeshInfo(mesh, shard_mesh_dim=1, replicate_mesh_dim=0)
