"""These fail when a private name of torch moves."""

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import all_reduce
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from longshard.context_parallel import torch_private
from longshard.context_parallel.checks.isolation import WithoutDropout
from tests.support.ranks import on_ranks


@pytest.mark.parametrize("reentrant", [False, True])
def test_either_form_of_checkpoint_is_detected(reentrant):
    def state():
        return torch_private.saved_tensors_pack_hook() is not None, torch_private.in_function_forward()

    inside = []
    checkpoint(lambda x: inside.append(state()) or x.sin(), torch.ones(1, requires_grad=True), use_reentrant=reentrant)
    assert (state(), inside) == ((False, False), [(not reentrant, reentrant)])


def test_dispatch_modes_can_be_disabled():
    with FlopCounterMode(display=False) as counter, torch_private.disable_dispatch_modes():
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 0


def test_a_modules_registries():
    registries = torch_private.module_registries(torch.nn.BatchNorm1d(1))
    assert [next(iter(registry), None) for registry in registries] == ["running_mean", "weight", None]


def test_a_modules_hooks():
    module = torch.nn.Identity()
    module.register_forward_pre_hook(min)
    module.register_forward_hook(max)
    module.register_full_backward_pre_hook(any)
    module.register_full_backward_hook(all)
    assert torch_private.module_hooks(module) == [min, max, any, all]


def test_forward_hooks_are_found():
    module = torch.nn.Identity()
    for register in (module.register_forward_hook, torch.nn.modules.module.register_module_forward_hook):
        with register(print):
            assert torch_private.output_hooks(module) == [print]
        assert not torch_private.output_hooks(module)


def test_meta_and_fake_tensors_have_no_values():
    with FakeTensorMode():
        fake = torch.ones(1)
    tensors = (torch.ones(1), torch.ones(1, device="meta"), fake)
    assert [torch_private.has_values(tensor) for tensor in tensors] == [True, False, False]


def test_a_function_mode_applies_to_recomputation():
    x = torch.ones(64, requires_grad=True)
    with WithoutDropout():
        torch_private.run_backward(checkpoint(torch.nn.functional.dropout, x, use_reentrant=True).sum())
    assert (x.grad == 1).all()


@on_ranks(1)
def test_an_asynchronous_result_becomes_a_plain_tensor():
    assert type(torch_private.awaited(all_reduce(torch.ones(1), "sum", dist.group.WORLD))) is torch.Tensor
