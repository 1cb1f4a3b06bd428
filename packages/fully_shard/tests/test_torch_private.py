"""These fail when a private name of torch moves."""

import torch
from torch import nn
from torch.distributed import fsdp

from longshard.collectives.torch_private import call_after_backward
from longshard.dtensor import world_mesh
from longshard.fully_shard import fsdp2, torch_private
from tests.support.ranks import on_ranks


def test_a_parameter_is_swapped_and_a_callback_follows_backward():
    module, seen = nn.Linear(1, 1), []
    bias = torch_private.registered_parameters(module)["bias"] = torch.ones(1, requires_grad=True)
    bias.register_hook(lambda _: call_after_backward(lambda: seen.append(bias.grad.item())))
    module(torch.ones(1)).backward()
    assert seen == [1]


def test_a_modules_own_forward_hooks_and_the_global_ones_are_found():
    module, for_all = nn.Identity(), nn.modules.module
    module.register_forward_pre_hook(min)
    module.register_forward_hook(max)
    with for_all.register_module_forward_pre_hook(any), for_all.register_module_forward_hook(all):
        assert [[*table.values()] for table in torch_private.forward_hook_tables(module)] == [
            [min],
            [max],
            [any],
            [all],
        ]


@on_ranks(1)
def test_fsdp2_has_the_attributes_that_are_overwritten():
    """Assigning to one that has moved would raise nothing."""
    module = fsdp.fully_shard(nn.Linear(2, 2), mesh=world_mesh())
    module(torch.ones(2)).sum().backward()
    group = fsdp2.param_group(module)
    assert {"_reduce_dtype", "_training_state", "_init_mp_dtypes", "post_backward", "wait_for_unshard"} <= set(
        dir(group)
    )
    assert hasattr(group, "_orig_dtype") == fsdp2.GROUP_HAS_GRAD_DTYPE
    assert hasattr(group.fsdp_params[0], "sharded_grad_dtype") != fsdp2.GROUP_HAS_GRAD_DTYPE
    assert {"is_dtensor", "_module_info"} <= set(dir(group.fsdp_params[0]))
    read = type(group.fsdp_params[0]).init_unsharded_param.__code__.co_names
    assert {"is_dtensor", "_unsharded_dtensor_spec"} & set(read)  # which of the two depends on the release
    shard = torch_private.sharded_like(module.weight, torch.ones(2, 2).double())
    assert (shard.dtype, shard.placements) == (torch.float64, module.weight.placements)
