"""`Checkpoints` in a training loop of the user's own."""

import operator

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from longshard.dtensor import init_mesh
from longshard.fully_shard import MainGradOptimizer, MixedPrecisionPolicy, local_part
from longshard.train import Checkpoints, parallelize, set_stage, shard_batch, update_routing_bias
from tests.support.compare import assert_near
from tests.support.hf_models import packed, random_documents, tiny_model
from tests.support.ranks import on_ranks

STAGES = ["base", "dense", "sparse", "sparse"]


def run(folder, steps, kind, wrapped=False, **options):
    """Train up to `steps`, resuming from the folder if it has a checkpoint."""
    mesh, model = init_mesh(cp=2), tiny_model(num_hidden_layers=2)
    if kind == "main grad":
        model, options["mp_policy"] = model.bfloat16(), MixedPrecisionPolicy(apply_grad_on_fp32_main_grad=True)
    parallelize(model, mesh, lora=LoraConfig(r=2) if kind == "lora" else None, **options)
    if wrapped:
        # Only for its other parameter names. A recomputed layer would round its indexer's gradients in another order.
        model.model.layers[0] = checkpoint_wrapper(model.model.layers[0], checkpoint_fn=operator.call)
    if kind == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    optimizer = MainGradOptimizer(optimizer) if kind == "main grad" else optimizer
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    checkpoints = Checkpoints(folder, model, optimizer, keep=1)
    done, notes = checkpoints.resume()
    scheduler.load_state_dict(notes)
    for step in range(done + 1, steps + 1):
        set_stage(model, STAGES[step - 1])
        out = model(**shard_batch(packed(random_documents([20 + step])), mesh))
        out.loss.backward()
        update_routing_bias(model, out.expert_load, rate=0.1)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % 2 == 0:
            checkpoints.save(step, scheduler.state_dict())
    return model


@pytest.mark.parametrize("kind", ["adamw", "sgd", "main grad", "lora"])
@on_ranks(2)
def test_a_loop_resumes_to_the_weights_of_an_unbroken_one(tmp_path, kind):
    """It stops in a stage that freezes parameters with optimizer state, and resumes into one that trains them."""
    unbroken = run(tmp_path / "unbroken", 4, kind)
    run(tmp_path / "broken", 2, kind)
    resumed = run(tmp_path / "broken", 4, kind, wrapped=kind == "adamw", ep=2 if kind == "sgd" else 1)
    for name, parameter in unbroken.state_dict().items():
        assert_near(resumed.state_dict()[name], parameter, 1e-5 if kind == "sgd" else 0, name)
    assert [path.name for path in (tmp_path / "broken").iterdir()] == ["step-00000004"]


@on_ranks(2)
def test_what_would_lose_or_spoil_a_checkpoint_raises_on_every_rank(tmp_path):
    def checkpoints_of(model, *more):
        return Checkpoints(tmp_path, model, torch.optim.SGD([*model.parameters(), *more], lr=0.1), keep=1)

    mesh = init_mesh(cp=2)
    model = parallelize(tiny_model(), mesh)
    optimizer = torch.optim.Adagrad(model.parameters())  # it has state from the start
    checkpoints = Checkpoints(tmp_path, model, optimizer)
    checkpoints.save(5)
    for message, call in [
        ("above 5", lambda: checkpoints.save(1)),
        ("disagree on the step", lambda: checkpoints.save(6 + dist.get_rank())),
        ("notes may hold", lambda: checkpoints.save(6, {"milestones": {3: 1}})),
        ("notes may hold", lambda: checkpoints.save(6, {"tensor": torch.ones(2)})),
        ("not the model's", lambda: checkpoints_of(model, torch.nn.Parameter(torch.ones(1))).save(6)),
        ("another model", checkpoints_of(parallelize(tiny_model(intermediate_size=8), mesh)).resume),
        ("does not hold", Checkpoints(tmp_path, model, torch.optim.Adagrad(model.lm_head.parameters())).resume),
        ("through parallelize", lambda: checkpoints_of(tiny_model())),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    local_part(model.lm_head.weight).detach()[: dist.get_rank()] = torch.nan
    with pytest.raises(ValueError, match="no longer finite"):
        checkpoints.save(6)
    assert checkpoints.resume() == (5, {})
    assert local_part(model.lm_head.weight).isfinite().all()
