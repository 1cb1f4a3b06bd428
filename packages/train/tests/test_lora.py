"""LoRA, against stock transformers with peft."""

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
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.stages import check_stages
from tests.support.stock_models import MODEL_TYPES, packed, random_documents, tiny_model

MLPS = [f"{mlp}.{part}_proj" for mlp in ("mlp", "shared_experts") for part in ("gate", "up", "down")]
EVERY_PROJECTION = [*deepseek_v32.SPEC.lora_targets, *MLPS]


@pytest.mark.parametrize(
    ("model_type", "sizes", "options"),
    [
        (MODEL_TYPES[0], {"cp": 2}, {"ep": 4}),
        (MODEL_TYPES[1], {"cp": 2, "dp_replicate": 2}, {"ep": 2, "checkpointing": {"use_reentrant": True}}),
        (MODEL_TYPES[1], {"cp": 4}, {"refetch_keys": True}),
    ],
    ids=str,
)
@on_ranks(4)
def test_every_stage(model_type, sizes, options):
    config = LoraConfig(r=3, lora_alpha=5, target_modules=EVERY_PROJECTION, init_lora_weights=False)
    model = get_peft_model(tiny_model(model_type), config).get_base_model()
    assert "model.layers.0.self_attn.kv_b_proj.lora_A.default.weight" in model.state_dict()
    check_stages(model, init_mesh(**sizes), random_documents([29, 4, 18]), **options)


@pytest.mark.parametrize("targets", [None, EVERY_PROJECTION], ids=["attention", "every projection"])
@on_ranks(4)
def test_load_train_and_export(targets, tmp_path):
    mesh, documents = init_mesh(cp=2, dp_replicate=2), random_documents([25])
    on_first_rank(tiny_model(attention_bias=True).save_pretrained, tmp_path / "in")
    torch.manual_seed(torch.distributed.get_rank())
    config = LoraConfig(r=3, use_rslora=True, rank_pattern={"o_proj": 2}, target_modules=targets)
    model = load_pretrained(tmp_path / "in", mesh, lora=config, ep=2)
    input_ids, optimizer = documents[0]["input_ids"][None], torch.optim.SGD(model.parameters(), lr=0.3)
    micro = shard_batch({"input_ids": input_ids}, mesh)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "in")
    untrained = base(input_ids).logits
    assert_near(unshard(model(**micro).logits, micro), untrained, 1e-5)

    for _ in range(2):
        model(**shard_batch(packed(documents), mesh)).loss.backward()
        optimizer.step()
    trained = unshard(model(**micro).logits, micro)
    assert (trained - untrained).abs().max() > 0.1
    saved = {key.removeprefix("model/") for key in state.collect(model, optimizer)}
    biases = {name for name in model.state_dict() if name.endswith("e_score_correction_bias")}
    assert saved == biases | {name for name, parameter in model.named_parameters() if parameter.requires_grad}

    export_adapter(model, tmp_path / "adapter")
    export_pretrained(model, tmp_path / "merged")
    assert_near(PeftModel.from_pretrained(base, tmp_path / "adapter")(input_ids).logits, trained, 1e-5)
    with pytest.raises(ValueError, match="a folder of its own"):
        export_adapter(model, tmp_path / "merged", overwrite=True)
    export_pretrained(model, tmp_path / "adapter", overwrite=True)
    assert not list(tmp_path.glob("adapter/adapter_*"))
    merged, report = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(report.values())
    assert_near(merged(input_ids).logits, trained, 1e-5)


@pytest.mark.parametrize("policy", [None, MixedPrecisionPolicy(torch.bfloat16, torch.float32)], ids=["own", "bf16"])
@on_ranks(2)
def test_fp32_adapters_on_bf16_weights(policy, tmp_path):
    mesh, documents = init_mesh(cp=2), random_documents([25])
    on_first_rank(tiny_model().save_pretrained, tmp_path)
    model = load_pretrained(tmp_path, mesh, dtype=torch.bfloat16, lora=LoraConfig(), mp_policy=policy)
    out = model(**shard_batch(packed(documents), mesh))
    out.loss.backward()
    gradients = [p.grad for name, p in model.named_parameters() if "lora_B" in name]
    assert all(gradient.dtype == torch.float32 and whole(gradient).any() for gradient in gradients)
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
def test_adapters_from_elsewhere(tmp_path):
    mesh = init_mesh()
    tiny_model().save_pretrained(tmp_path / "in")
    model = load_pretrained(tmp_path / "in", mesh, lora=LoraConfig(init_lora_weights=False, inference_mode=True))
    adapters = [whole(p) for p in model.parameters() if p.requires_grad]
    assert adapters
    assert all(0.5 < p.abs().max() * p.shape[1] ** 0.5 <= 1 for p in adapters)
    export_adapter(model, tmp_path / "out")
    with pytest.raises(ValueError, match="is_trainable=True"):
        parallelize(PeftModel.from_pretrained(tiny_model(), tmp_path / "out").get_base_model(), mesh)

    wrapped = PeftModel.from_pretrained(
        tiny_model().bfloat16(), tmp_path / "out", is_trainable=True, autocast_adapter_dtype=False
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
        ("modules_to_save", LoraConfig(modules_to_save=["norm"])),
        ("init_lora_weights", LoraConfig(init_lora_weights="pissa")),
        ("cannot drop out", LoraConfig(lora_dropout=0.1)),
        ("wk cannot drop out", LoraConfig(lora_dropout=0.1, target_modules=["wk", "o_proj"])),
        ("lm_head cannot", LoraConfig(target_modules=["lm_head"])),
        ("experts.* cannot", LoraConfig(target_modules=["down_proj"])),
        ("not found", LoraConfig(target_modules=["q_proj"])),
        ("LoraConfig, not IA3Config", IA3Config()),
    ]:
        with pytest.raises(ValueError, match=message):
            parallelize(model, mesh, lora=config)
    assert [name for name, p in model.named_parameters() if p.requires_grad] == [*dict(tiny_model().named_parameters())]
    with pytest.raises(ValueError, match="get_base_model"):
        parallelize(get_peft_model(tiny_model(), LoraConfig(target_modules=["o_proj"])), mesh)
    with pytest.raises(ValueError, match="no adapter"):
        export_adapter(parallelize(model, mesh), "unused")
