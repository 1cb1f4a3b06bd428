import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.checkpoint import checkpoint

from longshard import fully_shard as fs
from longshard.fully_shard import fsdp2
from tests.support.compare import assert_near, assert_same_gradients, whole
from tests.support.events import recorded_events
from tests.support.networks import Branches, gradients, mesh_of, network
from tests.support.ranks import on_ranks

MAIN_GRAD = fs.MixedPrecisionPolicy(apply_grad_on_fp32_main_grad=True)


@on_ranks(2)
def test_each_field_of_the_precision_policy():
    def observe(**fields):
        seen, mesh = {}, mesh_of(2)
        model = fs.fully_shard(nn.PReLU(2), mesh=mesh, mp_policy=fs.MixedPrecisionPolicy(**fields))
        model.forward = lambda x: seen.update(input=x.dtype, weight=model.weight.dtype) or x.sum() * model.weight
        output = model(torch.tensor([256.0 if dist.get_rank() else 1.0]))
        output.sum().backward()
        return seen | {"output": output.dtype, "mean": whole(model.weight.grad)[0].item()}

    bf16, fp32 = torch.bfloat16, torch.float32
    assert observe() == {"input": fp32, "weight": fp32, "output": fp32, "mean": 128.5}
    assert observe(param_dtype=bf16) == {"input": bf16, "weight": bf16, "output": bf16, "mean": 128}
    assert observe(param_dtype=bf16, reduce_dtype=fp32)["mean"] == 128.5
    assert observe(param_dtype=bf16, output_dtype=fp32)["output"] == fp32
    assert observe(param_dtype=bf16, cast_forward_inputs=False)["input"] == fp32


@on_ranks(2)
def test_torchs_own_precision_policy_is_applied_or_refused():
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float16)
    assert fs.fully_shard(network(), mp_policy=policy)(torch.ones(3)).dtype == torch.float16
    vars(policy)["param_dtype_override_fn"] = lambda param: param.dtype  # a field from torch 2.15 on
    with pytest.raises(ValueError, match="param_dtype_override_fn is not supported"):
        fs.fully_shard(network(), mp_policy=policy)


@pytest.mark.parametrize("offload", [fs.OffloadPolicy(), fs.CPUOffloadPolicy()], ids=["", "offload"])
@on_ranks(2)
def test_main_grad_accumulates_in_fp32(offload):
    model = nn.Linear(1, 3).bfloat16()
    fs.fully_shard(model, mesh=mesh_of(2), mp_policy=MAIN_GRAD, offload_policy=offload, replicate_params={model.bias})
    for _ in range(2):
        model.zero_grad()
        for factor in (512, 1, 1):  # a bf16 sum would stay at 512
            (factor * (1 + 2 * dist.get_rank()) * model(torch.ones(1).bfloat16()).float().sum()).backward()
        for param in model.parameters():
            assert (param.grad, param.main_grad.placements) == (None, param.placements)
            assert whole(param.main_grad).unique().tolist() == [1028]
    with pytest.raises(RuntimeError, match="MainGradOptimizer"):
        torch.optim.SGD(model.parameters()).step()


@on_ranks(2)
def test_the_optimizer_wrapper_keeps_updates_that_bf16_would_lose():
    def build():
        model = fs.fully_shard(nn.Linear(1, 2, bias=False).bfloat16(), mesh=mesh_of(2), mp_policy=MAIN_GRAD)
        optimizer = fs.MainGradOptimizer(torch.optim.SGD(model.parameters(), lr=2.0**-9, momentum=1e-9))
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.25)
        return model, optimizer

    def train(steps):
        for _ in range(steps):
            (4 * model(torch.ones(1).bfloat16()).sum()).backward()
            assert fs.clip_grad_norm_(model.parameters(), 2**0.5).item() == pytest.approx(32**0.5)
            optimizer.step()
            optimizer.zero_grad()

    model, optimizer = build()
    nn.init.ones_(model.weight)  # after the masters were made
    train(3)
    assert whole(model.weight).unique().item() == 1
    weights, state = model.state_dict(), optimizer.state_dict()
    model, optimizer = build()
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    train(2)
    assert whole(model.weight).unique().item() == 1 - 2**-8
    assert whole(optimizer.state_dict()["state"][0]["master"]).flatten().tolist() == pytest.approx(
        [1 - 5 * 2**-11] * 2, abs=1e-6
    )


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad])
@on_ranks(2)
def test_the_wrapper_with_torchs_optimizers_and_checkpoints(kind, tmp_path):
    def build():
        model = network().bfloat16()
        for layer in (model[0], model[2], model[3]):  # the root is no unit, so its `zero_grad` misses `main_grad`
            fs.fully_shard(layer, mesh=mesh_of(2), mp_policy=MAIN_GRAD)
        return model, fs.MainGradOptimizer(kind(model.parameters(), lr=0.01))

    def step():
        model(batch).sin().sum().backward()
        for twin, param in zip(reference.parameters(), model.parameters(), strict=True):
            twin.grad = whole(param.main_grad)
        optimizer.step()
        plain.step()
        model.zero_grad()
        for twin, param in zip(reference.parameters(), model.parameters(), strict=True):
            assert param.main_grad is None
            assert_near(optimizer.state[param]["master"], twin, 1e-6)

    (model, optimizer), reference, batch = build(), network().bfloat16().float(), torch.randn(4, 3).bfloat16()
    plain = kind(reference.parameters(), lr=0.01)
    step()
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path)
    model, optimizer = build()
    dcp.load(state := dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    step()


@on_ranks(2)
def test_a_failed_backward_leaves_nothing_in_flight():
    model, reference, batch = network(), network(), torch.randn(4, 3)
    fs.fully_shard(model[3], mesh=fs.DDPMeshInfo(mesh_of(2), replicate_mesh_dim=0))
    hidden = model[:3](batch)
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model[3](hidden).sum().backward()
    model.zero_grad()
    for each in (model, reference):
        each(batch).sin().sum().backward()
    assert_same_gradients(model, gradients(reference))


@pytest.mark.parametrize("order", [1, 2, float("inf")])
@on_ranks(4)
def test_clipping_takes_sharded_and_replicated_parameters_together(order):
    model, reference, batch = network(), network(), torch.randn(4, 3)
    fs.fully_shard(model[0], mesh=mesh_of(4))
    fs.fully_shard(model, mesh=mesh_of(2, 2), replicate_params=set(model[3].parameters()))
    for each in (model, reference):
        each(batch).sin().sum().backward()
    expected = nn.utils.clip_grad_norm_(reference.parameters(), 0.1, order)
    assert_near(fs.clip_grad_norm_(model.parameters(), 0.1, order), expected)
    assert_same_gradients(model, gradients(reference))


@on_ranks(2)
def test_offload_reaches_fsdp_and_pins_nothing_without_an_accelerator():
    for policy, offloaded in ((fs.OffloadPolicy(), False), (fs.CPUOffloadPolicy(), True)):
        model = fs.fully_shard(network(), mesh=mesh_of(2), offload_policy=policy)
        assert {(p.offload_to_cpu, p.pin_memory) for p in fsdp2.param_group(model).fsdp_params} == {(offloaded, False)}


def test_pin_memory_is_passed_on_for_an_accelerator():
    accelerator = type("Mesh", (), {"device_type": "cuda"})
    pinned = [fs.shard._torch_offload(fs.CPUOffloadPolicy(pin), accelerator).pin_memory for pin in (True, False)]
    assert pinned == [True, False]


@pytest.mark.parametrize(("fusion", "all_reduces", "buffers"), [((), 4, 4), ((True,), 1, 4), ((True, True), 1, 1)])
@on_ranks(2)
def test_replicated_parameters_train_as_in_one_process_under_each_fusion(fusion, all_reduces, buffers):
    model, reference, batch, seen = network(), network(), torch.randn(2, 4, 3), []
    nn.init.constant_(model[3].bias, dist.get_rank())  # the first rank's values win
    names = [name for name, _ in model.named_parameters() if name[0] != "0"]
    options = {
        "replicate_params": set(map(model.get_parameter, names)),
        "comm_fusion_policy": fs.CommFusionPolicy(*fusion),
    }
    fs.fully_shard(model, mesh=mesh_of(2), gradient_reduction="sum", **options)
    model[2].register_forward_pre_hook(lambda module, _: seen.append(module.weight))
    loss = model(batch[dist.get_rank()]).sin().sum()
    with recorded_events() as events:
        loss.backward()
    reference(batch).sin().sum().backward()
    assert_same_gradients(model, gradients(reference))
    assert not isinstance(seen[0], DTensor)
    assert {model.get_parameter(name).placements for name in names} == {(Replicate(),)}
    assert events.count("longshard::all_reduce") == events.count("longshard::wait_grad_handle") == all_reduces
    assert len({model.get_parameter(name).grad.to_local().untyped_storage().data_ptr() for name in names}) == buffers
    for each in (model, reference):
        nn.utils.clip_grad_norm_(each.parameters(), 0.5)
        torch.optim.AdamW(each.parameters(), fused=True).step()
    assert_near(model(batch), reference(batch))


@on_ranks(2)
def test_replicated_parameters_are_never_cast():
    model, seen = network(), []
    policy = fs.MixedPrecisionPolicy(torch.bfloat16)
    fs.fully_shard(model, mesh=mesh_of(2), mp_policy=policy, replicate_params=set(model[3].parameters()))
    for module in (model[0], model[3]):
        module.register_forward_pre_hook(lambda module, _: seen.append(module.weight.dtype))
    model(torch.ones(3))
    assert seen == [torch.bfloat16, torch.float32]


@on_ranks(2)
def test_a_replicated_parameter_that_one_rank_skips():
    model, reference = (Branches([network(), network()]) for _ in range(2))
    fs.fully_shard(model, mesh=mesh_of(2), gradient_reduction="sum", replicate_params=set(model[1].parameters()))
    model(dist.get_rank()).backward()
    (reference(0) + reference(1)).backward()
    assert_same_gradients(model, gradients(reference))


class Checkpointed(nn.Sequential):
    def forward(self, hidden, reentrant):
        for part in self:
            hidden = checkpoint(part, hidden, use_reentrant=reentrant)
        return hidden


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_replicated_parameters_under_checkpointing_inside_and_around_units(reentrant):
    model, reference, batch = Checkpointed(*network()), network(), torch.randn(2, 2, 3, requires_grad=True)
    biases = {module.bias for module in model if hasattr(module, "bias")}
    for unit in (model[2], model):
        fs.fully_shard(unit, mesh=mesh_of(2), gradient_reduction="sum", replicate_params=biases)
    sum(model(micro[dist.get_rank()], reentrant).sin().sum() for micro in batch).backward()
    reference(batch).sin().sum().backward()
    assert_same_gradients(model, gradients(reference))


@on_ranks(2)
def test_shard_placement_fn_chooses_the_dimension():
    layer = nn.Linear(4, 6)
    fs.fully_shard(layer, shard_placement_fn=lambda p, weight=layer.weight: Shard(1) if p is weight else None)
    assert (layer.weight.placements, layer.bias.placements) == ((Shard(1),), (Shard(0),))


@on_ranks(2)
def test_reshard_after_forward_decides_whether_parameters_stay_gathered():
    for reshard in (False, True):
        layer = fs.fully_shard(nn.Linear(4, 6), reshard_after_forward=reshard)
        layer(torch.ones(4))
        assert isinstance(layer.weight, DTensor) == reshard


@on_ranks(2)
def test_ignored_parameters_are_left_as_they_are():
    model, reference, batch = network(), network(), torch.randn(4, 3)
    fs.fully_shard(model[2])
    fs.fully_shard(model, ignored_params={model[0].bias, *model[2].parameters()})
    for each in (model, reference):
        each(batch).sin().sum().backward()
    assert not isinstance(model[0].bias, DTensor)
    assert_same_gradients(model, gradients(reference))


@on_ranks(2)
def test_arguments_that_are_invalid_or_come_too_late_are_refused():
    model = network()
    taken = model[2].bias
    fs.fully_shard(model)
    for message, call in [
        ("not been applied", lambda: fs.fully_shard(model)),
        ("earlier fully_shard", lambda: fs.fully_shard(nn.Sequential(model), replicate_params={model[2].bias})),
        ("earlier fully_shard", lambda: fs.fully_shard(nn.Sequential(model), ignored_params={taken})),
        ("parameters themselves", lambda: fs.fully_shard(network(), replicate_params=["0.bias"])),
        ("instance of OffloadPolicy", lambda: fs.fully_shard(network(), offload_policy=fs.CPUOffloadPolicy)),
        ("instance of MixedPrecisionPolicy", lambda: fs.fully_shard(network(), mp_policy=torch.bfloat16)),
        ('"mean" or "sum"', lambda: fs.fully_shard(network(), gradient_reduction="max")),
        ("needs enable_comm_fusion", lambda: fs.CommFusionPolicy(comm_fusion_zero_copy=True)),
        ("reduced in fp32", lambda: fs.MixedPrecisionPolicy(None, torch.bfloat16, apply_grad_on_fp32_main_grad=True)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@on_ranks(2)
def test_a_tied_parameter_is_never_untied():
    for replicated in (False, True):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[1].weight = model[0].weight
        options = {"replicate_params": {model[0].weight} if replicated else None}
        fs.fully_shard(model[0], **options)
        with pytest.raises(ValueError, match="shared with an earlier unit"):
            fs.fully_shard(model, **options)


@pytest.mark.parametrize("scheduled", ["before", "inner", "wrapper"])
def test_a_scheduler_may_hold_either_optimizer(scheduled):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)

    weight = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    inner = torch.optim.SGD([weight], lr=1.0)
    early = scheduled == "before" and schedule(inner)
    wrapper = fs.MainGradOptimizer(inner)
    scheduler = early or schedule(inner if scheduled == "inner" else wrapper)
    for _ in range(4):
        weight.grad = torch.ones_like(weight)
        wrapper.step()
        scheduler.step()
    assert (weight.item(), wrapper.state_dict()["param_groups"][0]["lr"]) == (-(0 + 1 + 2 + 3), 4)


@on_ranks(2)
def test_an_optimizer_from_before_the_sharding_is_refused():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    fs.fully_shard(model)(torch.ones(4, 3)).sum().backward()
    with pytest.raises(RuntimeError, match="before the model was sharded"):
        optimizer.step()


@on_ranks(2)
def test_one_ranks_saved_shards_do_not_load_on_another(tmp_path):
    model, rank = fs.fully_shard(nn.Linear(4, 4)), dist.get_rank()
    torch.save(model.state_dict(), tmp_path / str(rank))
    dist.barrier()
    model.load_state_dict(torch.load(tmp_path / str(rank)))
    model.load_state_dict({name: p.redistribute(placements=[Replicate()]) for name, p in model.state_dict().items()})
    with pytest.raises(ValueError, match="another rank's shard of weight"):
        model.load_state_dict(torch.load(tmp_path / str(1 - rank)))


@on_ranks(1)
def test_torchs_optimizers_refuse_half_precision_shards_unless_they_are_wrapped():
    model = fs.fully_shard(network().bfloat16(), mesh=mesh_of(1))
    model(torch.ones(3).bfloat16()).sin().sum().backward()
    optimizer, before = torch.optim.AdamW(model.parameters(), lr=0.1), whole(model[0].weight).clone()
    with pytest.raises(ValueError, match="Wrap it in MainGradOptimizer"):
        optimizer.step()
    assert torch.equal(whole(model[0].weight), before)
    fs.MainGradOptimizer(optimizer).step()
    assert not torch.equal(whole(model[0].weight), before)
