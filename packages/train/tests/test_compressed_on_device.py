"""DeepSeek-V4 on the pretend accelerator, with its defaults."""

import pytest
import torch

from longshard.dsa.attention import windowed
from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy
from longshard.train import parallelize, set_stage, shard_batch
from tests.support import pretend
from tests.support.compare import relative_error, whole
from tests.support.compressed_models import TWO_LAYERS, tiny_compressed_model
from tests.support.hf_models import one_process, packed, random_documents
from tests.support.stages import share_of, use_chunks_of


@pytest.mark.parametrize(("cp", "offload"), [(2, False), (1, True)], ids=["refetched", "offloaded"])
@pretend.on_ranks(2)
def test_no_layer_waits_and_all_ranks_issue_the_same_collectives(cp, offload):
    use_chunks_of(12)
    windowed._QUERY_BYTES_AN_INDEX = 64  # over 4 entries run the dense kernels
    mesh, model, documents = init_mesh(cp=cp), tiny_compressed_model(**TWO_LAYERS), random_documents([30, 3])
    expected = {stage: one_process(model, documents, stage).gradients for stage in ("dense", "sparse")}
    options = {"offload_activations": offload, "refetch_keys": not offload}
    parallelize(model, mesh, mp_policy=MixedPrecisionPolicy(torch.float32), **options)
    for stage, wanted in expected.items():
        set_stage(model, stage)
        model.zero_grad()
        micro = shard_batch(packed(share_of(documents, mesh)), mesh)
        with pretend.recording() as log:
            model(**micro).loss.backward()
        pretend.assert_same_collectives(log)
        assert not log.waits + log.pageable
        found = {name: whole(p.grad).cpu() for name, p in model.named_parameters() if p.grad is not None}
        assert found.keys() == wanted.keys()
        assert max(relative_error(found[name], wanted[name]) for name in found) < 1e-3
