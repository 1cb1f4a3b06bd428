"""What a cluster would meet, on the pretend accelerator. `tools/benchmark cluster` does the same at full size."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from longshard import fully_shard as fs
from longshard.dtensor import init_mesh
from longshard.models import ModulePaths, NormedGroupedAttention, grouped_sizes, grouped_spec, register, registry
from longshard.planning import host_memory, peak_memory, traffic
from longshard.train import parallelize, shard_batch
from tests.support import pretend
from tests.support.compare import relative_error, whole
from tests.support.hf_models import one_process, packed, random_documents, tiny_model
from tests.support.pretend.full_size import Run, simulate

UNLIKE = [[60, 30], [5] * 9]
"""The documents of two CP groups. Only the first has any that is longer than top-k."""
QWEN3_WITH_BLOCKS = {"num_key_value_heads": 8, "intermediate_size": 12288, "vocab_size": 8192, "added_indexers": True}
QWEN3_WITH_BLOCKS |= {"index_topk": 2048, "index_block_size": 128, "index_local_blocks": 1}
QWEN3_WITH_BLOCKS |= {"index_n_heads": 8, "index_head_dim": 128, "max_position_embeddings": 2**17}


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


@pytest.mark.slow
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
        Run("mistral", layers=3, stage="base", ranks=32, ep=1, tokens=32768),
        Run("minimax_m3_vl_text", layers=3, ranks=128, ep=128),
        Run("qwen3", layers=3, ranks=32, ep=1, changes=(*QWEN3_WITH_BLOCKS.items(),)),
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
        "sliding window",
        "full layers beside blocks",
        "added blocks",
    ],
)
def test_a_few_full_size_layers_keep_to_the_plan_and_wait_once(run):
    log, job = simulate(run), run.job()
    assert log.stalls() == (0, 1 if run.ep > 1 else 0, 0)
    assert not log.pageable
    assert_planned(job, log)


def assert_planned(job, log):
    assert peak_memory(job).total == pytest.approx(log.peak, rel=0.05)
    assert traffic(job).total == pytest.approx(log.sent(), rel=0.05)
    assert host_memory(job).activations / job.devices_per_machine == pytest.approx(log.pinned_peak, rel=0.05, abs=2**25)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "stage", "ep", "changes"),
    [
        ("qwen3_5_text", "base", 1, {"intermediate_size": 256}),
        ("kimi_linear", "base", 8, {"intermediate_size": 256, "moe_intermediate_size": 64}),
        ("glm5_next_text", "sparse", 32, {"index_kpool": 4}),
    ],
)
def test_a_hybrid_keeps_to_the_plan_on_flas_kernels(model_type, stage, ep, changes):
    """With narrow MLPs, the peak is in the delta rule's backward."""
    changes = (
        changes
        | {"vocab_size": 256, "hidden_size": 1024}
        | dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    )
    run = Run(model_type, 4, stage, ranks=128, ep=ep, changes=(*changes.items(),))
    log = simulate(run)
    assert log.launches["fla"]
    assert log.stalls() == (0, 1 if ep > 1 else 0, 0)
    assert_planned(run.job(), log)


class FlexOlmoAttention(NormedGroupedAttention):
    """Its norms cover all heads together."""

    def query_heads(self):
        return self.module.q_norm(self.module.q_proj(self.hidden)).unflatten(2, (-1, self.module.head_dim))

    def key_heads(self):
        return self.module.k_norm(self.module.k_proj(self.hidden)).unflatten(2, (-1, self.module.head_dim))


def flex_olmo_sizes(config):
    experts = {"experts": config.num_experts, "experts_per_token": config.num_experts_per_tok}
    return replace(grouped_sizes(config), **experts, expert_width=config.intermediate_size)


FLEX_OLMO = replace(grouped_spec("flex_olmo", FlexOlmoAttention, flex_olmo_sizes), paths=ModulePaths(branch_starts=()))


class AddedTypeRun(Run):
    def config(self):
        register(FLEX_OLMO)  # the simulation has a process of its own
        return super().config()


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
@mock.patch.dict(registry._SPECS)
def test_a_registered_type_is_planned_without_formulas(checkpointed):
    """Its layers have no parts. Their norms save fp32 copies and follow the branches, so backward needs the experts'
    output, and a recomputation sends it again."""
    changes = {"num_experts": 32, "num_experts_per_tok": 2, "intermediate_size": 1024, "num_key_value_heads": 8}
    changes |= {"vocab_size": 1024, "pad_token_id": 0, "eos_token_id": 1, "max_position_embeddings": 2**16}
    options = (("activation_checkpointing", checkpointed),)
    run = AddedTypeRun(
        "flex_olmo", 3, "base", 32, cp=2, ep=32, tokens=32768, options=options, changes=(*changes.items(),)
    )
    assert_planned(run.job(), simulate(run))
