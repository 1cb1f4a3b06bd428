"""The estimates beside real steps. `tools/benchmark plans` and `cluster` compare them at larger sizes."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from longshard.dtensor import UserError, init_mesh
from longshard.fully_shard import local_part
from longshard.models import build_on_meta, registry, spec_of
from longshard.planning import Job, Weights, meshes, operations, peak_memory, traffic
from longshard.train import parallelize, shard_batch
from longshard.train.stages import Stage
from tests.support.events import dispatched
from tests.support.hf_models import packed, random_documents, tiny_model
from tests.support.ranks import on_ranks


def parallelize_and_plan(mesh, stage, **options):
    """Return a parallelized model, and the job that describes it on one document of 40 tokens."""
    model = tiny_model("glm_moe_dsa", n_routed_experts=6)
    sizes, weights = spec_of(model.config).sizes(model.config), Weights.of(model, stage)
    job = Job(sizes, weights, stage, 40, 4, cp=4, ep=2, itemsize=4, device_type="cpu", **options)
    parallelize(
        model, mesh, stage=stage, ep=2, refetch_keys=job.refetch_keys, activation_checkpointing=job.checkpointed
    )
    return model, job


@on_ranks(4)
def test_the_estimated_key_traffic_is_what_a_step_sends():
    mesh = init_mesh(cp=4)
    micro = shard_batch(packed(random_documents([40])), mesh)
    for stage, option in zip(Stage, ("refetch_keys", "checkpointed", "checkpointed", "refetch_keys"), strict=True):
        model, job = parallelize_and_plan(mesh, stage, **{option: True})
        with dispatched("c10d") as calls:
            model(**micro).loss.backward()
        # longshard's own collectives send rows of bytes. A key has 22 fp32 values, and an index key 12.
        rows = [args[1] for _, args in calls if torch.is_tensor(args[1]) and args[1].ndim == 2]
        keys = [each for each in rows if each.shape[1] in (4 * 22, 4 * 12)]
        # This rank's 10 tokens go to 3 other ranks.
        assert traffic(job).keys == sum(3 * 10 * each.shape[1] for each in keys) > 0, stage


@on_ranks(4)
def test_the_estimated_parameter_memory_is_that_of_the_shards():
    mesh = init_mesh(cp=4)
    for stage in (Stage.DENSE, Stage.SPARSE):
        model, job = parallelize_and_plan(mesh, stage)
        held = sum(local_part(p).untyped_storage().nbytes() for p in model.parameters())
        assert peak_memory(job).parameters == pytest.approx(held, rel=0.002), stage


def job_of(model_type, **changes):
    config = AutoConfig.for_model(model_type, num_hidden_layers=4, **changes)
    weights = Weights.of(build_on_meta(config), Stage.BASE)
    return Job(spec_of(config).sizes(config), weights, Stage.BASE, 2**16, 16, cp=4, checkpointed=True)


def test_a_sliding_window_attends_to_fewer_keys_and_fetches_fewer():
    windowed, full = (job_of("mistral", sliding_window=window) for window in (1024, None))
    pairs = 1024 * 1025 // 2 + 1024 * (2**16 - 1024)
    assert operations(windowed).attention / operations(full).attention == pytest.approx(pairs / (2**15 * (2**16 + 1)))
    assert traffic(windowed).keys < traffic(full).keys / 10


def test_a_layer_without_a_block_indexer_attends_to_everything():
    def attention(*kinds):
        config = AutoConfig.for_model("minimax_m3_vl_text", num_hidden_layers=2, layer_types=[*kinds])
        sizes, weights = spec_of(config).sizes(config), Weights.of(build_on_meta(config), Stage.FROZEN)
        return operations(Job(sizes, weights, Stage.FROZEN, 2**17, 16)).attention

    mixed, indexed = (attention(first, "indexed_attention") for first in ("full_attention", "indexed_attention"))
    positions = torch.arange(2**17)
    keys = ((positions // 128).clamp_max(15) * 128 + positions % 128 + 1).double().mean().item()
    per_key = 2 * 7 * 64 * 128  # two matmuls in forward, and five in backward
    assert (indexed, mixed) == pytest.approx((2 * keys * per_key, (keys + 2**16) * per_key), rel=1e-3)


def test_the_meshes_of_a_job_share_their_measurements():
    jobs = list(meshes(job_of("llama")))
    measurements = {id(job.measure(layer)) for job in jobs for layer in job.weights.layers}
    assert (len(jobs), len(measurements)) == (15, 2)  # whole, and in chunks


def test_rope_that_reads_the_positions_is_planned_like_any_other():
    dynamic = job_of("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert peak_memory(dynamic) == peak_memory(job_of("llama"))


def test_a_layer_that_needs_values_is_refused_with_the_remedy(monkeypatch):
    forwards = {"LlamaMLP": lambda _module, hidden: hidden[hidden > 0]}
    monkeypatch.setitem(registry._SPECS, "llama", replace(registry._SPECS["llama"], forwards=forwards))
    with pytest.raises(UserError, match=r"those of llama need values.*`forwards`"):
        peak_memory(job_of("llama"))
