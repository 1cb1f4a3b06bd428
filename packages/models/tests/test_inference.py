import copy
import tarfile
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from longshard.dtensor import UserError
from longshard.models import from_pretrained
from longshard.models.files.weight_files import WeightFiles
from longshard.models.generation.inference import load_indexers
from longshard.models.reference import load_reference
from tests.support.compare import assert_near
from tests.support.dense_models import IDS, TOPK, edit_json, save_converted
from tests.support.hf_models import GATED_TYPES, LATENT_TYPES, one_process, tiny_model

GREEDY = {"max_new_tokens": 5, "do_sample": False, "pad_token_id": 0}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


# In the cache, the indexer's key fills part of a pair of heads, and more than one pair.
SIZES = {"llama": {"index_dim": 16}, "qwen3_moe": {"index_dim": 40}, "qwen3": {"topk": 9, "block_size": 3}}
OF_TOKENS = pytest.mark.parametrize("folder", ["llama", "qwen3_moe"], indirect=True)


@pytest.fixture(scope="module", params=SIZES)
def folder(request, tmp_path_factory):
    return save_converted(tmp_path_factory.mktemp("models"), request.param, **SIZES[request.param])


@pytest.fixture(scope="module")
def model(folder):
    return from_pretrained(folder)


@OF_TOKENS
def test_it_is_the_dense_model_under_a_mask_of_the_best_keys(folder, model):
    def mask_others(attention, _args, kwargs):
        indexer = model.model.layers[attention.layer_idx].self_attn.indexer
        inputs, causal = (kwargs["hidden_states"], kwargs["position_embeddings"]), torch.ones(30, 30).tril().bool()
        (query, weights), key = indexer.query(*inputs), indexer.key(*inputs)
        scores = (weights[..., None] * torch.einsum("bsid,btd->bsit", query, key[:, :, 0]).relu()).sum(2)
        rank = scores.masked_fill(~causal, -torch.inf).argsort(descending=True, stable=True).argsort()
        return (), kwargs | {"attention_mask": ((rank < TOPK) & causal)[:, None]}

    dense = AutoModelForCausalLM.from_pretrained(folder)
    unmasked = dense(IDS).logits
    for layer in dense.model.layers:
        layer.self_attn.register_forward_pre_hook(mask_others, with_kwargs=True)
    assert_near(model(IDS).logits, dense(IDS).logits)
    assert (dense(IDS).logits - unmasked).abs().max() > 0.1


@pytest.mark.parametrize("steps", [(4, 1, 1, 1, 23), (20, 7, 1, 2)])
def test_a_cache_changes_no_logit(model, steps):
    cache, logits = None, []
    for ids in IDS.split(steps, 1):
        output = model(ids, cache=cache, use_cache=True)
        cache, logits = output.cache, [*logits, output.logits]
    assert_near(torch.cat(logits, 1), model(IDS).logits)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}],
    ids=["greedy", "beams", "static", "speculative"],
)
def test_generating_with_a_cache_gives_the_same_tokens(model, options):
    prompt = IDS[:1, :10].repeat(1, 2)
    plain = model.generate(prompt, **GREEDY, num_beams=options.get("num_beams", 1), use_cache=False)
    assert torch.equal(model.generate(prompt, **GREEDY, **options), plain)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_padded_batch_generates_as_each_prompt_does_alone(model, beams):
    mask = torch.arange(30) >= torch.tensor([[0], [19]])
    together = model.generate(IDS * mask, attention_mask=mask.long(), num_beams=beams, **GREEDY)
    for row, ids, real in zip(together, IDS, mask, strict=True):
        assert torch.equal(row[-5:], model.generate(ids[None, real], num_beams=beams, **GREEDY)[0, -5:])


@pytest.mark.parametrize("model_type", ["deepseek_v4", *LATENT_TYPES, *GATED_TYPES])
def test_a_model_with_its_own_indexers_generates_as_it_was_trained(tmp_path, model_type):
    (trained := tiny_model(model_type)).save_pretrained(tmp_path)
    model, mask = from_pretrained(tmp_path), torch.arange(30) >= torch.tensor([[0], [7]])
    options = GREEDY | {"eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    generated = model.generate(IDS * mask, attention_mask=mask.long(), **options)
    tokens = generated.sequences[1, 7:]
    with torch.enable_grad():
        (expected,) = one_process(trained, [{"input_ids": tokens, "labels": tokens}], "frozen").logits
    assert_near(torch.stack(generated.logits)[:, 1], expected[-6:-1])


@pytest.mark.parametrize("model_type", ["deepseek_v4", *GATED_TYPES])
def test_a_model_with_its_own_indexers_runs_in_fp16(tmp_path, model_type):
    (trained := tiny_model(model_type)).save_pretrained(tmp_path)
    tokens = IDS[1:, 7:13]
    assert_near(from_pretrained(tmp_path, dtype=torch.float16)(tokens).logits, trained(tokens).logits, 0.05)


def test_the_cache_grows_in_place_and_a_shallow_copy_keeps_its_own_tokens(model):
    cache = model(IDS[:, :20], use_cache=True).cache
    with torch.inference_mode():
        model(IDS[:, 20:21], cache=cache)
    fork, address = copy.copy(cache), cache.layers[0].keys.data_ptr()
    fork.layers = list(map(copy.copy, cache.layers))
    model(IDS[:, 21:22], cache=cache)
    model(IDS[:, :1], cache=fork)
    assert_near(model(IDS[:, 22:24], cache=cache).logits, model(IDS[:, :24]).logits[:, 22:])
    assert cache.layers[0].keys.data_ptr() == address


def test_a_cache_outgrows_its_buffer(model):
    tokens = {"min_new_tokens": 80, "max_new_tokens": 80, "return_dict_in_generate": True, "output_logits": True}
    generated = model.generate(IDS[:, :3], **GREEDY | tokens)
    assert_near(torch.stack(generated.logits, 1), model(generated.sequences).logits[:, 2:-1])


@pytest.mark.parametrize("model_type", ["llama", *LATENT_TYPES, *GATED_TYPES])
def test_a_new_token_reads_no_key_that_it_has_not_selected(tmp_path, model_type):
    if model_type == "llama":
        model = from_pretrained(save_converted(tmp_path))
    else:
        tiny_model(model_type).save_pretrained(tmp_path)
        model = from_pretrained(tmp_path)
    cache = model(IDS[:1, :29], use_cache=True).cache
    expected, harmless = model(IDS[:1]).logits[:, 29:], 0
    for position in range(29):
        poisoned = copy.deepcopy(cache)
        poisoned.layers[0].values[:, 0, position] = torch.nan
        if (logits := model(IDS[:1, 29:], cache=poisoned).logits).isfinite().all():
            assert_near(logits, expected)
            harmless += 1
    assert harmless in (29 - model.config.index_topk, 30 - model.config.index_topk)  # it may select itself


@pytest.mark.parametrize("model_type", [*LATENT_TYPES, *GATED_TYPES])
def test_a_long_prompt_of_a_latent_model_expands_no_keys(tmp_path, monkeypatch, model_type):
    (stock := tiny_model(model_type).eval()).save_pretrained(tmp_path)
    model, mask = from_pretrained(tmp_path), torch.ones(2, 30, dtype=torch.bool)
    mask[0, :4] = mask[1, 20:23] = False
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    monkeypatch.setattr(model.model.layers[0].self_attn, "expand_kv", None)
    with torch.no_grad():
        first = model(IDS[:, :19], attention_mask=mask[:, :19], position_ids=positions[:, :19], use_cache=True)
        second = model(IDS[:, 19:], attention_mask=mask, position_ids=positions[:, 19:], cache=first.cache)
        expected = stock(IDS, attention_mask=mask, position_ids=positions).logits
    assert_near(torch.cat([first.logits, second.logits], 1)[mask], expected[mask])


def test_an_adapter_with_a_bias_on_the_latents_expansion(tmp_path):
    tiny_model("deepseek_v32").save_pretrained(tmp_path)
    config = peft.LoraConfig(target_modules=["kv_b_proj"], lora_bias=True)
    with pytest.warns(match="lora_bias"):
        model = peft.get_peft_model(from_pretrained(tmp_path), config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_(0.1 * ("lora_B" in name))
        first = model(IDS[:, :29], use_cache=True)
        logits = torch.cat([first.logits, model(IDS[:, 29:], cache=first.cache).logits], 1)
        assert_near(logits, model(IDS, use_cache=False).logits)


def test_decoding_skips_padding_between_keys(model):
    mask = torch.ones(2, 30, dtype=torch.bool)
    mask[0, 20:29] = mask[1, :26] = False
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    cache = model(IDS[:, :29], attention_mask=mask[:, :29], position_ids=positions[:, :29], use_cache=True).cache
    logits = model(IDS[:, 29:], attention_mask=mask, position_ids=positions[:, 29:], cache=cache).logits
    for row, ids, real in zip(logits, IDS, mask, strict=True):
        assert_near(row[0], model(ids[None, real]).logits[0, -1])


def test_padding_is_never_selected_wherever_it_is(model):
    mask = torch.ones(2, 30, dtype=torch.bool)
    mask[0, 20:] = mask[1, :3] = mask[1, 12:16] = False
    logits = model(IDS, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0)).logits
    for row, ids, real in zip(logits, IDS, mask, strict=True):
        assert_near(row[real], model(ids[None, real]).logits[0])


def test_packed_documents_are_kept_apart(model):
    packed = model(IDS.view(1, 60), position_ids=torch.arange(30).repeat(1, 2), use_cache=False).logits
    assert_near(packed.view(2, 30, -1), model(IDS).logits)


def test_a_mask_that_the_kernels_cannot_follow_is_refused(model):
    mask = torch.ones(2, 1, 30, 30, dtype=torch.bool).tril()
    mask[:, :, 20, 10] = False
    with pytest.raises(UserError, match="one run of keys"):
        model(IDS, attention_mask=mask)


def test_a_cache_without_the_indexers_keys_is_refused(folder, model):
    with pytest.raises(UserError, match="no room"):
        model.generate(IDS, **GREEDY, cache_implementation="static", prefill_chunk_size=7)
    with pytest.raises(UserError, match="no room"):
        model(IDS, cache=AutoModelForCausalLM.from_pretrained(folder)(IDS).cache)


@OF_TOKENS
def test_indexers_beside_quantized_attention_take_the_models_dtype(folder):
    dense = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    attention = dense.model.layers[0].self_attn.to(torch.float8_e4m3fn)
    load_indexers(dense, WeightFiles(folder))
    assert attention.indexer.wq.weight.dtype == torch.bfloat16


def test_the_reference_has_the_indexers_that_were_saved_among_the_other_weights(model, tmp_path):
    type(model).save_pretrained(model, tmp_path)
    torch.testing.assert_close(load_reference(tmp_path).state_dict(), model.state_dict())


@OF_TOKENS
def test_in_bf16_the_heads_weights_stay_in_fp32(folder, model):
    in_bf16 = from_pretrained(folder, dtype=torch.bfloat16)
    indexer = in_bf16.model.layers[0].self_attn.indexer
    assert (indexer.wq.weight.dtype, indexer.weights_proj.weight.dtype) == (torch.bfloat16, torch.float32)
    assert_near(in_bf16(IDS).logits[:, :TOPK], model(IDS).logits[:, :TOPK], 0.2)


def test_a_copy_saves_a_folder_of_the_same_kind(model, tmp_path):
    changed = copy.deepcopy(model)
    next(changed.model.layers[0].self_attn.indexer.parameters()).neg_()
    changed.save_pretrained(tmp_path)
    assert not any(AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)[1].values())
    assert "index_topk" not in (tmp_path / "config.json").read_text()
    assert torch.equal(from_pretrained(tmp_path)(IDS).logits, changed(IDS).logits)
    assert not torch.equal(changed(IDS).logits, model(IDS).logits)


@OF_TOKENS
def test_the_indexer_ignores_the_scale_of_its_input(model):
    indexer, hidden = model.model.layers[0].self_attn.indexer, torch.randn(1, 9, 32)
    angles = model.model.rotary_emb(hidden, torch.arange(9)[None])

    def scores(inputs):
        query, weights = indexer.query(inputs, angles)
        return weights[:, :, None] @ (query @ indexer.key(inputs, angles)[0, :, 0].T).relu()

    assert_near(scores(100 * hidden), scores(hidden), 1e-3)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_json(folder / "config.json", format=4), "Upgrade longshard"),
        (lambda folder: edit_json(folder / "config.json", format=2), "index_block_size must be a positive integer"),
        (lambda folder: edit_json(folder.parent / "config.json", index_block_size=2), "select tokens"),
        (lambda folder: edit_json(folder / "config.json", index_topk="6"), "index_topk must be a positive integer"),
        (lambda folder: edit_json(folder / "config.json", index_n_heads=5), r"lacks .*wq\.weight of shape \[80, 32\]"),
        (lambda folder: (folder / "config.json").write_text("{"), "is damaged"),
        (lambda folder: (folder / "config.json").unlink(), "lacks indexer/config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "indexer/model.safetensors"),
        (lambda folder: edit_json(folder.parent / "config.json", index_topk=9), "would be ignored"),
        (lambda folder: (folder.parent / "adapter_config.json").touch(), "adapter beside the model"),
    ],
)
def test_damaged_indexers_are_refused_rather_than_run_dense(tmp_path, damage, message):
    damage(save_converted(tmp_path) / "indexer")
    with pytest.raises(UserError, match=message):
        from_pretrained(tmp_path / "sparse")


@pytest.mark.parametrize("archive", sorted(Path(__file__).parent.glob("stored/indexer-*.tar.xz")), ids=lambda p: p.name)
def test_a_stored_model_gives_the_logits_that_it_gave(archive, tmp_path):
    """What a released version wrote must open in every later one. These archives are never regenerated."""
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    stored = load_file(tmp_path / "outputs.safetensors")
    assert_near(from_pretrained(tmp_path / "model")(stored["input_ids"]).logits, stored["logits"])


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v32"])
def test_experts_of_any_width_run(model_type, tmp_path):
    if model_type == "qwen3_moe":
        folder = save_converted(tmp_path, model_type, {"moe_intermediate_size": 7})
    else:
        tiny_model(model_type, moe_intermediate_size=7).save_pretrained(folder := tmp_path)
    found, expected = (from_pretrained(folder, experts_implementation=each) for each in ("grouped_mm", "eager"))
    assert_near(found(IDS).logits, expected(IDS).logits)
