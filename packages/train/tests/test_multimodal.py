"""A text model trains inside its multimodal folder, and goes back into it. transformers' own class is the judge."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

from longshard.dtensor import UserError, init_mesh
from longshard.models import is_indexer
from longshard.train import (
    export_adapter,
    export_pretrained,
    load_pretrained,
    parallelize,
    shard_batch,
    unshard,
    update_routing_bias,
)
from longshard.train.weights.adapters import read_adapter
from tests.support.compare import assert_near
from tests.support.hf_models import stored_weights
from tests.support.minimax import CODE, PREDICTION_KEY, load_whole, save_release
from tests.support.ranks import on_first_rank, on_ranks

IDS = torch.randint(256, (1, 37), generator=torch.Generator().manual_seed(0))


def train_a_step(model, mesh):
    out = model(**shard_batch({"input_ids": IDS, "labels": IDS}, mesh))
    out.loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return out


@torch.no_grad()
def logits_of(model, mesh):
    micro = shard_batch({"input_ids": IDS}, mesh)
    return unshard(model(**micro).logits, micro)


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("tied", [False, True])
@on_ranks(3)
def test_an_export_differs_from_the_release_only_in_the_text_models_values(tmp_path, tied):
    source, export, mesh = tmp_path / "source", tmp_path / "export", init_mesh(cp=3)
    on_first_rank(save_release, source, tie_word_embeddings=tied)
    model = load_pretrained(source, mesh, stage="sparse")
    assert_near(logits_of(model, mesh), load_whole(source)(IDS).logits)
    update_routing_bias(model, train_a_step(model, mesh).expert_load)
    export_pretrained(model, export)
    assert_near(load_whole(export)(IDS).logits, logits_of(model, mesh))

    before, after = stored_weights(source), stored_weights(export)
    assert before.keys() == after.keys()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    text = {key for key in before if key.startswith("language_model.")} - {PREDICTION_KEY}
    assert text >= changed >= {key for key in text if ".experts." not in key}  # an expert may get no token
    assert settings_of(export) == settings_of(source)
    for name in (*CODE, "preprocessor_config.json", "tokenizer.json"):
        assert (export / name).read_bytes() == (source / name).read_bytes()


@on_ranks(2)
def test_changed_settings_are_written_where_the_release_has_them(tmp_path):
    source, mesh = tmp_path / "source", init_mesh(cp=2)
    on_first_rank(save_release, source, save_original_format=False)  # the names that transformers has in memory
    model = load_pretrained(source, mesh, stage="frozen", ep=2, extend_context=512)
    model.config.index_topk_blocks = 2
    export_pretrained(model, tmp_path / "export")
    assert_near(load_whole(tmp_path / "export")(IDS).logits, expected := logits_of(model, mesh))
    text = settings_of(tmp_path / "export")["text_config"]
    assert (text["sparse_attention_config"]["sparse_topk_blocks"], text["rope_scaling"]["factor"]) == (2, 2)

    export_pretrained(model, tmp_path / "text", source="")
    assert_near(AutoModelForCausalLM.from_pretrained(tmp_path / "text")(IDS).logits, expected)
    assert_near(logits_of(load_pretrained(tmp_path / "text", mesh, stage="frozen", ep=2), mesh), expected)


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@on_ranks(3)
def test_an_adapter_loads_on_the_multimodal_model_and_merges_into_it(tmp_path):
    source, adapter, mesh = tmp_path / "source", tmp_path / "adapter", init_mesh(cp=3)
    on_first_rank(save_release, source)
    # The vision tower has a q_proj too, and the release stores gate_up_proj as two tensors.
    targets = ["q_proj", "k_proj", "shared_experts.gate_up_proj"]
    lora = LoraConfig(r=3, target_modules=targets, init_lora_weights=False, modules_to_save=["lm_head"])
    model = load_pretrained(source, mesh, stage="sparse", lora=lora, extend_context=512)
    train_a_step(model, mesh)
    assert any(is_indexer(name) and each.grad is not None for name, each in model.named_parameters())
    export_adapter(model, adapter)
    export_pretrained(model, tmp_path / "merged")
    assert_near(load_whole(tmp_path / "merged")(IDS).logits, expected := logits_of(model, mesh))
    base = load_whole(source, config=AutoConfig.from_pretrained(adapter / "base_config", trust_remote_code=False))
    adapted = PeftModel.from_pretrained(base, adapter)
    assert_near(adapted(IDS).logits, expected)
    assert not any("lora" in name for name, _ in base.model.vision_tower.named_parameters())

    train_a_step(model, mesh)
    read_adapter(model, adapter)
    assert_near(logits_of(model, mesh), expected)


@on_ranks(1)
def test_images_and_the_multimodal_class_are_refused(tmp_path):
    mesh = init_mesh()
    with pytest.raises(UserError, match="holds pixel_values, image_grid_thw"):
        shard_batch({"input_ids": IDS, "pixel_values": torch.ones(4, 24), "image_grid_thw": torch.ones(1, 3)}, mesh)
    with pytest.raises(UserError, match=r"only the text model inside a minimax_m3_vl .*load_pretrained"):
        parallelize(load_whole(save_release(tmp_path)), mesh)
