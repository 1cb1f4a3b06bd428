"""Grouped-query models, against transformers' eager attention under a mask of the top-k keys."""

import json
import warnings
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy
from longshard.models import from_pretrained
from longshard.train import (
    Checkpoints,
    UserError,
    export_adapter,
    export_pretrained,
    indexer_recall,
    load_pretrained,
    parallel_state,
    parallelize,
    set_stage,
    shard_batch,
    update_routing_bias,
)
from tests.support.compare import assert_near, assert_same_gradients, whole
from tests.support.hf_models import TOPK, one_process, packed, random_documents, tiny_dense_model, tiny_model
from tests.support.masked_attention import MaskedLayer
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.stages import check_stages

DOCUMENTS = random_documents([29, 4, 17])
BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@on_ranks(2)
def test_a_sliding_window_fetches_only_its_keys_and_has_a_recall_of_its_own():
    mesh, (document,) = init_mesh(cp=2), random_documents([80])
    settings = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    (reference := tiny_model("qwen2", **settings)).set_attn_implementation("eager")
    layers = [MaskedLayer(layer.self_attn, sparse=False) for layer in reference.model.layers]
    reference(input_ids=document["input_ids"][None])
    expected = torch.stack([(layer.probabilities * layer.selected).sum(1)[TOPK:] for layer in layers]).mean()
    model, micro = (
        parallelize(tiny_model("qwen2", **settings), mesh, stage="dense"),
        shard_batch(packed([document]), mesh),
    )
    assert indexer_recall(model, micro).indexer == pytest.approx(expected.item(), rel=1e-4)
    fetched = []
    model(**micro, observer=lambda _queries, keys, _selection: fetched.append(keys[0].shape[1]))
    assert fetched[1] == fetched[2] <= 40 + 2 * 8 < fetched[0]


@on_ranks(2)
def test_a_model_without_indexers_trains_in_stage_base():
    mesh = init_mesh(cp=2)
    for model_type, ep in [("llama", 1), ("qwen3_moe", 2)]:
        check_stages(tiny_dense_model(model_type), mesh, DOCUMENTS, ["base"], ep=ep)


@on_ranks(2)
def test_bf16_gradients_are_as_close_to_fp32_as_those_of_transformers():
    warnings.filterwarnings("error", ".*returned a view tensor")  # or every run of a converted model prints it
    mesh, documents = init_mesh(cp=2), random_documents([90, 120, 70])

    def joined(gradients):
        return torch.cat([whole(gradient).flatten().float() for gradient in gradients if gradient is not None])

    for stage in ("base", "dense", "sparse"):
        model = tiny_model("qwen3_moe")
        exact = joined(one_process(model, documents, stage).gradients.values())
        theirs = joined(one_process(tiny_model("qwen3_moe").bfloat16(), documents, stage).gradients.values())
        parallelize(model, mesh, stage=stage, mp_policy=BF16, ep=2)
        model(**shard_batch(packed(documents), mesh)).loss.backward()
        ours = joined(p.grad for p in model.parameters())
        assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm(), stage


@on_ranks(2)
def test_recall_is_dense_attentions_mass_on_the_selected_keys():
    mesh, reference, (document,) = init_mesh(cp=2), tiny_model("llama"), random_documents([25])
    reference.set_attn_implementation("eager")
    layers = [MaskedLayer(layer.self_attn, sparse=False) for layer in reference.model.layers]
    reference(input_ids=document["input_ids"][None])
    expected = torch.stack([(layer.probabilities * layer.selected).sum(1)[TOPK:] for layer in layers]).mean()
    micro = shard_batch(packed([document]), mesh)
    recall = indexer_recall(parallelize(tiny_model("llama"), mesh, stage="dense"), micro)
    assert recall.indexer == pytest.approx(expected.item(), rel=1e-4)

    queries, keys, first = torch.arange(25)[:, None], torch.arange(25), min(4, TOPK // 2)
    distant = (keys >= first) & (keys <= queries - (TOPK - first))
    peaks = torch.stack([layer.heads.square().sum(0) * distant for layer in layers])
    found = peaks * torch.stack([layer.selected for layer in layers])
    assert recall.distant == pytest.approx(float(found.sum() / peaks.sum()), rel=1e-4)


@on_ranks(1)
def test_a_model_without_indexers_has_no_recall():
    model = parallelize(tiny_dense_model("llama"), mesh := init_mesh(), stage="base")
    assert indexer_recall(model, shard_batch(packed(DOCUMENTS), mesh)) is None


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@on_ranks(2)
def test_an_export_is_a_dense_model_with_its_indexers_in_a_subfolder(model_type, tmp_path):
    mesh, options = init_mesh(cp=2), {"ep": 2} if model_type == "qwen3_moe" else {}
    reference = tiny_model(model_type, tie_word_embeddings=True)
    export_pretrained(parallelize(tiny_model(model_type, tie_word_embeddings=True), mesh, **options), tmp_path)

    dense, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert not any("index" in key for key in json.loads((tmp_path / "config.json").read_text()))
    stored = dense.state_dict() | load_file(tmp_path / "indexer/model.safetensors")
    torch.testing.assert_close(stored, reference.state_dict(), rtol=0, atol=0)

    model = load_pretrained(tmp_path, mesh, **options)
    model(**shard_batch(packed(DOCUMENTS), mesh)).loss.backward()
    assert_same_gradients(model, one_process(reference, DOCUMENTS, "sparse").gradients)


@on_ranks(1)
def test_a_dense_export_does_not_inherit_the_indexers_of_the_model_that_it_replaces(tmp_path):
    mesh = init_mesh()
    export_pretrained(parallelize(tiny_model("llama"), mesh), tmp_path)
    export_pretrained(parallelize(tiny_dense_model("llama"), mesh, stage="base"), tmp_path, overwrite=True)
    assert not (tmp_path / "indexer").exists()


def export_llama(folder, extra_weights):
    export_pretrained(parallelize(tiny_model("llama"), mesh := init_mesh()), folder)
    save_file(load_file(folder / "model.safetensors") | extra_weights, folder / "model.safetensors")
    return mesh


@on_ranks(1)
def test_the_rope_frequencies_in_an_older_checkpoint_are_ignored(tmp_path):
    mesh = export_llama(tmp_path, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    found = load_pretrained(tmp_path, mesh).model.rotary_emb.inv_freq
    assert torch.equal(found, tiny_model("llama").model.rotary_emb.inv_freq)


@on_ranks(1)
def test_an_extra_layer_is_not_taken_for_a_prediction_layer(tmp_path):
    """Only DeepSeek's architectures have one after the last layer."""
    mesh = export_llama(tmp_path, {"model.layers.3.input_layernorm.weight": torch.ones(24)})
    with pytest.raises(UserError, match=r"Unexpected \(1\): model.layers.3"):
        load_pretrained(tmp_path, mesh)


@on_ranks(1)
def test_missing_indexer_weights_are_named(tmp_path):
    mesh = export_llama(tmp_path, {})
    (tmp_path / "indexer/model.safetensors").unlink()
    with pytest.raises(UserError, match=r"Missing .*indexer"):
        load_pretrained(tmp_path, mesh)


@on_ranks(1)
def test_a_dense_model_in_a_sparse_stage_gets_the_convert_command(tmp_path):
    mesh = init_mesh()
    tiny_dense_model("llama").save_pretrained(tmp_path / "llama")
    AutoConfig.for_model("deepseek_v3").save_pretrained(tmp_path / "latent")
    for stage in ("dense", "sparse", "frozen"):
        for name in ("llama", "latent"):
            with pytest.raises(UserError, match=f"longshard convert --model {tmp_path / name} --output"):
                load_pretrained(tmp_path / name, mesh, stage=stage)
    model = load_pretrained(tmp_path / "llama", mesh, stage="base")
    with pytest.raises(UserError, match="longshard convert"):
        set_stage(model, "frozen")
    assert parallel_state(model).stage == "base"


@on_ranks(1)
def test_what_is_not_implemented_is_refused():
    mesh = init_mesh()
    for message, model, options in [
        ("attention_dropout", tiny_model("qwen3", attention_dropout=0.1), {}),
        ("is_causal", tiny_model("llama", is_causal=False), {}),
        ("no experts", tiny_model("llama"), {"ep": 2}),
        ("no indexers", AutoModelForCausalLM.from_config(tiny_model("llama").config), {}),
    ]:
        with pytest.raises(UserError, match=message):
            parallelize(model, mesh, **options)


def test_routers_without_a_bias_refuse_an_update():
    with pytest.raises(UserError, match="no bias"):
        update_routing_bias(tiny_model("qwen3_moe"), torch.zeros(2, 4))


ADDED = {"llama": {}, "qwen3_moe": {}, "glm_moe_dsa": {"added_indexers": True}}


def trainable_names(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


@on_ranks(2)
def take_a_lora_step(model_type, config, folder):
    """Train added indexers under LoRA, store the result in every way, and record what each stored form computes."""
    mesh = init_mesh(cp=2)
    micro = shard_batch(packed(DOCUMENTS), mesh)
    export_pretrained(parallelize(tiny_model(model_type, **ADDED[model_type]), mesh), folder / "base")

    def adapted():
        model = load_pretrained(folder / "base", mesh, lora=LoraConfig(r=3, **config))
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    model, optimizer = adapted()
    model(**micro).loss.backward()
    optimizer.step()
    Checkpoints(folder / "run", model, optimizer).save(1)
    export_pretrained(model, folder / "merged")
    export_adapter(model, folder / "adapter")

    resumed, optimizer = adapted()
    Checkpoints(folder / "run", resumed, optimizer).resume()
    wrapped = PeftModel.from_pretrained(
        tiny_model(model_type, **ADDED[model_type]), folder / "adapter", is_trainable=True
    )
    reloaded = parallelize(wrapped.get_base_model(), mesh)
    forms = {
        "trained": model,
        "resumed": resumed,
        "merged": load_pretrained(folder / "merged", mesh),
        "reloaded": reloaded,
    }
    with torch.no_grad():
        results = {
            "losses": {name: each(**micro).loss for name, each in forms.items()},
            "first_document_loss": model(**shard_batch(packed(DOCUMENTS[:1]), mesh)).lm_loss,
            "indexers": {name: whole(p) for name, p in model.named_parameters() if ".indexer." in name},
            "trainable": trainable_names(model),
            "trainable_when_reloaded": trainable_names(reloaded),
        }
    on_first_rank(torch.save, results, folder / "results.pt")


@pytest.fixture(
    scope="module",
    params=[
        ("llama", {}),
        ("llama", {"target_modules": "all-linear", "exclude_modules": ".*o_proj"}),
        ("qwen3_moe", {"exclude_modules": ["o_proj"]}),
        ("glm_moe_dsa", {}),
    ],
    ids=str,
)
def lora_step(request, tmp_path_factory):
    (model_type, config), folder = request.param, tmp_path_factory.mktemp("lora")
    take_a_lora_step(model_type=model_type, config=config, folder=folder)
    return SimpleNamespace(model_type=model_type, folder=folder, **torch.load(folder / "results.pt"))


def test_added_indexers_are_all_that_trains_beside_the_adapters(lora_step):
    indexers = {name for name in tiny_model(lora_step.model_type).state_dict() if ".indexer." in name}
    assert {name for name in lora_step.trainable if ".lora_" not in name or ".indexer." in name} == indexers


def test_a_lora_step_changes_every_weight_of_added_indexers(lora_step):
    before = tiny_model(lora_step.model_type).state_dict()
    assert {torch.equal(weight, before[name]) for name, weight in lora_step.indexers.items()} == {False}


def test_a_lora_checkpoint_holds_the_added_indexers(lora_step):
    assert torch.equal(lora_step.losses["resumed"], lora_step.losses["trained"])


def test_a_merged_export_holds_the_added_indexers(lora_step):
    assert_near(lora_step.losses["merged"], lora_step.losses["trained"], 1e-5)


def test_peft_loads_the_added_indexers_with_the_adapter(lora_step):
    loaded = PeftModel.from_pretrained(from_pretrained(lora_step.folder / "base"), lora_step.folder / "adapter")
    batch = {name: values[None] for name, values in DOCUMENTS[0].items()}
    assert_near(loaded(**batch).loss, lora_step.first_document_loss, 1e-5)


def test_an_exported_adapter_and_its_indexers_can_be_trained_further(lora_step):
    assert_near(lora_step.losses["reloaded"], lora_step.losses["trained"], 1e-5)
    assert lora_step.trainable_when_reloaded == lora_step.trainable


@on_ranks(2)
def test_gradients_match_under_an_adapter_that_peft_has_added():
    config = LoraConfig(r=3, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    model, mesh = get_peft_model(tiny_model("qwen2"), config).get_base_model(), init_mesh(cp=2)
    reference = get_peft_model(tiny_model("qwen2"), config).get_base_model()
    for layer in reference.model.layers:
        layer.self_attn.indexer.requires_grad_()
    parallelize(model, mesh)(**shard_batch(packed(DOCUMENTS), mesh)).loss.backward()
    assert_same_gradients(model, one_process(reference, DOCUMENTS, "sparse").gradients)


@on_ranks(1)
def test_an_adapter_on_an_added_indexer_is_refused():
    model = get_peft_model(tiny_model("qwen2"), LoraConfig(target_modules=["wk"])).get_base_model()
    with pytest.raises(UserError, match="part of an added indexer"):
        parallelize(model, init_mesh())


@pytest.mark.parametrize("policy", [None, BF16], ids=["own", "bf16"])
@on_ranks(2)
def test_added_indexers_are_fp32_beside_frozen_bf16_weights(policy, tmp_path):
    mesh = init_mesh(cp=2)
    export_pretrained(parallelize(tiny_model("qwen3"), mesh), tmp_path)
    model = load_pretrained(tmp_path, mesh, dtype=torch.bfloat16, lora=LoraConfig(), mp_policy=policy)
    model(**shard_batch(packed(DOCUMENTS), mesh)).loss.backward()
    gradients = [p.grad for name, p in model.named_parameters() if ".indexer." in name]
    assert {(gradient.dtype, bool(whole(gradient).any())) for gradient in gradients} == {(torch.float32, True)}
    assert model.lm_head.weight.dtype == torch.bfloat16


@on_ranks(1)
def test_the_state_survives_a_wrapper_around_forward(tmp_path):
    mesh = init_mesh()
    model = parallelize(tiny_model("llama"), mesh)
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)  # as accelerate does
    set_stage(model, "frozen")
    Checkpoints(tmp_path / "run", model, torch.optim.SGD(model.parameters())).save(1)
    export_pretrained(model, tmp_path / "model")
    expected = one_process(tiny_model("llama"), DOCUMENTS, "frozen").lm_loss
    assert_near(model(**shard_batch(packed(DOCUMENTS), mesh)).loss, expected, 0.05)
    with pytest.raises(UserError, match="already"):
        parallelize(model, mesh)
