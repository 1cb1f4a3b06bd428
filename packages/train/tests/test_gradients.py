"""Every loss and gradient must match those of transformers' own model in one process."""

import pytest
import torch

from longshard.dtensor import init_mesh
from longshard.kernels import backend_choices
from longshard.train import parallelize, shard_batch, shard_microbatches, unshard
from tests.support.compare import assert_near, assert_same_gradients
from tests.support.hf_models import LATENT_TYPES, TOPK, one_process, packed, padded, random_documents, tiny_model
from tests.support.ranks import on_ranks
from tests.support.stages import STAGES, check_stages, share_of

YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 8.0,
    "original_max_position_embeddings": 8,
    "mscale": 0.7,
    "mscale_all_dim": 1.0,
}


@pytest.mark.parametrize("model_type", LATENT_TYPES)
@on_ranks(2)
def test_gradients_match_with_yarn_biases_and_tied_embeddings(model_type):
    changes = {"rope_parameters": YARN, "max_position_embeddings": 64, "attention_bias": True}
    model = tiny_model(model_type, tie_word_embeddings=True, **changes)
    check_stages(model, init_mesh(cp=2), random_documents([37]), ["dense", "sparse"])


@on_ranks(2)
def test_gradients_match_more_closely_in_float64():
    model = tiny_model().double()
    model.set_experts_implementation("eager")
    check_stages(
        model, init_mesh(cp=2), random_documents([31]), ["sparse"], tolerance=5e-6
    )  # the reference's softmax is fp32


@pytest.mark.parametrize("side", ["left", "right"])
@on_ranks(2)
def test_gradients_match_with_padding(side):
    check_stages(tiny_model(), init_mesh(cp=2), random_documents([9, 20, 3]), ["sparse"], lambda d: padded(d, side))


@on_ranks(4)
def test_gradients_match_with_fewer_tokens_than_ranks():
    check_stages(tiny_model(), init_mesh(cp=4), random_documents([3], unlabelled=0), ["dense", "sparse"])


@pytest.mark.parametrize("labelled", [0, 1])
@on_ranks(2)
def test_gradients_match_when_ranks_have_no_labels(labelled):
    documents = random_documents([12] * labelled) + random_documents([15, 9], unlabelled=1)
    check_stages(tiny_model(), init_mesh(), documents, ["sparse"])


@on_ranks(2)
def test_gradients_match_when_a_rank_has_only_padding():
    def collate(documents):
        batch = padded(random_documents([19]))
        return batch | {"attention_mask": batch["attention_mask"] * len(documents)}

    check_stages(tiny_model(), init_mesh(), random_documents([19]), ["sparse"], collate)


@on_ranks(2)
def test_parameters_that_the_user_froze_stay_frozen():
    model = tiny_model()
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[0].requires_grad_(False)
    check_stages(model, init_mesh(cp=2), random_documents([21]))


@on_ranks(4)
def test_gradients_match_when_all_forwards_run_before_any_backward():
    """Recomputation must read its own batch's layout and shared top-k."""
    mesh, model, documents = init_mesh(cp=2), tiny_model("glm_moe_dsa"), random_documents([25, 8, 13, 19, 3])
    expected = one_process(model, documents, "sparse")
    parallelize(model, mesh).activation_checkpointing_enable()
    mine = share_of(documents, mesh)
    outputs = [model(**micro) for micro in shard_microbatches([packed(mine[:1]), padded(mine[1:])], mesh)]
    for out in outputs:
        out.loss.backward()
    assert_near(sum(out.lm_loss for out in outputs), expected.lm_loss)
    assert_near(sum(out.indexer_loss for out in outputs), expected.indexer_loss)
    assert_same_gradients(model, expected.gradients)


@on_ranks(2)
def test_gradients_match_after_one_backward_for_two_forwards():
    mesh, model, documents = init_mesh(cp=2), tiny_model(), random_documents([25, 13])
    expected = one_process(model, documents, "sparse")
    parallelize(model, mesh, ep=2, refetch_keys=True)
    sum(model(**micro).loss for micro in shard_microbatches([packed([d]) for d in documents], mesh)).backward()
    assert_same_gradients(model, expected.gradients)


@on_ranks(1)
def test_a_backward_for_two_forwards_restores_torchs_matmul_precision():
    mesh, batches = init_mesh(), [packed([document]) for document in random_documents([9, 8])]
    model = parallelize(tiny_model(num_hidden_layers=1), mesh)
    sum(model(**micro).loss for micro in shard_microbatches(batches, mesh)).backward()
    assert torch.get_float32_matmul_precision() == "highest"


@on_ranks(2)
def test_gradients_match_for_any_weighted_sum_of_the_losses():
    mesh, reference, documents = init_mesh(cp=2), tiny_model(), random_documents([27])
    model, micro = parallelize(tiny_model(), mesh), shard_batch(packed(documents), mesh)
    for weights, combine in [
        ((1, 0), lambda out: out.lm_loss),
        ((0, 1), lambda out: out.indexer_loss),
        ((1024, 1022), lambda out: 1024 * out.loss - 2 * out.indexer_loss),
    ]:
        model.zero_grad()
        combine(model(**micro)).backward()
        assert_same_gradients(model, one_process(reference, documents, "sparse", *weights).gradients)


@on_ranks(4)
def test_gradients_match_for_a_loss_on_unsharded_logits():
    mesh, model, documents = init_mesh(cp=2), tiny_model(), random_documents([18, 7, 11, 1])
    expected = one_process(model, documents, "frozen")
    batch = padded(share_of(documents, mesh))
    labels = batch.pop("labels").masked_fill(batch["attention_mask"] == 0, -100)
    micro = shard_batch(batch, mesh)
    out = parallelize(model, mesh, stage="frozen")(**micro)
    logits = unshard(out.logits, micro)
    assert out.loss == 0
    assert_near(logits, torch.nn.utils.rnn.pad_sequence(share_of(expected.logits, mesh), batch_first=True))
    count = sum(int((d["labels"][1:] >= 0).sum()) for d in documents)
    (torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="sum") / count).backward()
    assert_same_gradients(model, expected.gradients)


@pytest.mark.parametrize("model_type", LATENT_TYPES)
@on_ranks(2)
def test_gradients_match_when_dense_attention_expands_the_latent(model_type):
    check_stages(tiny_model(model_type, kv_lora_rank=40), init_mesh(cp=2), random_documents([70, 9]), STAGES[:2])
    assert {"in_blocks" in each.shape for each in backend_choices()} == {True}


@pytest.mark.parametrize("model_type", LATENT_TYPES)
@on_ranks(2)
def test_documents_within_top_k_need_no_selection(model_type):
    check_stages(tiny_model(model_type), init_mesh(cp=2), random_documents([TOPK, 3, TOPK]), STAGES[2:])
    assert {each.operator for each in backend_choices()} == {"dense_attention", "dense_indexer_loss"}
