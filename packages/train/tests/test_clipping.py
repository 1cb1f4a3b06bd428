"""Added indexers are clipped apart from the model."""

import pytest
import torch

from longshard.dtensor import init_mesh
from longshard.train import clip_gradients, parallelize, shard_batch
from tests.support.compare import assert_near
from tests.support.hf_models import one_process, packed, random_documents, tiny_model
from tests.support.ranks import on_ranks


@pytest.mark.parametrize(
    ("model_type", "stage", "apart"),
    [("llama", "sparse", True), ("llama", "dense", False), ("deepseek_v32", "sparse", False)],
)
@on_ranks(2)
def test_each_part_is_scaled_by_its_own_norm(model_type, stage, apart):
    mesh, model, documents = init_mesh(cp=2), tiny_model(model_type), random_documents([30, 17])
    exact = one_process(model, documents, stage).gradients
    parallelize(model, mesh, stage=stage)
    model(**shard_batch(packed(documents), mesh)).loss.backward()
    norms = clip_gradients(model, 0.01)
    assert (norms.indexers is not None) == apart
    for of_indexers, found in zip([False, True] if apart else [False], norms, strict=False):
        part = {name: gradient for name, gradient in exact.items() if (apart and ".indexer." in name) == of_indexers}
        norm = torch.cat([gradient.flatten() for gradient in part.values()]).norm()
        assert_near(found, norm)
        for name, gradient in part.items():
            assert_near(model.get_parameter(name).grad * norm / 0.01, gradient, 1e-3, name)
