"""DeepSeek-V4 against transformers' own model, which runs one document at a time."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from transformers import AutoModelForCausalLM

from longshard.dsa.attention import windowed
from longshard.dtensor import UserError, init_mesh
from longshard.fully_shard import MixedPrecisionPolicy
from longshard.train import indexer_recall, parallelize, shard_batch, update_routing_bias
from longshard.train.lora.adding import adapted_layers, add_lora
from longshard.train.options import BF16
from tests.support.compare import assert_same_gradients, relative_error, whole
from tests.support.compressed_models import HEAVY, SLIDING, SPARSE, TWO_LAYERS, tiny_compressed_model
from tests.support.hf_models import one_process, packed, random_documents
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.stages import check_stages, use_chunks_of

OWN_UNITS = MixedPrecisionPolicy(torch.float32)
"""As under bf16, the fp32 modules and parameters get FSDP units of their own, but the results stay exact."""


@pytest.mark.parametrize("lengths", [[3, 2, 3], [2], [4, 1]], ids=["no entry", "no token", "one entry"])
@on_ranks(3)
def test_gradients_match_when_ranks_have_no_entries(lengths):
    documents = random_documents(lengths, unlabelled=0)
    check_stages(tiny_compressed_model(), init_mesh(cp=3), documents, ["dense", "sparse"], refetch_keys=True)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(4)
def test_gradients_match_under_checkpointing_with_split_experts_and_a_data_rank_without_entries(reentrant):
    options = {"checkpointing": {"use_reentrant": reentrant}, "ep": 2, "mp_policy": OWN_UNITS}
    check_stages(tiny_compressed_model(), init_mesh(cp=2), random_documents([41, 3, 10, 2]), **options)


@on_ranks(2)
def test_gradients_match_when_chunks_cut_groups_and_windows():
    use_chunks_of(7)
    windowed._QUERY_BYTES_AN_INDEX = 64  # chunks that see over 4 entries run the dense kernels
    model = tiny_compressed_model(**TWO_LAYERS | {"layer_types": [SLIDING, SPARSE]})
    options = {"ep": 2, "mp_policy": OWN_UNITS, "activation_checkpointing": True}
    check_stages(model, init_mesh(cp=2), random_documents([30, 3, 6]), ["dense", "sparse"], **options)


def test_lora_adapts_every_projection_of_attention_but_the_block_diagonal_one():
    add_lora(model := tiny_compressed_model(**TWO_LAYERS), LoraConfig(r=3))
    adapted = {name.split("self_attn.")[1] for name, _ in adapted_layers(model)}
    modules = tiny_compressed_model(**TWO_LAYERS).model.layers[0].self_attn.named_modules()
    assert adapted == {name for name, module in modules if isinstance(module, torch.nn.Linear)} - {"o_a_proj"}


@on_ranks(2)
def test_gradients_match_with_lora_and_yarn():
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8, "attention_factor": 1.2}
    model = tiny_compressed_model(rope_parameters=yarn, max_position_embeddings=64, **TWO_LAYERS)
    add_lora(model, LoraConfig(r=3, init_lora_weights=False))
    options = {"ep": 2, "mp_policy": OWN_UNITS, "activation_checkpointing": True}
    check_stages(model, init_mesh(cp=2), random_documents([37, 6]), ["dense", "sparse"], **options)


def joined(gradients):
    return torch.cat([whole(gradient).flatten().float() for gradient in gradients])


@on_ranks(2)
def test_bf16_gradients_are_as_close_to_fp32_as_those_of_transformers(tmp_path):
    # All experts and nearly all entries are chosen. Otherwise the choices that rounding flips are most of the error.
    mesh, documents = init_mesh(cp=2), random_documents([90, 120, 70, 110, 100])
    on_first_rank(tiny_compressed_model(**TWO_LAYERS, index_topk=29, num_experts_per_tok=4).save_pretrained, tmp_path)
    exact, mixed = (AutoModelForCausalLM.from_pretrained(tmp_path, dtype=t) for t in (torch.float32, torch.bfloat16))
    assert mixed.model.layers[0].self_attn.sinks.dtype == torch.float32, "beside projections in bf16"
    expected, theirs = (one_process(model, documents, "sparse").gradients for model in (exact, mixed))
    for model, policy in [(exact, BF16), (mixed, None)]:
        parallelize(model, mesh, mp_policy=policy, activation_checkpointing=policy is not None)
        model(**shard_batch(packed(documents), mesh)).loss.backward()
        ours = {name: parameter.grad for name, parameter in model.named_parameters()}
        for part in ("indexer", "self_attn", "_hc", ""):
            wanted, *found = (joined(g[name] for name in expected if part in name) for g in (expected, ours, theirs))
            assert relative_error(found[0], wanted) <= 1.5 * relative_error(found[1], wanted), part


@on_ranks(1)
def test_sinks_and_position_biases_compute_in_fp32_under_a_bf16_policy():
    mesh, model, dtypes = init_mesh(), tiny_compressed_model(**TWO_LAYERS), set()
    attention = parallelize(model, mesh, mp_policy=BF16).model.layers[0].self_attn
    attention.compressor.kv_norm.register_forward_hook(
        lambda *_: dtypes.update((attention.compressor.position_bias.dtype, attention.sinks.dtype))
    )
    model(**shard_batch(packed(random_documents([20])), mesh))
    assert dtypes == {torch.float32}


@on_ranks(1)
def test_a_compressors_rounded_rope_frequencies_are_restored():
    mesh, model = init_mesh(), tiny_compressed_model(**TWO_LAYERS)
    rotary = model.model.layers[0].self_attn.compressor.rotary_emb
    frequencies = rotary.compress_inv_freq.clone()
    rotary.bfloat16()
    parallelize(model, mesh, mp_policy=BF16)(**shard_batch(packed(random_documents([20])), mesh))
    assert torch.equal(rotary.compress_inv_freq, frequencies)


@on_ranks(1)
def test_backward_keeps_few_tensors_of_the_heads_size():
    mesh, model, kept = init_mesh(), tiny_compressed_model(head_dim=44, partial_rotary_factor=0.1), []
    micro = shard_batch(packed(random_documents([37])), mesh)
    for layer in parallelize(model, mesh).model.layers:
        layer.register_forward_pre_hook(lambda *_: kept.append({}))

    def pack(tensor):
        if kept and tensor.untyped_storage().nbytes() == 37 * 4 * 44 * 4:
            kept[-1][tensor.untyped_storage().data_ptr()] = tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
        model(**micro)
    assert list(map(len, kept)) == [2, 2, 2, 2], "the query, and the output projection's input"


@on_ranks(2)
def test_gradients_match_when_a_hash_router_names_one_expert_twice():
    model = tiny_compressed_model(**TWO_LAYERS)
    model.model.layers[0].mlp.gate.tid2eid[:30] = 0  # as transformers leaves the table in a new model
    check_stages(model, init_mesh(cp=2), random_documents([21]), ["frozen"], ep=2)


@on_ranks(2)
def test_a_hash_routers_load_is_that_of_its_table():
    mesh, model, documents = init_mesh(cp=2), tiny_compressed_model(**TWO_LAYERS), random_documents([21])
    table = model.model.layers[0].mlp.gate.tid2eid
    table[:30] = 0
    load = parallelize(model, mesh, stage="frozen", ep=2)(**shard_batch(packed(documents), mesh)).expert_load
    assert load[0].tolist() == table[documents[0]["input_ids"]].flatten().bincount(minlength=4).tolist()


def test_updating_the_routing_bias_skips_hash_routers():
    model = tiny_compressed_model(**TWO_LAYERS)
    hashed, learned = (layer.mlp.gate for layer in model.model.layers)
    before = learned.e_score_correction_bias
    update_routing_bias(model, torch.tensor([[9, 1, 1, 1], [1, 1, 1, 9]]), rate=0.5)
    torch.testing.assert_close(learned.e_score_correction_bias - before, torch.tensor([0.5, 0.5, 0.5, -0.5]))
    assert not hasattr(hashed, "e_score_correction_bias")


@on_ranks(2)
def test_recall_is_the_selected_share_of_the_mass_on_entries():
    mesh, documents, seen = init_mesh(cp=2), random_documents([40, 3]), {}
    reference = tiny_compressed_model(**TWO_LAYERS)
    attention = reference.model.layers[0].self_attn
    attention.compressor.indexer.index_topk = 10
    attention.compressor.indexer.register_forward_hook(lambda *call: seen.update(best=call[2][0, 15:, :3]))
    attention.register_forward_hook(lambda *call: seen.update(mass=call[2][1][0, :, 15:, 40:].detach()))
    reference(input_ids=documents[0]["input_ids"][None])
    expected = seen["mass"].take_along_dim(seen["best"][None], 2).sum(2) / seen["mass"].sum(2)
    model = parallelize(tiny_compressed_model(**TWO_LAYERS), mesh, stage="dense")
    recall = indexer_recall(model, shard_batch(packed(documents), mesh))
    assert recall.indexer == pytest.approx(float(expected.mean()), 1e-4)
    assert recall.random == pytest.approx(float((3 / (torch.arange(16, 41) // 4)).mean()), 1e-4)


@on_ranks(2)
def test_gradients_match_under_selective_checkpointing():
    context = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.bmm.default])
    options = {"checkpointing": {"use_reentrant": False, "context_fn": context}, "ep": 2}
    model = tiny_compressed_model(**TWO_LAYERS)
    check_stages(model, init_mesh(cp=2), random_documents([33, 3]), ["dense", "sparse"], **options)


@on_ranks(2)
def test_a_batch_trains_after_a_call_in_inference_mode():
    mesh, model, documents = init_mesh(cp=2), tiny_compressed_model(**TWO_LAYERS), random_documents([21])
    expected, micro = one_process(model, documents, "sparse"), shard_batch(packed(documents), mesh)
    parallelize(model, mesh)
    with torch.inference_mode():
        model(**micro)
    model(**micro).loss.backward()
    assert_same_gradients(model, expected.gradients)


@on_ranks(2)
def test_a_masked_token_inside_a_document_is_refused_on_every_rank():
    mesh, tokens = init_mesh(), torch.arange(6)[None]
    model = parallelize(tiny_compressed_model(**TWO_LAYERS), mesh)
    batch = {"input_ids": tokens, "attention_mask": (tokens != 3) | (dist.get_rank() == 0)}
    with pytest.raises(UserError, match="in the middle of a document"):
        model(**shard_batch(batch, mesh))
    padded_between_documents = model(**shard_batch(batch | {"position_ids": tokens % 4}, mesh))
    assert padded_between_documents.logits.isfinite().all()


@on_ranks(1)
def test_what_cannot_train_is_refused():
    mesh = init_mesh()
    for changes, options, message in [
        ({"sliding_window": 0}, {}, "sliding_window must be positive"),
        ({"compress_rates": {SPARSE: 4, HEAVY: 0}}, {}, f"positive number for {HEAVY}"),
        ({"partial_rotary_factor": 1.0}, {}, "from 2 to index_head_dim"),
        ({"layer_types": [HEAVY] * 4}, {"stage": "dense"}, "no layer of this model has one"),
        ({}, {"lora": LoraConfig(target_modules=["o_a_proj"])}, "block-diagonal"),
    ]:
        with pytest.raises(UserError, match=message):
            parallelize(tiny_compressed_model(**changes), mesh, **options)
