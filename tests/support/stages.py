"""Compare a parallelized model with transformers' own in one process, stage after stage."""

import torch
import torch.distributed as dist

from longshard.models import spec_of
from longshard.train import parallelize, set_stage, shard_batch
from longshard.train.layers import policy
from tests.support.compare import assert_near, assert_same_gradients
from tests.support.hf_models import one_process, packed

STAGES = ["dense", "base", "sparse", "frozen"]


def share_of(documents, mesh):
    """Deal the documents out to the data ranks, and return this rank's."""
    cp = mesh["cp"].size()
    return documents[dist.get_rank() // cp :: mesh.size() // cp]


def use_chunks_of(tokens):
    """Set the checkpointed layers' chunk size, for the rest of this rank's process."""
    policy._CPU_TOKENS = policy._ACCELERATOR_TOKENS = tokens


def _references(model, documents, stages):
    """Return one process's result for each stage. The ranks share the work, since each would compute the same."""
    rank, by_rank = dist.get_rank(), [None] * dist.get_world_size()
    own = {stage: one_process(model, documents, stage, indexer_weight=0.3) for stage in stages[rank :: len(by_rank)]}
    dist.all_gather_object(by_rank, own)
    return {stage: by_rank[number % len(by_rank)][stage] for number, stage in enumerate(stages)}


def check_stages(model, mesh, documents, stages=STAGES, collate=packed, tolerance=1e-4, checkpointing=None, **options):
    """Parallelize the model with these options, and assert that its losses and gradients are those of one process."""
    if not spec_of(model.config).sizes(model.config).topk:
        stages = ["base"]
    expected = _references(model, documents, stages)
    if checkpointing:
        model.activation_checkpointing_enable(checkpointing)
    parallelize(model, mesh, stage=stages[0], indexer_loss_weight=0.3, **options)
    micro = shard_batch(collate(share_of(documents, mesh)), mesh)
    for stage, wanted in expected.items():
        set_stage(model, stage)
        with torch.no_grad():
            assert_near(model(**micro).lm_loss, wanted.lm_loss, tolerance)
        model.zero_grad()
        out = model(**micro)
        out.loss.backward()
        assert_near(out.indexer_loss, wanted.indexer_loss, tolerance)
        assert_near(out.loss, wanted.lm_loss + 0.3 * wanted.indexer_loss, tolerance)
        assert_same_gradients(model, wanted.gradients, tolerance)
