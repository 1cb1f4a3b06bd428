"""What a parallelized model runs, and what it refuses."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from transformers import AutoConfig, AutoModelForCausalLM

from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy
from longshard.train import indexer_recall, parallelize, set_stage, shard_batch
from tests.support.events import recorded_events
from tests.support.hf_models import TOPK, VOCABULARY, IndexerRecorder, packed, random_documents, tiny_model
from tests.support.ranks import on_ranks

MATMULS = ("aten::mm", "aten::bmm", "aten::addmm")


def overlapped(events, start, wait):
    """For each transfer, whether a matmul ran between its start and its wait."""
    starts, waits = ([n for n, name in enumerate(events) if name == f"longshard::gather.{w}"] for w in (start, wait))
    return [any(name in MATMULS for name in events[a:b]) for a, b in zip(starts, waits, strict=True)]


@pytest.mark.parametrize(
    ("stage", "gathers", "exchanges"), [("base", 1, 1), ("dense", 2, 1), ("sparse", 2, 2), ("frozen", 2, 1)]
)
@on_ranks(2)
def test_collectives_of_a_layer_overlap_with_compute(stage, gathers, exchanges):
    mesh = init_mesh(cp=2)
    model, micro = parallelize(tiny_model(), mesh, stage=stage), shard_batch(packed(random_documents([30])), mesh)
    with recorded_events() as forward:
        loss = model(**micro).loss
    with recorded_events() as backward:
        loss.backward()
    layers = len(model.model.layers)
    assert overlapped(forward, "start", "wait") == [True] * gathers * layers
    assert overlapped(backward, "backward_start", "backward_wait") == [True] * exchanges * layers
    assert forward.count("c10d::_allgather_base_") == gathers * layers + layers + 3  # FSDP's, for each unit
    assert backward.count("c10d::alltoall_base_") == exchanges * layers


@pytest.mark.parametrize("checkpointed_embedding", [False, True])
@on_ranks(1)
def test_dense_backward_multiplies_only_for_the_indexers(checkpointed_embedding):
    mesh, model = init_mesh(), tiny_model()
    if checkpointed_embedding:
        model.enable_input_require_grads()
    loss = parallelize(model, mesh, stage="dense")(**shard_batch(packed(random_documents([20])), mesh)).loss
    with recorded_events() as events:
        loss.backward()
    assert sum(name in MATMULS for name in events) == 3 * len(model.model.layers)  # wq_b, wk and weights_proj


@pytest.mark.parametrize("checkpointed", [False, True])
@on_ranks(4)
def test_dense_backward_gathers_only_the_units_with_indexers(checkpointed):
    mesh, policy = init_mesh(cp=4), MixedPrecisionPolicy(torch.float32)
    model = parallelize(tiny_model(), mesh, ep=2, mp_policy=policy, activation_checkpointing=checkpointed)
    micro = shard_batch(packed(random_documents([30])), mesh)

    def gathered_in_backward(stage):
        set_stage(model, stage)
        loss = model(**micro).loss
        with recorded_events() as events:
            loss.backward()
        return [name for name in events if name.startswith("FSDP::all_gather (")]

    usual = gathered_in_backward("sparse")
    units = [f"model.layers.{n}{part}" for n in range(3) for part in ("", ".self_attn.indexer.weights_proj")]
    assert sorted(gathered_in_backward("dense")) == sorted(f"FSDP::all_gather ({unit})" for unit in units)
    assert gathered_in_backward("sparse") == usual


@pytest.mark.parametrize("loaded_in_bf16", [False, True])
@on_ranks(2)
def test_bf16_keeps_routers_and_head_weights_in_fp32(loaded_in_bf16):
    mesh, model, seen = init_mesh(cp=2), tiny_model(), {}
    documents = random_documents([24])
    expected = model(**packed(documents)).loss
    fp32_modules = [name for name, _ in model.named_modules() if name.endswith(("mlp.gate", "weights_proj"))]
    if loaded_in_bf16:
        model.bfloat16()
        for name in fp32_modules:
            model.get_submodule(name).float()
    policy = None if loaded_in_bf16 else MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    parallelize(model, mesh, stage="dense", mp_policy=policy)
    for name in [*fp32_modules, "lm_head"]:
        model.get_submodule(name).register_forward_pre_hook(lambda m, _, name=name: seen.update({name: m.weight.dtype}))
    for stage in ("dense", "sparse"):
        set_stage(model, stage)
        out = model(**shard_batch(packed(documents), mesh))
        out.loss.backward()
    assert seen == dict.fromkeys(fp32_modules, torch.float32) | {"lm_head": torch.bfloat16}
    assert {p.grad.dtype for p in model.parameters()} == {torch.float32}
    assert torch.equal(model.model.rotary_emb.inv_freq, tiny_model().model.rotary_emb.inv_freq)
    assert out.lm_loss.item() == pytest.approx(expected.item(), rel=0.05)


@on_ranks(2)
def test_a_meta_model_gets_its_rope_frequencies():
    mesh, reference, batch = init_mesh(cp=2), tiny_model(), packed(random_documents([20]))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(reference.config)
    parallelize(model, mesh).to_empty(device="cpu")
    model.model.rotary_emb.inv_freq.fill_(3.0)
    model.load_state_dict(parallelize(tiny_model(), mesh).state_dict())
    assert model(**shard_batch(batch, mesh)).lm_loss.item() == pytest.approx(reference(**batch).loss.item(), rel=1e-5)


@on_ranks(2)
def test_a_stage_drops_the_gradients_of_what_it_freezes():
    mesh = init_mesh(cp=2)
    model = parallelize(tiny_model(), mesh)
    model(**shard_batch(packed(random_documents([9])), mesh)).loss.backward()
    set_stage(model, "frozen")
    assert all((p.grad is None) == ("indexer" in name) for name, p in model.named_parameters())


@on_ranks(2)
def test_set_stage_works_after_wrapping_freezing_and_inference():
    mesh = init_mesh(cp=2)
    model, micro = parallelize(tiny_model(), mesh), shard_batch(packed(random_documents([9])), mesh)
    apply_activation_checkpointing(model, check_fn=lambda module: module in model.model.layers)
    model.lm_head.requires_grad_(False)
    with torch.inference_mode():
        model(**micro)
    for stage in ("dense", "sparse"):
        set_stage(model, stage)
    model(**micro).loss.backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == ["lm_head.weight"]


@on_ranks(2)
def test_recall_is_dense_attentions_mass():
    mesh, reference, documents = init_mesh(cp=2), tiny_model(), random_documents([25, 4, 12])
    reference.set_attn_implementation("eager")
    with IndexerRecorder(reference, dense=True) as tap, torch.no_grad():
        for document in documents:
            reference(input_ids=document["input_ids"][None])
    shares = [
        (mass[indices[row, :TOPK]].sum(), TOPK / (row + 1), mass[row + 1 - TOPK :].sum())
        for _, indices, probabilities in tap.records
        for row, mass in enumerate(probabilities.mean(0))
        if row >= TOPK
    ]
    model = parallelize(tiny_model(), mesh, stage="dense")
    recall = indexer_recall(model, shard_batch(packed(documents), mesh))
    assert list(recall[:3]) == pytest.approx(torch.tensor(shares).mean(0).tolist(), rel=1e-4)


@on_ranks(2)
def test_there_is_no_recall_if_no_query_sees_more_than_top_k_keys():
    model = parallelize(tiny_model(), mesh := init_mesh(cp=2), stage="dense")
    assert indexer_recall(model, shard_batch(packed(random_documents([4])), mesh)) is None


@on_ranks(2)
def test_parallelize_refuses_bad_input_with_the_reason():
    mesh = init_mesh(cp=2)
    gemma = AutoConfig.for_model("gemma", hidden_size=8, num_attention_heads=2, num_hidden_layers=1, vocab_size=8)
    partial_yarn = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 2.0, "partial_rotary_factor": 0.5}
    for message, model, options in [
        ("deepseek_v32, deepseek_v4, .* not 'gemma'", AutoModelForCausalLM.from_config(gemma), {}),
        ("transformers model", torch.nn.Linear(2, 2), {}),
        ("AutoModelForCausalLM", tiny_model().model, {}),
        ("attention_dropout", tiny_model(attention_dropout=0.1), {}),
        ("partial_rotary_factor", tiny_model(rope_parameters=partial_yarn), {}),
        ("instance of OffloadPolicy", tiny_model(), {"offload_policy": True}),
        ("base, dense, sparse, frozen", tiny_model(), {"stage": "warm"}),
        ("tp=1", tiny_model(), {"mesh": init_mesh(tp=2)}),
        ("whole mesh", tiny_model(), {"mesh": mesh["cp"]}),
        ("already", parallelize(tiny_model(), mesh), {}),
    ]:
        with pytest.raises(ValueError, match=message):
            parallelize(model, **({"mesh": mesh} | options))


def test_set_stage_refuses_a_model_that_is_not_parallelized():
    with pytest.raises(ValueError, match="through parallelize"):
        set_stage(tiny_model(), "dense")


@on_ranks(2)
def test_a_refused_call_leaves_the_model_usable():
    mesh, batch = init_mesh(cp=2), packed(random_documents([12]))
    model, micro = parallelize(tiny_model(return_dict=False), mesh), shard_batch(batch, mesh)
    for message, arguments in [
        ("shard_batch", batch),
        ("does not take use_cache", micro | {"use_cache": True}),
        ("return_dict=False", micro | {"return_dict": False}),
        ("another mesh", shard_batch(batch, init_mesh())),
        ("own tokenizer", shard_batch(batch | {"labels": batch["labels"].abs() + VOCABULARY}, mesh)),
    ]:
        with pytest.raises(ValueError, match=message):
            model(**arguments)
    with pytest.raises(ValueError, match="from_pretrained"):
        model.generate(batch["input_ids"], max_new_tokens=1)
    assert all(isinstance(p, torch.distributed.tensor.DTensor) for p in model.parameters())
    model(**micro).loss.backward()
    assert all(p.grad is not None for p in model.parameters())


@on_ranks(1)
def test_a_loss_function_that_would_not_be_called_is_refused():
    model = parallelize(tiny_model(), mesh := init_mesh())
    model.loss_function = lambda *_, **__: 0
    with pytest.raises(ValueError, match="loss_function"):
        model(**shard_batch(packed(random_documents([12])), mesh))


@on_ranks(1)
def test_every_value_of_a_micro_batch_can_be_moved_to_the_device():
    model = parallelize(tiny_model(), mesh := init_mesh())
    micro = shard_batch(packed(random_documents([12])), mesh)
    assert model(**{name: value.to("cpu") for name, value in micro.items()}).loss == model(**micro).loss


@on_ranks(2)
def test_save_pretrained_points_to_export_pretrained_and_writes_nothing(tmp_path):
    with pytest.raises(ValueError, match="export_pretrained"):
        parallelize(tiny_model(), init_mesh(cp=2)).save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


@on_ranks(1)
def test_a_sharded_embedding_cannot_be_resized():
    with pytest.raises(ValueError, match="before parallelize"):
        parallelize(tiny_model(), init_mesh()).resize_token_embeddings(70)


@on_ranks(2)
def test_an_adapter_that_is_added_after_parallelize_is_refused():
    model = parallelize(tiny_model(tie_word_embeddings=True), mesh := init_mesh(cp=2))
    adapted = get_peft_model(model, LoraConfig(target_modules=["o_proj"]))
    with pytest.raises(ValueError, match=r"lora_A.default.weight was added after parallelize"):
        adapted(**shard_batch(packed(random_documents([12])), mesh))
