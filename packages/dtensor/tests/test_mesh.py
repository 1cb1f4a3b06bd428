import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from longshard.dtensor import SequenceLayout, get_device_handle, get_group_local_rank, init_mesh, join_dims
from tests.support.ranks import on_ranks


@on_ranks(4)
def test_dp_shard_takes_the_ranks_left_over():
    mesh = init_mesh(cp=2)
    assert dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)) == {
        "dp_replicate": 1,
        "dp_shard": 2,
        "cp": 2,
        "tp": 1,
    }


@on_ranks(4)
def test_a_rank_is_counted_within_its_group():
    mesh = init_mesh(cp=2)
    assert get_group_local_rank(mesh["cp"].get_group()) == dist.get_rank() % 2


@on_ranks(4)
def test_joined_dimensions_make_their_group_once():
    mesh = init_mesh(cp=2)
    assert join_dims(mesh, "dp_shard", "cp").mesh.tolist() == [0, 1, 2, 3]
    assert join_dims(mesh).get_group() is join_dims(mesh).get_group()


@on_ranks(2)
def test_keys_do_not_queue_behind_parameters_when_cp_spans_all_ranks():
    mesh = init_mesh(cp=2)
    assert mesh["cp"].get_group() is not join_dims(mesh, "dp_shard", "cp").get_group()


@on_ranks(1)
def test_the_default_device_without_an_accelerator_is_the_cpu():
    assert get_device_handle() is torch.cpu


@on_ranks(2)
def test_sizes_that_do_not_fit_and_invalid_arguments_are_refused():
    for sizes in ({"cp": 3}, {"cp": 1, "dp_shard": 1}, {"cp": 2, "tp": 2}):
        with pytest.raises(ValueError, match="does not fit the 2 rank"):
            init_mesh(**sizes)
    with pytest.raises(ValueError, match="cp must be a positive integer"):
        init_mesh(cp=0)
    with pytest.raises(ValueError, match="timedelta"):
        init_mesh(timeout=60)


def test_one_rank_without_a_launcher():
    program = "from longshard.dtensor import init_mesh; print(init_mesh(device_type='cpu').size())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"


@on_ranks(2)
def test_a_layout_describes_this_ranks_tokens():
    mesh = init_mesh(cp=2)
    layout = SequenceLayout.contiguous(5, mesh["cp"], [2, 3])
    positions, position_ids = [([0, 1, 2], [0, 1, 0]), ([3, 4], [1, 2])][dist.get_rank()]
    assert layout.position_ids.tolist() == position_ids
    assert layout.shard(torch.arange(5)[None], 1).tolist() == [positions]
    assert (layout.positions.dtype, layout.position_ids.dtype) == (torch.int64, torch.int64)
    assert layout.key_ranges.dtype == torch.int32


@on_ranks(1)
def test_a_layout_refuses_another_length_and_a_mesh_of_several_dimensions():
    mesh = init_mesh()
    with pytest.raises(ValueError, match="whole sequence"):
        SequenceLayout.contiguous(5, mesh["cp"]).shard(torch.zeros(6), 0)
    with pytest.raises(ValueError, match=r'mesh\["cp"\]'):
        SequenceLayout.balanced(5, mesh)
