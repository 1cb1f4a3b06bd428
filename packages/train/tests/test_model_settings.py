"""A top-k that is changed after loading, and the settings that change nothing up to some length."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

from longshard.dtensor import UserError, init_mesh
from longshard.models import from_pretrained, read_config
from longshard.train import export_adapter, export_pretrained, load_pretrained, parallelize, shard_batch, unshard
from tests.support.compare import assert_near, assert_same_gradients, relative_error
from tests.support.dense_models import IDS, edit_json, save_converted
from tests.support.hf_models import GATED_TYPES, LATENT_TYPES, one_process, packed, random_documents, tiny_model
from tests.support.ranks import on_ranks

DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
LONGROPE |= {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [4.0] * 4}


def saved(folder, model_type):
    """Return a model's folder, and the file that holds its top-k."""
    if model_type == "llama":
        return (sparse := save_converted(folder, index_heads=16)), sparse / "indexer/config.json"
    tiny_model(model_type).save_pretrained(folder / "sparse")
    return folder / "sparse", folder / "sparse/config.json"


@torch.no_grad()
def logits_of(model):
    return model(IDS, use_cache=False).logits


@torch.no_grad()
def parallel_logits(model, mesh):
    micro = shard_batch({"input_ids": IDS}, mesh)
    return unshard(model(**micro).logits, micro)


@pytest.mark.parametrize("model_type", ["llama", *LATENT_TYPES, *GATED_TYPES, "deepseek_v4"])
def test_topk_is_heeded_as_an_option_and_on_a_loaded_models_config(tmp_path, model_type):
    folder, file = saved(tmp_path, model_type)
    loaded, config = from_pretrained(folder), read_config(folder)
    before, twin = logits_of(loaded), copy.deepcopy(loaded)
    loaded.config.index_topk = config.index_topk = 2
    loaded.save_pretrained(tmp_path / "saved")
    models = [loaded, from_pretrained(folder, index_topk=2), from_pretrained(folder, config=config)]
    edit_json(file, index_topk=2)
    expected = logits_of(from_pretrained(folder))
    assert relative_error(before, expected) > 1e-2
    for model in [*models, from_pretrained(tmp_path / "saved")]:
        assert_near(logits_of(model), expected)
    assert_near(logits_of(twin), before)


def test_a_latent_model_can_still_be_pickled(tmp_path):
    model = from_pretrained(saved(tmp_path, "deepseek_v32")[0])
    assert_near(logits_of(pickle.loads(pickle.dumps(model))), logits_of(model))


@pytest.mark.parametrize(("name", "topk", "message"), [("sparse", 0, "positive integer"), ("dense", 8, "no indexers")])
def test_a_topk_that_cannot_be_heeded_is_refused(tmp_path, name, topk, message):
    with pytest.raises(UserError, match=message):
        from_pretrained(save_converted(tmp_path).with_name(name), index_topk=topk)


@on_ranks(2)
def test_a_parallelized_model_trains_with_a_topk_that_is_set_later():
    mesh, documents = init_mesh(cp=2), random_documents([23, 9])
    for model_type, checkpointing in [("llama", True), ("glm_moe_dsa", False)]:
        model = parallelize(tiny_model(model_type), mesh, activation_checkpointing=checkpointing)
        model.config.index_topk = 3
        model(**shard_batch(packed(documents), mesh)).loss.backward()
        assert_same_gradients(model, one_process(tiny_model(model_type, index_topk=3), documents, "sparse").gradients)


@on_ranks(1)
def test_exports_have_a_topk_that_is_set_later(tmp_path):
    mesh, lora = init_mesh(), LoraConfig(r=2, init_lora_weights=False)
    for model_type in ("llama", "deepseek_v32"):
        source, _ = saved(folder := tmp_path / model_type, model_type)
        model = load_pretrained(source, mesh, lora=lora)
        model.config.index_topk = 3
        export_pretrained(model, folder / "model")
        export_adapter(model, folder / "adapter")
        base = from_pretrained(source, config=AutoConfig.from_pretrained(folder / "adapter", subfolder="base_config"))
        for exported in (from_pretrained(folder / "model"), PeftModel.from_pretrained(base, folder / "adapter")):
            assert exported.config.index_topk == 3
            assert_near(logits_of(exported), parallel_logits(model, mesh))


@on_ranks(2)
def test_a_setting_is_accepted_at_the_lengths_at_which_it_changes_nothing():
    mesh, documents = init_mesh(cp=2), random_documents([16, 9, 16])
    for model_type, settings, message in [
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 16}, "Past 16 positions"),
        ("deepseek_v32", {"rope_parameters": DYNAMIC, "max_position_embeddings": 16}, "Past 16 positions"),
        ("llama", {"rope_parameters": LONGROPE, "max_position_embeddings": 64}, "Past 16 positions"),
    ]:
        expected = one_process(model := tiny_model(model_type, **copy.deepcopy(settings)), documents, "sparse")
        parallelize(model, mesh)(**shard_batch(packed(documents), mesh)).loss.backward()
        assert_same_gradients(model, expected.gradients)
        with pytest.raises(UserError, match=message):
            model(**shard_batch(packed(random_documents([3, 17])), mesh))


@on_ranks(2)
def test_what_only_one_ranks_batch_would_change_is_refused_on_all():
    mesh, ids, rank = init_mesh(cp=1), IDS[:1, :4], dist.get_rank()
    dynamic = parallelize(tiny_model("llama", rope_parameters=dict(DYNAMIC), max_position_embeddings=16), mesh)
    with pytest.raises(UserError, match="a document reaches 17"):
        dynamic(**shard_batch({"input_ids": ids, "position_ids": torch.arange(4)[None] + 13 * rank}, mesh))
    windowed = parallelize(tiny_model("mistral", sliding_window=3), mesh)
    with pytest.raises(UserError, match="hides a token"):
        windowed(**shard_batch({"input_ids": ids, "attention_mask": torch.tensor([[1, 1 - rank, 1, rank]])}, mesh))
    unused = parallelize(tiny_model("qwen2", use_sliding_window=True, sliding_window=2, max_window_layers=3), mesh)
    assert unused(**shard_batch({"input_ids": ids}, mesh)).logits.isfinite().all()


@torch.no_grad()
def test_inference_keeps_to_the_window_at_any_length(tmp_path):
    model = from_pretrained(save_converted(tmp_path, "mistral", {"sliding_window": 8}, topk=8))
    dense = AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    assert_near(logits_of(model), logits_of(dense))
    options = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(model.generate(IDS[:, :5], **options), dense.generate(IDS[:, :5], **options))
