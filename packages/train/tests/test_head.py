"""What the head gives without holding the logits, against plain definitions on transformers' logits."""

import copy

import pytest
import torch
from peft import LoraConfig

from longshard.dtensor import UserError, init_mesh
from longshard.models.layers import token_blocks
from longshard.train import Teacher, export_pretrained, load_pretrained, parallelize, shard_batch, unshard
from longshard.train.internal import BF16
from longshard.train.modules import logit_slices
from tests.support.compare import BF16_TOLERANCE, assert_near, assert_same_gradients
from tests.support.events import dispatched
from tests.support.hf_models import padded, random_documents, tiny_dense_model, tiny_model
from tests.support.prediction import longer_model, save_with_prediction_layer
from tests.support.ranks import on_first_rank, on_ranks

VOCABULARY = 700


def batch_for(mesh, **keys):
    """Return the whole batch, and this data rank's rows of it."""
    batch = padded(random_documents([21, 9, 14, 3], unlabelled=0.4))
    batch["labels"] = batch["labels"].where(batch["labels"] < 0, batch["labels"] * 11)
    batch["labels"][batch["attention_mask"] == 0] = -100
    batch |= {name: make(batch["labels"]) for name, make in keys.items()}
    data_ranks = mesh.size() // mesh["cp"].size()
    return batch, slice(torch.distributed.get_rank() // mesh["cp"].size(), None, data_ranks)


def drawn(labels, count, low=-1):
    return torch.randint(low, VOCABULARY, (*labels.shape, count), generator=torch.Generator().manual_seed(count))


def temperatures(labels):
    return 0.5 + drawn(labels, 1, 0)[..., 0] / VOCABULARY


def log_softmax_of(model, batch):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1]
    return (logits / batch["temperature"][:, 1:, None]).log_softmax(-1)


def at(log_probs, ids):
    return log_probs.gather(2, ids.clamp_min(0)) * (ids >= 0)


def check(model, reference, batch, own, micro, out, expected, tolerance=1e-4):
    """Compare each field, and the gradients of a loss that weighs every entry of all of them differently."""
    labelled, found_loss, expected_loss = batch["labels"][:, 1:] >= 0, 0, 0
    for name, wanted in expected.items():
        wanted = wanted * labelled.view(*labelled.shape, *[1] * (wanted.ndim - 2))
        found, weights = unshard(out[name], micro)[:, :-1], torch.arange(wanted.numel()).view_as(wanted).cos()
        assert_near(found, wanted[own], tolerance, name)
        found_loss, expected_loss = found_loss + (found * weights[own]).sum(), expected_loss + (wanted * weights).sum()
    found_loss.backward()
    expected_loss.backward()
    assert_same_gradients(model, {name: p.grad for name, p in reference.named_parameters()}, tolerance)


@pytest.mark.parametrize(("cp", "tied", "block"), [(2, False, 2**16), (1, True, 2**16), (2, True, 4)])
@on_ranks(2)
def test_given_ids_top_k_and_entropy_at_a_temperature_for_each_token(cp, tied, block):
    logit_slices._CPU_LOGITS, token_blocks._TOKENS = 1, block
    mesh, model = init_mesh(cp=cp), tiny_dense_model("llama", vocab_size=VOCABULARY, tie_word_embeddings=tied)
    batch, own = batch_for(mesh, temperature=temperatures, score_ids=lambda labels: drawn(labels, 5))
    batch["score_ids"][:, :, 1], batch["score_ids"][:, ::2, 2] = batch["score_ids"][:, :, 0], -1
    log_probs = log_softmax_of(reference := copy.deepcopy(model), batch)
    top = log_probs.topk(300)  # more than one slice has
    expected = {
        "log_probs": at(log_probs, batch["labels"][:, 1:, None])[..., 0],
        "score_log_probs": at(log_probs, batch["score_ids"][:, 1:]),
        "top_log_probs": top.values,
        "entropy": -(log_probs.exp() * log_probs).sum(-1),
    }
    micro = shard_batch({name: each[own] for name, each in batch.items()}, mesh)
    out = parallelize(model, mesh, stage="base")(**micro, output_entropy=True, output_top_k=300)
    check(model, reference, batch, own, micro, out, expected)
    labelled = batch["labels"][own, 1:] >= 0
    assert torch.equal(unshard(out.top_ids, micro)[:, :-1][labelled][:, :20], top.indices[own][labelled][:, :20])
    assert out.logits is None


@on_ranks(2)
def test_a_support_normalizes_the_label_and_the_given_ids():
    mesh, model = init_mesh(cp=2), tiny_dense_model("llama", vocab_size=VOCABULARY)
    batch, own = batch_for(
        mesh,
        temperature=temperatures,
        score_ids=lambda labels: drawn(labels, 2),
        support_ids=lambda labels: torch.cat([drawn(labels, 6), *[labels.clamp_min(-1)[..., None]] * 2], 2),
    )
    batch["support_ids"][:, ::3] = -1  # all tokens
    log_probs, support = log_softmax_of(reference := copy.deepcopy(model), batch), batch["support_ids"][:, 1:]
    inside = (support[..., None] == torch.arange(VOCABULARY)).any(2) | (support < 0).all(2, keepdim=True)
    log_probs = log_probs - log_probs.masked_fill(~inside, -torch.inf).logsumexp(2, keepdim=True)
    expected = {"log_probs": at(log_probs, batch["labels"][:, 1:, None])[..., 0]}
    expected["score_log_probs"] = at(log_probs, batch["score_ids"][:, 1:])
    micro = shard_batch(batch, mesh)
    check(model, reference, batch, own, micro, parallelize(model, mesh, stage="base")(**micro), expected)


def divergence(log_p, log_q, beta):
    def kl(first, second):
        return (first.exp() * (first - second)).sum(-1)

    if beta in (0, 1):
        return kl(log_p, log_q) if beta else kl(log_q, log_p)
    log_m = (beta * log_q.exp() + (1 - beta) * log_p.exp()).log()
    return beta * kl(log_q, log_m) + (1 - beta) * kl(log_p, log_m)


@pytest.mark.parametrize(("cp", "beta"), [(2, 0), (1, 1), (2, 0.3)])
@on_ranks(2)
def test_the_divergence_from_a_teacher_of_another_width(cp, beta):
    logit_slices._CPU_LOGITS, mesh = 1, init_mesh(cp=cp)
    model, teacher = (tiny_dense_model("qwen3", vocab_size=VOCABULARY, hidden_size=width) for width in (24, 32))
    batch, own = batch_for(mesh, temperature=temperatures)
    log_p, log_q = log_softmax_of(reference := copy.deepcopy(model), batch), log_softmax_of(teacher, batch).detach()
    expected = {"divergence": divergence(log_p, log_q, beta), "entropy": -(log_p.exp() * log_p).sum(-1)}
    for each in (model, teacher):
        parallelize(each, mesh, stage="base")
    micro = shard_batch({name: each[own] for name, each in batch.items()}, mesh)
    out = model(**micro, teacher=Teacher.of(teacher, micro, beta), output_entropy=True)
    check(model, reference, batch, own, micro, out, expected)
    assert all(each.grad is None for each in teacher.parameters())


@on_ranks(2)
def test_in_bf16_the_divergence_is_that_of_the_models_own_logits():
    logit_slices._CPU_LOGITS, mesh = 1, init_mesh()
    model, twin, teacher = (
        parallelize(tiny_dense_model(kind, vocab_size=VOCABULARY), mesh, stage="base", mp_policy=BF16)
        for kind in ("qwen3", "qwen3", "llama")
    )
    batch, own = batch_for(mesh)
    micro = shard_batch({name: each[own] for name, each in batch.items()}, mesh)
    log_p, log_q = (each(**micro, output_logits=True).logits.float().log_softmax(-1) for each in (twin, teacher))
    (expected := divergence(log_p, log_q.detach(), 0.5) * (micro["labels"] >= 0)).sum().backward()
    (found := model(**micro, teacher=Teacher.of(teacher, micro, 0.5)).divergence).sum().backward()
    assert_near(found, expected, BF16_TOLERANCE)
    assert_same_gradients(model, {name: each.grad for name, each in twin.named_parameters()}, 2 * BF16_TOLERANCE)


@on_ranks(2)
def test_distilling_never_holds_the_logits_and_a_teacher_has_its_trained_rows():
    logit_slices._CPU_LOGITS, mesh = 1, init_mesh(cp=2)
    lora = LoraConfig(r=2, trainable_token_indices={"lm_head": [3, 400]})
    model = parallelize(tiny_dense_model("llama", vocab_size=VOCABULARY), mesh, stage="base", lora=lora)
    with torch.no_grad():
        model.lm_head.lora_tokens.add_(1)
    micro = shard_batch(batch_for(mesh)[0], mesh)
    with dispatched("aten") as calls:
        out = model(**micro, teacher=Teacher.of(model, micro, 0.5))
        out.divergence.sum().backward()
    assert not any(torch.is_tensor(each) and each.shape[-1:] == (VOCABULARY,) for _, args in calls for each in args)
    assert out.divergence.abs().max() < 1e-6


@on_ranks(2)
def test_only_labelled_tokens_are_scored_unless_the_labels_have_changed():
    mesh = init_mesh(cp=2)
    model, micro = parallelize(tiny_model(vocab_size=VOCABULARY), mesh), shard_batch(batch_for(mesh)[0], mesh)
    seen = []
    model.lm_head.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    few = model(**micro).log_probs
    unlabelled = micro["labels"] < 0
    micro["labels"][unlabelled] = 5
    every = model(**micro).log_probs
    assert seen == [(~unlabelled).sum(), unlabelled.numel()]
    assert (every < 0).all()
    assert_near(every.masked_fill(unlabelled, 0), few)


@on_ranks(2)
def test_a_prediction_layer_shares_the_call(tmp_path):
    on_first_rank(save_with_prediction_layer, longer_model("deepseek_v32", vocab_size=VOCABULARY), tmp_path)
    mesh = init_mesh(cp=2)
    batch, _ = batch_for(mesh, score_ids=lambda labels: labels.clamp_min(-1)[..., None])
    model, micro = load_pretrained(tmp_path, mesh, prediction_loss_weight=1), shard_batch(batch, mesh)
    out = model(**micro, teacher=Teacher.of(model, micro), output_top_k=1)
    assert_near(out.score_log_probs[..., 0], out.log_probs)
    assert_near(out.prediction_loss, model(**micro | {"score_ids": None}).prediction_loss)
    assert out.divergence.abs().max() < 1e-5


@on_ranks(2)
def test_the_last_hidden_state_is_transformers(tmp_path):
    mesh, model = init_mesh(cp=2), tiny_dense_model("llama", vocab_size=VOCABULARY)
    batch = {name: each for name, each in batch_for(mesh)[0].items() if name != "labels"}
    expected = (reference := copy.deepcopy(model)).model(**batch).last_hidden_state * batch["attention_mask"][..., None]
    expected.sin().sum().backward()
    micro = shard_batch(batch, mesh)
    out = parallelize(model, mesh, stage="base")(**micro, output_hidden_states=True, temperature=0.5)
    assert out.logits is None
    assert_near(found := unshard(out.last_hidden_state, micro), expected)
    found.sin().sum().backward()
    for name, parameter in reference.model.named_parameters("model"):
        assert_near(model.get_parameter(name).grad, parameter.grad, name=name)
    export_pretrained(model, tmp_path)  # the unused head has been sharded again


@on_ranks(2)
def test_bad_input_is_refused_on_every_rank():
    mesh = init_mesh()
    model, (batch, _) = (
        parallelize(tiny_dense_model("llama", vocab_size=VOCABULARY), mesh, stage="base"),
        batch_for(mesh),
    )
    labels, is_first = batch["labels"], torch.distributed.get_rank() == 0
    for keys, message in [
        ({"score_ids": labels}, r"score_ids must be a tensor of \[4, 21, ids\]"),
        ({"score_ids": drawn(labels, 2).float()}, "must hold integers"),
        ({"score_ids": labels[..., None]}, "or -1 in unused places"),
        ({"score_ids": drawn(labels, 2) + VOCABULARY}, "holds token id"),
        ({"score_ids": drawn(labels, 2) if is_first else None}, "differ in their keys"),
        ({"support_ids": drawn(labels, 2, 0)}, "is not among its support_ids"),
        ({"temperature": temperatures(labels) - int(is_first)}, "Rank 0's batch: Every real token's temperature"),
        ({"temperature": 0.7}, r"temperature must be a tensor of \[4, 21\]"),
        ({"score_ids": drawn(labels, 2), "labels": None}, "score_ids needs labels"),
    ]:
        with pytest.raises(UserError, match=message):
            model(**shard_batch(batch | keys, mesh))
    micro = shard_batch(batch, mesh)
    hidden = torch.zeros(*micro["input_ids"].shape, 8)
    for arguments, message in [
        ({"output_top_k": VOCABULARY + 1}, "output_top_k must be"),
        ({"temperature": temperatures(labels)}, r"temperature is \[4, 21\], but this rank's tokens are \[1, 47\]"),
        ({"teacher": model}, r"Teacher\.of"),
        ({"teacher": Teacher(hidden, torch.zeros(9, 8))}, "vocabulary of 9"),
        ({"teacher": Teacher(hidden[:, 1:], torch.zeros(VOCABULARY, 8))}, "Make it from this micro-batch"),
    ]:
        with pytest.raises(UserError, match=message):
            model(**micro, **arguments)
    with pytest.raises(UserError, match="beta must be from 0 to 1"):
        Teacher.of(model, micro, 2)
