"""What a step holds, and what it does not do twice."""

import gc
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from longshard.dsa import visible_keys
from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy
from longshard.models.layers import token_blocks
from longshard.train import parallelize, set_stage, shard_batch, unshard
from longshard.train.batches import sharding
from longshard.train.modules import head, logit_slices
from tests.support.compare import assert_near, assert_same_gradients
from tests.support.events import dispatched, recorded_events
from tests.support.hf_models import LATENT_TYPES, TOPK, one_process, packed, padded, random_documents, tiny_model
from tests.support.ranks import on_ranks
from tests.support.stages import use_chunks_of


def live_indices():
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
    return sum(each.dtype == torch.int32 and each.shape[-2:] == (1, TOPK) for each in tensors)


@on_ranks(2)
def test_the_loss_holds_a_slice_of_the_logits():
    sharding._FEW_LABELS = 0  # so that the head gets all of a rank's 17 tokens
    logit_slices._CPU_LOGITS = 1
    mesh, model, documents = init_mesh(cp=2), tiny_model(vocab_size=700), random_documents([25, 9])
    for document in documents:
        document["labels"] = document["labels"].where(document["labels"] < 0, document["labels"] * 11)
    expected = one_process(model, documents, "sparse")
    micro = shard_batch(packed(documents), mesh)
    with dispatched("aten") as calls:
        out = parallelize(model, mesh)(**micro)
        out.loss.backward()
    shapes = {tuple(each.shape[-2:]) for _, args in calls for each in args if torch.is_tensor(each)}
    assert ((17, 256) in shapes, (17, 700) in shapes, out.logits) == (True, False, None)
    assert_near(out.lm_loss, expected.lm_loss)
    assert_same_gradients(model, expected.gradients)
    assert_near(unshard(model(**micro, output_logits=True).logits, micro)[0], torch.cat(expected.logits))


@on_ranks(2)
def test_the_last_norm_and_the_head_take_a_long_sequence_in_blocks():
    sharding._FEW_LABELS = 0  # so that the head gets all of a rank's 17 tokens
    token_blocks._TOKENS = 5
    mesh, model, documents = init_mesh(cp=2), tiny_model(tie_word_embeddings=True), random_documents([25, 9])
    expected = one_process(model, documents, "sparse")
    with mock.patch.object(head, "_slices", wraps=head._slices) as slices:
        out = parallelize(model, mesh)(**shard_batch(packed(documents), mesh))
    out.loss.backward()
    assert [len(call.args[0]) for call in slices.call_args_list] == [5, 5, 5, 2]
    assert_near(out.lm_loss, expected.lm_loss)
    assert_same_gradients(model, expected.gradients)


def test_the_blocks_weight_gradients_are_summed_in_fp32(monkeypatch):
    monkeypatch.setattr(token_blocks, "_TOKENS", 1)
    weight = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    token_blocks.in_token_blocks(torch.mul, weight, torch.ones(1, 512, dtype=torch.bfloat16)).sum().backward()
    assert weight.grad.item() == 512  # a sum in bf16 stops at 256


@on_ranks(4)
def test_gradients_match_for_a_preference_loss_on_log_probabilities():
    def loss_of(log_probs):
        return -torch.nn.functional.logsigmoid(0.1 * log_probs.sum(1).diff()).sum()

    mesh, reference, model = init_mesh(cp=2), tiny_model(), tiny_model()
    batches = [padded(random_documents(lengths), "left") for lengths in ([18, 7], [4, 13])]
    for batch in batches:
        batch["labels"][:, :1] = -100
        batch["labels"][:, 1:][batch["attention_mask"][:, :-1] == 0] = -100
    wanted = []
    for batch in batches:
        rows = [ids[mask == 1] for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
        logits = [reference(input_ids=row[None]).logits[0] / 0.7 for row in rows]
        logits = torch.nn.utils.rnn.pad_sequence(logits, batch_first=True, padding_side="left")
        wanted.append(-torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none"))
        loss_of(wanted[-1]).backward()

    mine = mesh["dp_shard"].get_local_rank()
    micro = shard_batch(batches[mine], mesh)
    log_probs = unshard(parallelize(model, mesh, stage="frozen")(**micro, temperature=0.7).log_probs, micro)[:, :-1]
    loss_of(log_probs).backward()
    assert_near(log_probs, wanted[mine])
    assert_same_gradients(model, {name: p.grad for name, p in reference.named_parameters() if p.grad is not None})


def kernel_calls(events):
    kinds = ("lightning_indexer", "softmax_stats", "attention", "indexer_loss", "attention_backward")
    return [sum(name.startswith("longshard::") and name.endswith(kind) for name in events) for kind in kinds]


@pytest.mark.parametrize(("model_type", "indexers"), [("glm_moe_dsa", 2), ("qwen3", 3)])
@pytest.mark.parametrize("options", [{}, {"use_reentrant": True}, {"preserve_rng_state": False}], ids=str)
@on_ranks(2)
def test_a_recomputed_layer_repeats_only_the_attention_that_backward_needs(model_type, indexers, options):
    mesh, model = init_mesh(cp=2), tiny_model(model_type)
    model.activation_checkpointing_enable(options or None)
    parallelize(model, mesh)
    calls = {
        "base": [0, 0, 6, 0, 3],
        "dense": [0, indexers, 3, indexers, 0],
        "sparse": [indexers, 0, 6, indexers, 3],
        "frozen": [indexers, 0, 6, 0, 3],
    }
    for stage, expected in calls.items():
        set_stage(model, stage)
        selects = bool(expected[0])
        with recorded_events() as events:
            out = model(**shard_batch(packed(random_documents([40])), mesh))
            assert bool(live_indices()) == selects
            out.loss.backward()
        assert kernel_calls(events) == expected, (stage, kernel_calls(events))
        assert not live_indices(), stage


@pytest.mark.parametrize("stage", ["dense", "sparse"])
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_a_checkpointed_indexer_gets_the_same_gradients_in_half_precision(stage, reentrant):
    mesh = init_mesh(cp=2)
    micro = shard_batch(packed(random_documents([27, 12])), mesh)
    for dtype, autocast in [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, False)]:
        plain, checkpointed = models = tiny_model(), tiny_model()
        checkpointed.activation_checkpointing_enable({"use_reentrant": reentrant})
        for model in models:
            policy = MixedPrecisionPolicy() if autocast else MixedPrecisionPolicy(dtype, torch.float32)
            parallelize(model, mesh, stage=stage, mp_policy=policy)
            with torch.autocast("cpu", dtype, enabled=autocast):
                loss = model(**micro).loss
            (64 * loss).backward()
        expected = {name: p.grad for name, p in plain.named_parameters() if p.grad is not None}
        assert_same_gradients(checkpointed, expected, 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("stage", ["dense", "sparse", "frozen"])
@pytest.mark.parametrize("case", ["second backward", "selective", "inner unit"])
@on_ranks(1)
def test_gradients_match_when_a_checkpointed_layer_must_compute_its_loss_again(stage, case):
    mesh, model, documents = init_mesh(), tiny_model(), random_documents([31])
    expected = one_process(model, documents, stage)
    saving_matmuls = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model.activation_checkpointing_enable(
        {"use_reentrant": False, **({"context_fn": saving_matmuls} if case == "selective" else {})}
    )
    if case == "inner unit":  # the query's projection gets an FSDP unit for its dtype
        model.model.layers[1].self_attn.indexer.wq_b.double()
    parallelize(
        model, mesh, stage=stage, mp_policy=MixedPrecisionPolicy(torch.float32 if case == "inner unit" else None)
    )
    loss = model(**shard_batch(packed(documents), mesh)).loss
    if case == "second backward":
        loss.backward(retain_graph=True)
        model.zero_grad()
    loss.backward()
    assert_same_gradients(model, expected.gradients)


@pytest.mark.parametrize("stage", ["dense", "sparse"])
@pytest.mark.parametrize("around", ["decoder", "layers"])
@on_ranks(2)
def test_gradients_match_inside_a_checkpoint_of_the_users_own(stage, around):
    mesh, documents = init_mesh(cp=2), random_documents([31])
    build = partial(tiny_model, "glm_moe_dsa", indexer_types=["full", "shared", "full"])
    expected = one_process(build(), documents, stage)
    for nested, chunk in [(False, 99), (True, 99), (True, 5)]:
        use_chunks_of(chunk)
        policy = MixedPrecisionPolicy(torch.float32)
        model = parallelize(build(), mesh, stage=stage, activation_checkpointing=nested, mp_policy=policy)
        for module in [model.model] if around == "decoder" else model.model.layers:
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)
        model(**shard_batch(packed(documents), mesh)).loss.backward()
        assert_same_gradients(model, expected.gradients)


@pytest.mark.parametrize("model_type", LATENT_TYPES)
@pytest.mark.parametrize("stage", ["base", "dense", "sparse"])
@on_ranks(2)
def test_refetched_keys_are_freed_after_forward_and_come_back_a_layer_ahead(model_type, stage):
    mesh, model, documents = init_mesh(cp=2), tiny_model(model_type), random_documents([41, 12])
    expected = one_process(model, documents, stage, 3, 3)
    parallelize(model, mesh, stage=stage, refetch_keys=True)
    micro, whole = shard_batch(packed(documents), mesh), []
    fetched = int(visible_keys(micro["shard"].layout).key_ranges.max())
    with dispatched("aten") as calls:
        out = model(**micro)
    for tensor in (each for _, args in calls for each in args if torch.is_tensor(each) and each.is_floating_point()):
        whole += [torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())] * (fetched in tensor.shape)
    del tensor, calls[:]
    assert whole
    assert all(storage.expired() for storage in whole)

    with recorded_events() as events:
        (3 * out.loss).backward()
    assert_near(out.indexer_loss, expected.indexer_loss)
    assert_same_gradients(model, expected.gradients)
    # Each layer's keys set out before the next layer's attention runs its backward.
    order = [name for name in events if name == "longshard::gather.start" or name.endswith("attention_backward")]
    assert ["gather" in name for name in order] == ([] if stage == "dense" else [1, 1, 0, 1, 0, 0])


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_refetching_leaves_checkpointed_layers_alone(reentrant):
    mesh, model, documents = init_mesh(cp=2), tiny_model(), random_documents([31])
    expected = one_process(model, documents, "sparse")
    model.activation_checkpointing_enable({"use_reentrant": reentrant}, every_n_layers=2)
    parallelize(model, mesh, refetch_keys=True)(**shard_batch(packed(documents), mesh)).loss.backward()
    assert_same_gradients(model, expected.gradients)
