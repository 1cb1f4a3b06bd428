"""LoRA, against transformers' own models with peft."""

from types import SimpleNamespace

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy
from longshard.models.specs import deepseek_v32
from longshard.train import export_adapter, export_pretrained, load_pretrained, parallelize, shard_batch, unshard
from longshard.train.checkpoints import state
from tests.support.compare import assert_near, whole
from tests.support.hf_models import LATENT_TYPES, packed, random_documents, tiny_model
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.stages import check_stages

MLPS = [f"{mlp}.{part}_proj" for mlp in ("mlp", "shared_experts") for part in ("gate", "up", "down")]
EVERY_PROJECTION = [*deepseek_v32.SPEC.lora_targets, *MLPS]


@pytest.mark.parametrize(
    ("model_type", "sizes", "options"),
    [
        (LATENT_TYPES[0], {"cp": 2}, {"ep": 4}),
        (LATENT_TYPES[1], {"cp": 2, "dp_replicate": 2}, {"ep": 2, "checkpointing": {"use_reentrant": True}}),
        (LATENT_TYPES[1], {"cp": 4}, {"refetch_keys": True}),
    ],
    ids=str,
)
@on_ranks(4)
def test_gradients_match_in_every_stage(model_type, sizes, options):
    config = LoraConfig(r=3, lora_alpha=5, target_modules=EVERY_PROJECTION, init_lora_weights=False)
    model = get_peft_model(tiny_model(model_type), config).get_base_model()
    assert "model.layers.0.self_attn.kv_b_proj.lora_A.default.weight" in model.state_dict()
    check_stages(model, init_mesh(**sizes), random_documents([29, 4, 18]), **options)


DOCUMENTS = random_documents([25])
INPUT_IDS = DOCUMENTS[0]["input_ids"][None]


@on_ranks(4)
def load_train_and_export(targets, folder):
    mesh = init_mesh(cp=2, dp_replicate=2)
    on_first_rank(tiny_model(attention_bias=True).save_pretrained, folder / "in")
    torch.manual_seed(torch.distributed.get_rank())  # the adapters must come out equal on all ranks even so
    config = LoraConfig(r=3, use_rslora=True, rank_pattern={"o_proj": 2}, target_modules=targets)
    model = load_pretrained(folder / "in", mesh, lora=config, ep=2)
    optimizer, micro = torch.optim.SGD(model.parameters(), lr=0.3), shard_batch({"input_ids": INPUT_IDS}, mesh)
    untrained = unshard(model(**micro).logits, micro).detach()
    for _ in range(2):
        model(**shard_batch(packed(DOCUMENTS), mesh)).loss.backward()
        optimizer.step()
    trained = unshard(model(**micro).logits, micro).detach()
    assert (trained - untrained).abs().max() > 0.1, "or the exports could not be told from the base model"
    export_adapter(model, folder / "adapter")
    export_pretrained(model, folder / "merged")
    results = {
        "untrained": untrained,
        "trained": trained,
        "trainable": {name for name, parameter in model.named_parameters() if parameter.requires_grad},
        "checkpointed": {key.removeprefix("model/") for key in state.collect(model, optimizer)},
    }
    torch.save(results, folder / f"rank-{mesh.get_rank()}.pt")


@pytest.fixture(scope="module", params=[None, EVERY_PROJECTION], ids=["attention", "every projection"])
def run(request, tmp_path_factory):
    """The folder of a short LoRA run, and each rank's results."""
    load_train_and_export(targets=request.param, folder=(folder := tmp_path_factory.mktemp("lora")))
    return SimpleNamespace(folder=folder, ranks=[torch.load(folder / f"rank-{rank}.pt") for rank in range(4)])


def test_a_new_adapter_changes_no_logit(run):
    expected = AutoModelForCausalLM.from_pretrained(run.folder / "in")(INPUT_IDS).logits
    for results in run.ranks:
        assert_near(results["untrained"], expected, 1e-5)


def test_a_checkpoint_holds_only_the_adapters_and_the_routing_bias(run):
    biases = {name for name in tiny_model().state_dict() if name.endswith("e_score_correction_bias")}
    for results in run.ranks:
        assert results["checkpointed"] == biases | results["trainable"]


def test_peft_loads_the_exported_adapter(run):
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(run.folder / "in"), run.folder / "adapter")
    for results in run.ranks:
        assert_near(model(INPUT_IDS).logits, results["trained"], 1e-5)


def test_transformers_loads_the_merged_export(run):
    merged, report = AutoModelForCausalLM.from_pretrained(run.folder / "merged", output_loading_info=True)
    assert not any(report.values())
    assert_near(merged(INPUT_IDS).logits, run.ranks[0]["trained"], 1e-5)


@on_ranks(2)
def test_an_adapter_and_a_model_never_share_a_folder(tmp_path):
    model = parallelize(tiny_model(num_hidden_layers=1), init_mesh(cp=2), lora=LoraConfig(r=2))
    export_adapter(model, tmp_path)
    export_pretrained(model, tmp_path, overwrite=True)
    assert not list(tmp_path.glob("adapter_*"))
    with pytest.raises(ValueError, match="a folder of its own"):
        export_adapter(model, tmp_path, overwrite=True)


@pytest.mark.parametrize("policy", [None, MixedPrecisionPolicy(torch.bfloat16, torch.float32)], ids=["own", "bf16"])
@on_ranks(2)
def test_adapters_are_fp32_beside_frozen_bf16_weights(policy, tmp_path):
    mesh, documents = init_mesh(cp=2), random_documents([25])
    on_first_rank(tiny_model().save_pretrained, tmp_path)
    model = load_pretrained(tmp_path, mesh, dtype=torch.bfloat16, lora=LoraConfig(), mp_policy=policy)
    out = model(**shard_batch(packed(documents), mesh))
    out.loss.backward()
    gradients = [p.grad for name, p in model.named_parameters() if "lora_B" in name]
    assert {(gradient.dtype, bool(whole(gradient).any())) for gradient in gradients} == {(torch.float32, True)}
    assert model.model.layers[0].self_attn.o_proj.weight.dtype == torch.bfloat16
    assert out.lm_loss.item() == pytest.approx(tiny_model()(**packed(documents)).loss.item(), rel=0.05)


@pytest.mark.parametrize("stage", ["frozen", "sparse"])
@on_ranks(2)
def test_dropout_repeats_in_a_recomputed_layer(stage):
    mesh, found = init_mesh(cp=2), []
    config = LoraConfig(lora_dropout=0.3, target_modules=["q_a_proj", "q_b_proj", "o_proj"], init_lora_weights=False)
    for checkpointed in (False, True):
        model = parallelize(tiny_model(), mesh, stage=stage, lora=config, activation_checkpointing=checkpointed)
        model(**shard_batch(packed(random_documents([25])), mesh)).loss.backward()
        found.append({name: whole(p.grad) for name, p in model.named_parameters() if p.requires_grad})
    torch.testing.assert_close(*found)


@on_ranks(1)
def test_an_adapter_added_while_loading_trains_and_has_pefts_random_initialization(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    model = load_pretrained(tmp_path, init_mesh(), lora=LoraConfig(init_lora_weights=False, inference_mode=True))
    adapters = [whole(p) for p in model.parameters() if p.requires_grad]
    assert {bool(0.5 < p.abs().max() * p.shape[1] ** 0.5 <= 1) for p in adapters} == {True}


def export_random_adapter(folder):
    export_adapter(parallelize(tiny_model(), mesh := init_mesh(), lora=LoraConfig(init_lora_weights=False)), folder)
    return mesh


@on_ranks(1)
def test_an_adapter_that_was_loaded_for_inference_is_refused(tmp_path):
    mesh = export_random_adapter(tmp_path)
    with pytest.raises(ValueError, match="is_trainable=True"):
        parallelize(PeftModel.from_pretrained(tiny_model(), tmp_path).get_base_model(), mesh)


@on_ranks(1)
def test_after_disabling_a_bf16_adapter_only_the_stages_part_trains_and_in_fp32(tmp_path):
    mesh = export_random_adapter(tmp_path)
    wrapped = PeftModel.from_pretrained(
        tiny_model().bfloat16(), tmp_path, is_trainable=True, autocast_adapter_dtype=False
    )
    model = parallelize(wrapped.get_base_model(), mesh, stage="frozen")
    micro = shard_batch(packed(random_documents([20])), mesh)
    with torch.no_grad(), wrapped.disable_adapter():
        reference = model(**micro).log_probs
    (model(**micro).log_probs - reference).sum().backward()
    trained = {("indexer" in name, p.dtype) for name, p in model.named_parameters() if p.grad is not None}
    assert trained == {(False, torch.float32)}


@on_ranks(1)
def test_what_is_refused_leaves_the_model_as_it_was():
    mesh, model = init_mesh(), tiny_model()
    for message, config in [
        ("use_dora", LoraConfig(use_dora=True)),
        ("modules_to_save names", LoraConfig(modules_to_save=["mlp.gate"])),
        ("modules_to_save names", LoraConfig(modules_to_save=["shared_experts"])),
        ("distinct ids below", LoraConfig(trainable_token_indices=[10**6])),
        ("may name only", LoraConfig(trainable_token_indices={"o_proj": [1]})),
        ("Choose one", LoraConfig(trainable_token_indices=[1], modules_to_save=["embed_tokens"])),
        ("init_lora_weights", LoraConfig(init_lora_weights="pissa")),
        ("cannot drop out", LoraConfig(lora_dropout=0.1)),
        ("wk cannot drop out", LoraConfig(lora_dropout=0.1, target_modules=["wk", "o_proj"])),
        ("lm_head cannot", LoraConfig(target_modules=["lm_head"])),
        ("not found", LoraConfig(target_modules=["q_proj"])),
        ("LoraConfig, not IA3Config", IA3Config()),
    ]:
        with pytest.raises(ValueError, match=message):
            parallelize(model, mesh, lora=config)
    assert [name for name, p in model.named_parameters() if p.requires_grad] == [*dict(tiny_model().named_parameters())]


@on_ranks(1)
def test_a_peft_model_must_be_unwrapped():
    with pytest.raises(ValueError, match="get_base_model"):
        parallelize(get_peft_model(tiny_model(), LoraConfig(target_modules=["o_proj"])), init_mesh())


@on_ranks(1)
def test_export_adapter_refuses_a_model_without_one(tmp_path):
    with pytest.raises(ValueError, match="no adapter"):
        export_adapter(parallelize(tiny_model(), init_mesh()), tmp_path)
