"""What training asks of a mesh."""

from torch.distributed.device_mesh import DeviceMesh

from longshard.dtensor import join_dims


def check_mesh(mesh: DeviceMesh) -> None:
    if mesh.mesh_dim_names != ("dp_replicate", "dp_shard", "cp", "tp"):
        raise ValueError(
            f"Pass the whole mesh that init_mesh returns, not one of the dimensions {mesh.mesh_dim_names}."
        )
    if mesh["tp"].size() > 1:
        raise ValueError("longshard.train does not split heads over ranks. Use tp=1, and give those ranks to cp.")


def parameter_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """Parameters are sharded over the data and context ranks together, and copied over `dp_replicate`."""
    shard = join_dims(mesh, "dp_shard", "cp")
    if mesh["dp_replicate"].size() == 1:
        return shard
    return DeviceMesh._concatenate([mesh["dp_replicate"], shard])
