"""Calls that name their attention, and the warm-up's orthogonalized gradients."""

from unittest import mock

import pytest
import torch

from longshard.dsa import BlockSelector, Selector
from longshard.dsa.layers import executor
from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy
from longshard.models import is_indexer
from longshard.train import UserError, orthogonalize_indexer_gradients, parallelize, set_stage, shard_batch
from longshard.train.layers.attention_kinds import WindowSelector
from tests.support.compare import assert_near, whole
from tests.support.hf_models import packed, random_documents, tiny_dense_model, tiny_model
from tests.support.ranks import on_ranks
from tests.support.stages import share_of, use_chunks_of

DOCUMENTS = random_documents([45, 3, 9, 22])


@pytest.mark.parametrize(("model_type", "cp", "ep"), [("llama", 1, 1), ("glm_moe_dsa", 2, 2), ("deepseek_v4", 2, 1)])
@on_ranks(2)
def test_a_named_attention_equals_its_stage_and_runs_in_chunks(model_type, cp, ep):
    mesh = init_mesh(cp=cp)
    torch.set_grad_enabled(False)
    model = parallelize(tiny_model(model_type), mesh, stage="dense", ep=ep)
    micro = shard_batch(packed(share_of(DOCUMENTS, mesh)), mesh)
    unchunked = {name: model(**micro, attention=name, output_statistics=True) for name in ("dense", "topk", "window")}
    assert len({float(output.lm_loss) for output in unchunked.values()}) == 3
    use_chunks_of(5)
    for name, expected in unchunked.items():
        with mock.patch.object(executor, "_in_chunks", wraps=executor._in_chunks) as in_chunks:
            assert_near(model(**micro, attention=name).log_probs, expected.log_probs)
        assert in_chunks.called
    for name, stage in (("dense", "base"), ("topk", "frozen")):
        set_stage(model, stage)
        expected = model(**micro, output_statistics=True)
        assert_near(unchunked[name].log_probs, expected.log_probs)
        assert torch.equal(unchunked[name].is_top1, expected.is_top1)


def test_a_window_has_the_first_keys_and_the_last():
    ranges = torch.tensor([[3, 5], [3, 13], [3, 30]])
    expected = [[3, 4, *[-1] * 8], [*range(3, 13)], [3, 4, 5, 6, *range(24, 30)]]
    assert WindowSelector(Selector(10), torch.device("cpu")).select(None, ranges)[0, :, 0].tolist() == expected


def test_a_window_of_blocks_has_the_first_block_and_the_last():
    ranges = torch.tensor([[3, 5], [3, 15], [3, 16], [3, 30]])
    expected = [[3, -1, -1], [3, 7, 11], [3, 11, 15], [3, 23, 27]]
    assert WindowSelector(BlockSelector(12, 4), torch.device("cpu")).select(None, ranges)[0, :, 0].tolist() == expected


@on_ranks(1)
def test_an_attention_that_cannot_be_meant_is_refused():
    model = parallelize(tiny_dense_model("llama"), mesh := init_mesh(), stage="base")
    micro = shard_batch(packed(DOCUMENTS), mesh)
    with pytest.raises(UserError, match="no_grad"):
        model(**micro, attention="dense")
    for name, message in (("window", "no indexers"), ("sparse", "one of dense, topk, window")):
        with torch.no_grad(), pytest.raises(UserError, match=message):
            model(**micro, attention=name)


@pytest.mark.parametrize(("model_type", "dtype"), [("llama", torch.bfloat16), ("deepseek_v32", torch.float32)])
@on_ranks(3)
def test_orthogonalized_gradients_keep_their_directions_with_even_weights(model_type, dtype):
    mesh, policy = init_mesh(), MixedPrecisionPolicy(dtype, torch.float32)
    model = parallelize(tiny_model(model_type), mesh, stage="dense", mp_policy=policy)
    model(**shard_batch(packed(share_of(DOCUMENTS, mesh)), mesh)).loss.backward()
    before = {name: whole(p.grad).clone() for name, p in model.named_parameters() if is_indexer(name)}
    orthogonalize_indexer_gradients(model)
    for name, gradient in before.items():
        after = whole(model.get_parameter(name).grad)
        if not name.endswith(("wq.weight", "wq_b.weight", "wk.weight")):
            assert torch.equal(after, gradient)
            continue
        left, values, right = torch.linalg.svd(gradient.double(), full_matrices=False)
        weights = (left.T @ after.double() @ right.T).diag()
        assert_near(after.double(), left * weights @ right, 1e-3)
        assert all(0.6 < weight < 1.25 for weight in weights[values > values.norm() / 400])
