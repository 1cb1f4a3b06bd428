"""The estimates beside real steps. `tools/benchmark plans` and `cluster` compare them at larger sizes."""

from dataclasses import replace

import pytest
import torch

from longshard.dtensor import init_mesh
from longshard.fully_shard import local_part
from longshard.models import spec_of
from longshard.planning import Job, Weights, peak_memory, traffic
from longshard.train import parallelize, shard_batch
from longshard.train.stages import Stage
from tests.support.events import dispatched
from tests.support.ranks import on_ranks
from tests.support.stock_models import packed, random_documents, tiny_model


@on_ranks(4)
def test_it_counts_the_shards_and_the_keys_that_a_step_has():
    mesh = init_mesh(cp=4)
    micro = shard_batch(packed(random_documents([40])), mesh)
    for stage, option in zip(Stage, ("refetch_keys", "checkpointed", "checkpointed", "refetch_keys"), strict=True):
        model = tiny_model("glm_moe_dsa", n_routed_experts=6)
        job = Job(
            spec_of(model.config).sizes(model.config),
            Weights.of(model, stage),
            stage,
            40,
            4,
            cp=4,
            ep=2,
            itemsize=4,
            device_type="cpu",
        )
        job = replace(job, **{option: True})
        parallelize(
            model, mesh, stage=stage, ep=2, refetch_keys=job.refetch_keys, activation_checkpointing=job.checkpointed
        )
        with dispatched("c10d") as calls:
            model(**micro).loss.backward()
        # Rows of bytes are longshard's own. Those of this rank's 10 tokens, or of all 40, hold keys.
        rows = [args[1] for _, args in calls if torch.is_tensor(args[1]) and args[1].ndim == 2]
        keys = [each for each in rows if each.shape[1] in (4 * 22, 4 * 12)]
        assert traffic(job).keys == sum(3 * 10 * each.shape[1] for each in keys), stage
        held = sum(local_part(p).untyped_storage().nbytes() for p in model.parameters())
        assert peak_memory(job).parameters == pytest.approx(held, rel=0.002)
