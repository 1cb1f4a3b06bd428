import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from longshard.fully_shard import MainGradOptimizer, MixedPrecisionPolicy, fully_shard
from tests.support.compare import assert_near, assert_same_gradients
from tests.support.networks import Branches, gradients, mesh_of, network
from tests.support.ranks import on_ranks


@pytest.mark.parametrize(("ranks", "shape"), [(1, (1,)), (3, (3,)), (4, (2, 2)), (2, (2, 1))], ids=str)
@on_ranks()
def test_summed_and_averaged_gradients_equal_one_process(ranks, shape):
    mesh = mesh_of(*shape)
    for reduction, divisor in (("sum", 1), ("mean", ranks)):
        model, reference = network(), network()
        for unit in (model[0], [model[2], model[3]], model):
            fully_shard(unit, mesh=mesh, gradient_reduction=reduction)
        for batch in torch.randn(2, ranks, 3):
            model(batch[dist.get_rank()]).sin().sum().backward()
            (reference(batch).sin().sum() / divisor).backward()
        assert_same_gradients(model, gradients(reference))


@pytest.mark.parametrize("torch_has_the_switch", [True, False])
@on_ranks(2)
def test_a_parameter_that_one_rank_skips_counts_as_zero_there(torch_has_the_switch):
    if not torch_has_the_switch and hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        del FSDPModule.set_reduce_scatter_unused_params
    model, reference = (Branches([network(), network()]) for _ in range(2))
    fully_shard(model, mesh=mesh_of(2), gradient_reduction="sum")(dist.get_rank()).backward()
    (reference(0) + reference(1)).backward()
    assert_same_gradients(model, gradients(reference))


@on_ranks(2)
def test_backward_may_begin_at_a_tensor_that_a_hook_has_kept():
    def keep_and_replace(_module, _args, output):
        kept.append(output)
        return 2 * output

    batch, kept = torch.randn(2, 3), []
    for hooked in (1, 2):  # a module of the root, and a unit whose own hooks see another tensor
        model, reference = network(), network()
        for each in (model, reference):
            each[hooked].register_forward_hook(keep_and_replace)
        for unit in (model[2], model):
            fully_shard(unit, mesh=mesh_of(2), gradient_reduction="sum")
        for each, rows in ((model, batch[dist.get_rank()]), (reference, batch)):
            each(rows)
            kept.pop().sin().sum().backward()
        for name, gradient in gradients(reference).items():
            assert_near(model.get_parameter(name).grad, gradient, name=name)


@on_ranks(2)
def test_the_optimizer_leaves_a_parameter_that_no_rank_uses():
    for shape, replicated, main_grad in [((2,), False, False), ((2,), True, True), ((2, 1), False, True)]:
        model, reference = (Branches([network() for _ in range(4)]) for _ in range(2))
        fully_shard(
            model,
            mesh=mesh_of(*shape),
            gradient_reduction="sum",
            replicate_params=list(model.parameters()) if replicated else None,
            mp_policy=MixedPrecisionPolicy(apply_grad_on_fp32_main_grad=main_grad),
        )
        optimizer, plain = (torch.optim.SGD(each.parameters(), 0.1, 0.9, weight_decay=1) for each in (model, reference))
        optimizer = MainGradOptimizer(optimizer) if main_grad else optimizer
        for microbatches in ([(0, 1), (2, 2)], [(3, 0)]):
            for branches in microbatches:
                weight = float(branches != (2, 2))  # a gradient of zeros is a gradient
                (weight * model(branches[dist.get_rank()])).backward()
                (weight * sum(map(reference, branches))).backward()
            for each in (optimizer, plain):
                each.step()
                each.zero_grad()
        for name, parameter in reference.named_parameters():
            assert_near(model.get_parameter(name), parameter, 1e-4, name)


@on_ranks(2)
def test_a_frozen_unit_starts_training_under_bf16():
    model, reference, batch = network(), network(), torch.randn(4, 3)
    model[0].requires_grad_(False)
    for unit in (model[0], model):
        fully_shard(unit, mesh=mesh_of(2), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model(batch).sin().sum().backward()
    model.requires_grad_().zero_grad()
    for each in (model, reference):
        each(batch).sin().sum().backward()
    assert_same_gradients(model, gradients(reference), tolerance=0.1)


@on_ranks(2)
def test_a_unit_that_is_frozen_and_no_longer_runs_gets_no_gradient():
    model = Branches([network(), network()])
    first = model[0]
    for unit in (first, model):
        fully_shard(unit, mesh=mesh_of(2))
    model(0).backward()
    first.requires_grad_(False).zero_grad()
    model(1).backward()
    assert all(parameter.grad is None for parameter in first.parameters())


@pytest.mark.parametrize("reshard", [True, False])
@on_ranks(2)
def test_zero_grad_after_a_forward_without_gradients(reshard):
    model, batch = fully_shard(network(), mesh=mesh_of(2), reshard_after_forward=reshard), torch.randn(4, 3)
    model(batch).sin().sum().backward()
    expected = gradients(model)
    with torch.no_grad():
        model(batch)
    model.zero_grad()
    model(batch).sin().sum().backward()
    assert_same_gradients(model, {name: gradient.full_tensor() for name, gradient in expected.items()}, 0)
