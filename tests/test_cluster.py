"""What a cluster would meet, on the pretend accelerator. `tools/benchmark cluster` does the same at full size."""

import pytest
import torch
import torch.distributed as dist

from longshard import fully_shard as fs
from longshard.dtensor import init_mesh
from longshard.planning import host_memory, peak_memory, traffic
from longshard.train import parallelize, shard_batch
from tests.support import pretend
from tests.support.compare import relative_error, whole
from tests.support.hf_models import one_process, packed, random_documents, tiny_model
from tests.support.pretend.full_size import Run, simulate

UNLIKE = [[60, 30], [5] * 9]
"""The documents of two CP groups. Only the first has any that is longer than top-k."""


def flat(gradients):
    return torch.cat([whole(gradients[name]).cpu().flatten() for name in sorted(gradients)])


@pytest.mark.parametrize(
    ("model_type", "stage", "cp", "options"),
    [
        ("glm_moe_dsa", "sparse", 2, {"ep": 2, "activation_checkpointing": True}),
        ("qwen3_moe", "dense", 1, {"ep": 2}),
    ],
)
@pretend.on_ranks(2)
def test_a_step_in_bf16_has_the_gradients_of_one_process(model_type, stage, cp, options):
    mesh, model, batches = init_mesh(cp=cp), tiny_model(model_type), [random_documents(each) for each in UNLIKE]
    documents = [document for batch in batches[: 2 // cp] for document in batch]
    exact, theirs = (
        flat(one_process(m, documents, stage).gradients) for m in (model, tiny_model(model_type).bfloat16())
    )
    parallelize(model, mesh, stage=stage, **options)
    with pretend.recording() as log:
        model(**shard_batch(packed(batches[dist.get_rank() // cp]), mesh)).loss.backward()
        norm = fs.clip_grad_norm_(model.parameters(), 1e9)
        torch.optim.AdamW(model.parameters()).step()
    pretend.assert_same_collectives(log)
    ours = flat({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
    assert 1e-3 < relative_error(ours, exact) <= 1.5 * relative_error(theirs, exact)
    assert norm.item() == pytest.approx(ours.norm().item(), rel=1e-4)
    assert {fs.local_part(p).device.type for p in model.parameters()} == {"pretend"}


@pytest.mark.parametrize(
    "run",
    [
        Run(layers=3),
        Run(layers=3, stage="dense", ep=8),
        Run(layers=2, stage="base", ep=32, lora=16, popular=4),
        Run(layers=3, stage="frozen", tokens=24576, documents=24, options=(("offload_activations", True),)),
        Run("glm_moe_dsa", layers=2, stage="dense", documents=16, device_type="npu", changes=(("vocab_size", 256),)),
        Run("hy_v4", layers=3, tokens=8192, options=(("activation_checkpointing", False),)),
        Run("deepseek_v4", layers=4, tokens=8192, ranks=128, ep=32),
        Run("deepseek_v4", layers=4, tokens=8192, ranks=128, ep=8, stage="dense"),
    ],
    ids=[
        "sparse",
        "warm-up",
        "lora and skew",
        "offloaded chunks",
        "ascend",
        "hyper-connections",
        "entries",
        "mixed streams in the warm-up",
    ],
)
def test_a_few_full_size_layers_keep_to_the_plan_and_wait_once(run):
    log, job = simulate(run), run.job()
    assert log.stalls() == (0, 1, 0)
    assert not log.pageable
    assert peak_memory(job).total == pytest.approx(log.peak, rel=0.05)
    assert traffic(job).total == pytest.approx(log.sent(), rel=0.05)
    assert host_memory(job).activations / job.devices_per_machine == pytest.approx(log.pinned_peak, rel=0.05, abs=2**25)
