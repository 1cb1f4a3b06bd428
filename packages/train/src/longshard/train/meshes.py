"""Check a mesh for training, and derive the meshes that parameters are sharded over."""

from typing import NamedTuple, cast

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from longshard.dtensor import UserError, concatenate_meshes, join_dims, mesh_device
from longshard.dtensor.internal import own_process_group, unflatten_mesh


def check_mesh(mesh: DeviceMesh) -> None:
    """Raise `UserError` unless this is a whole mesh from `init_mesh`, without tensor parallelism."""
    if mesh.mesh_dim_names != ("dp_replicate", "dp_shard", "cp", "tp"):
        raise UserError(f"Pass the whole mesh that longshard.dtensor.init_mesh returns, not {mesh}.")
    if mesh["tp"].size() > 1:
        raise UserError("longshard.train does not split heads over ranks. Use tp=1, and give those ranks to cp.")


def check_ep(ep: int, experts: int, mesh: DeviceMesh | None = None) -> None:
    """Raise `UserError` unless `ep` divides the number of experts and, given a mesh, the ranks of one replica."""
    if not experts and ep != 1:
        raise UserError(f"This model has no experts, so ep must be 1, not {ep!r}.")
    if not isinstance(ep, int) or ep < 1 or experts % ep:
        raise UserError(f"ep must divide the model's {experts} experts, and {ep!r} does not.")
    if mesh is not None and (ranks := mesh.size() // mesh["dp_replicate"].size()) % ep:
        raise UserError(
            f"ep must divide the {ranks} data and context rank(s) that it is taken from, and {ep} does not."
        )


def gathered(tensor: Tensor) -> Tensor:
    """Gather a sharded parameter or gradient on the device, even if its shards are offloaded to the host."""
    shards = cast(DTensor, tensor.detach())
    return cast(DTensor, shards.to(mesh_device(shards.device_mesh))).full_tensor().contiguous()


class ParameterMeshes(NamedTuple):
    """The meshes of the parameters, which are sharded over data and CP ranks, and replicated over `dp_replicate`."""

    dense: DeviceMesh
    """The mesh of all parameters but those of split experts."""
    ep: DeviceMesh | None
    """The neighbouring ranks that hold different experts, or `None` without expert parallelism."""
    experts: DeviceMesh
    """The ranks that hold the same experts."""
    tables: DeviceMesh
    """All ranks. A table of n-gram embeddings has no replicas, since summing its gradient would send all of it."""

    @classmethod
    def of(cls, mesh: DeviceMesh, ep: int) -> "ParameterMeshes":
        """Derive the meshes from the result of `init_mesh`, with the experts split over `ep` ranks."""

        def with_replicas(shard: DeviceMesh) -> DeviceMesh:
            return shard if mesh["dp_replicate"].size() == 1 else concatenate_meshes([mesh["dp_replicate"], shard])

        shard = join_dims(mesh, "dp_shard", "cp")
        dense = with_replicas(shard)
        tables = shard if dense is shard else join_dims(mesh)
        if ep == 1:
            return cls(dense, None, dense, tables)
        split = unflatten_mesh(shard, {"expert_shard": shard.size() // ep, "ep": ep}, own_process_group("ep"))
        return cls(dense, split["ep"], with_replicas(split["expert_shard"]), tables)
