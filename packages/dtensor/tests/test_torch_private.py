"""These fail when a private name of torch moves."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from longshard.dtensor import init_mesh, torch_private
from tests.support.ranks import on_ranks


def test_torch_reads_its_default_timeouts_from_these_names():
    names = dist.distributed_c10d._get_default_timeout.__code__.co_names
    assert {"default_pg_timeout", "default_pg_nccl_timeout"} <= set(names)


@on_ranks(1)
def test_meshes_and_the_node_of_to_local():
    mesh = init_mesh()
    joined = torch_private.concatenate_meshes([mesh["cp"], mesh["tp"]])
    assert joined.mesh_dim_names == ("cp", "tp")
    assert torch_private.flatten_mesh(mesh, "all").mesh_dim_names == ("all",)
    assert torch_private.unflatten_mesh(mesh["cp"], {"a": 1, "b": 1}, {"b": "gloo"}).mesh_dim_names == ("a", "b")
    local = DTensor.from_local(torch.ones(2, requires_grad=True), mesh["cp"]).to_local()
    assert local.grad_fn.name() == torch_private.TO_LOCAL_NODE
