"""What training asks of a mesh."""

from typing import NamedTuple, cast

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from longshard.dtensor import join_dims, mesh_device


def check_mesh(mesh: DeviceMesh) -> None:
    if mesh.mesh_dim_names != ("dp_replicate", "dp_shard", "cp", "tp"):
        raise ValueError(f"Pass the whole mesh that longshard.dtensor.init_mesh returns, not {mesh}.")
    if mesh["tp"].size() > 1:
        raise ValueError("longshard.train does not split heads over ranks. Use tp=1, and give those ranks to cp.")


def check_ep(ep: int, experts: int, mesh: DeviceMesh | None = None) -> None:
    if not isinstance(ep, int) or ep < 1 or experts % ep:
        raise ValueError(f"ep must divide the model's {experts} experts, and {ep!r} does not.")
    if mesh is not None and (ranks := mesh.size() // mesh["dp_replicate"].size()) % ep:
        raise ValueError(
            f"ep must divide the {ranks} data and context rank(s) that it is taken from, and {ep} does not."
        )


def gathered(tensor: Tensor) -> Tensor:
    """A sharded parameter or gradient, whole and on the device, also if its shards are offloaded."""
    shards = cast(DTensor, tensor.detach())
    return cast(DTensor, shards.to(mesh_device(shards.device_mesh))).full_tensor().contiguous()


class ParameterMeshes(NamedTuple):
    """Parameters are sharded over the data and context ranks together, and copied over `dp_replicate`."""

    dense: DeviceMesh
    ep: DeviceMesh | None
    """Neighbouring ranks that hold different experts."""
    experts: DeviceMesh
    """The ranks that hold the same experts."""

    @classmethod
    def of(cls, mesh: DeviceMesh, ep: int) -> "ParameterMeshes":
        def with_replicas(shard: DeviceMesh) -> DeviceMesh:
            return shard if mesh["dp_replicate"].size() == 1 else DeviceMesh._concatenate([mesh["dp_replicate"], shard])

        shard = join_dims(mesh, "dp_shard", "cp")
        dense = with_replicas(shard)
        if ep == 1:
            return cls(dense, None, dense)
        split = shard._unflatten(0, (shard.size() // ep, ep), ("expert_shard", "ep"))
        return cls(dense, split["ep"], with_replicas(split["expert_shard"]))
