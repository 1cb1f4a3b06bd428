import dataclasses

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from longshard import fully_shard as fs
from tests.support.compare import assert_near, assert_same_gradients
from tests.support.networks import gradients, mesh_of, network
from tests.support.ranks import on_ranks


@on_ranks(4)
def test_mesh_infos_decide_the_layout():
    mesh, rank, batch = mesh_of(2, 2), dist.get_rank(), torch.randn(4, 3)
    info = fs.HSDPMeshInfo(mesh, shard_mesh_dim=0, replicate_mesh_dim=1)
    assert (info.shard_mesh_rank, info.replicate_mesh_rank) == divmod(rank, 2)
    assert (info.shard_process_group, info.replicate_process_group) == tuple(mesh.get_all_groups())
    for given, placements, ranks in [
        (info, (Replicate(), Shard(0)), [0, 1, 2, 3]),
        (init_device_mesh("cpu", (2, 2)), (Replicate(), Shard(0)), [0, 1, 2, 3]),
        (fs.FSDPMeshInfo(mesh, shard_mesh_dim=0), (Shard(0),), [rank % 2, rank % 2 + 2]),
        (fs.DDPMeshInfo(mesh, replicate_mesh_dim=1), (Replicate(),), [rank // 2 * 2, rank // 2 * 2 + 1]),
    ]:
        model, reference = fs.fully_shard(network(), mesh=given, gradient_reduction="sum"), network()
        model(batch[rank]).sin().sum().backward()
        reference(batch[ranks]).sin().sum().backward()
        assert {p.placements for p in model.parameters()} == {placements}
        assert_same_gradients(model, gradients(reference))


@on_ranks(1)
def test_a_mesh_info_requires_its_dimensions():
    mesh = mesh_of(1, 1)
    for kind, dims in [
        (fs.DataParallelMeshInfo, ()),
        (fs.FSDPMeshInfo, (None, 0)),
        (fs.HSDPMeshInfo, (0,)),
        (fs.DDPMeshInfo, (0,)),
    ]:
        with pytest.raises(ValueError, match="require"):
            kind(mesh, *dims)


class Experts(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.seen = nn.Parameter(weight), None

    def forward(self, hidden):
        self.seen = type(self.weight)
        weight = self.weight.to_local() if isinstance(self.weight, DTensor) else self.weight
        return (weight @ hidden).sin().sum()


@pytest.mark.parametrize(("dim", "size"), [(0, 8), (0, 5), (1, 5)])
@pytest.mark.parametrize("replicated", [False, True])
@on_ranks(4)
def test_a_source_layout_gives_the_global_shape_gradients_and_checkpoint(dim, size, replicated, tmp_path):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    weight, batch = torch.randn(4, size, 3).movedim(1, dim).contiguous(), torch.randn(2, 3)
    reference = Experts(weight)
    sum(map(reference, batch)).backward()
    for as_dtensor in (False, True):
        model = Experts(weight.chunk(2, dim)[mesh["ep"].get_local_rank()].clone())
        info = fs.SourceShardMetaInfo(mesh["ep"], [Shard(dim)], origin_is_dtensor=as_dtensor)
        options = {
            "source_shard_infos": {model.weight: info},
            "replicate_params": {model.weight} if replicated else None,
        }
        fs.fully_shard(model, mesh=mesh["dp"], gradient_reduction="sum", **options)
        model(batch[mesh["dp"].get_local_rank()]).backward()
        assert (model.seen is DTensor) == as_dtensor
        assert_same_gradients(model, gradients(reference))
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / str(as_dtensor))
        dcp.load(loaded := {"weight": torch.empty_like(weight)}, checkpoint_id=tmp_path / str(as_dtensor))
        assert torch.equal(loaded["weight"], weight)


@on_ranks(1)
def test_a_source_layout_is_frozen():
    info = fs.SourceShardMetaInfo(mesh_of(1), [Shard(0)], origin_is_dtensor=True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.origin_is_dtensor = False


@on_ranks(3)
def test_load_into_parameters_on_the_meta_device():
    mesh, reference, batch = mesh_of(3), network(), torch.randn(4, 3)
    with torch.device("meta"):
        model = network()
    model[0].bias.requires_grad_(False)
    fs.fully_shard(model, mesh=mesh, replicate_params={model[3].weight}, ignored_params={model[3].bias})
    for _ in range(2):  # onto the meta device, then over what is there
        for param, values in zip(model.parameters(), reference.parameters(), strict=True):
            sharded = getattr(param, "placements", None) == (Shard(0),)
            fs.load_into_param(param, values.chunk(3)[dist.get_rank()].double() if sharded else values.double())
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == ["0.bias"]
    assert_near(model(batch), reference(batch))
    with pytest.raises(ValueError, match="shard of the parameter"):
        fs.load_into_param(model[0].weight, reference[0].weight)
