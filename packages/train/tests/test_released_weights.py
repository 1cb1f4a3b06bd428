"""DeepSeek-V4's released folders, into a sharded model and out again."""

import json

import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from longshard.dtensor import init_mesh
from longshard.storage.tensors import chunking
from longshard.train import export_adapter, export_pretrained, load_pretrained, parallelize, shard_batch, unshard
from tests.support.compare import assert_near, whole
from tests.support.hf_models import stored_weights, tiny_model
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.released_models import TINY, save_release

IDS = torch.arange(140)[None] * 7 % 257  # past one entry of the heavily compressed layer


def transformers_model(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    return model


def train_and_predict(model, mesh):
    micro = shard_batch({"input_ids": IDS, "labels": IDS}, mesh)
    model(**micro).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    micro = shard_batch({"input_ids": IDS}, mesh)
    with torch.no_grad():
        return unshard(model(**micro).logits, micro)


@on_ranks(3)
def test_a_release_is_exported_whole_under_its_own_keys(tmp_path):
    chunking._CHUNK, source, mesh = 700, tmp_path / "in", init_mesh(cp=3)
    on_first_rank(lambda: torch.save(save_release(source), tmp_path / "values"))
    export_pretrained(load_pretrained(source, mesh), tmp_path / "out", dtype=torch.bfloat16)
    if dist.get_rank() == 0:
        values, exported = torch.load(tmp_path / "values"), stored_weights(tmp_path / "out")
        torch.testing.assert_close(exported, values, rtol=0, atol=0, check_dtype=False)
        assert exported["layers.0.ffn.gate.tid2eid"].dtype == torch.int64
        assert exported["mtp.0.ffn.experts.1.w2.weight"].dtype == torch.bfloat16
        unquantized = {key: value for key, value in TINY.items() if key not in ("quantization_config", "expert_dtype")}
        assert json.loads((tmp_path / "out/config.json").read_text()) == unquantized


@on_ranks(2)
def test_transformers_computes_the_trained_models_logits(tmp_path):
    copies = {"mtp.0.emb.tok_emb.weight": "embed.weight", "mtp.0.head.weight": "head.weight"}
    add_copies = lambda stored: stored.update({key: stored[own].clone() for key, own in copies.items()})  # noqa: E731
    on_first_rank(save_release, tmp_path / "in", add_copies)
    model = load_pretrained(tmp_path / "in", mesh := init_mesh(cp=2), ep=2)
    logits, state = train_and_predict(model, mesh), {name: whole(each) for name, each in model.state_dict().items()}
    export_pretrained(model, tmp_path / "out")
    if dist.get_rank() == 0:
        exported, stored = transformers_model(tmp_path / "out"), stored_weights(tmp_path / "out")
        torch.testing.assert_close(exported.state_dict(), state, rtol=0, atol=0)
        assert_near(exported(IDS).logits, logits, 1e-4)
        assert all(torch.equal(stored[key], stored[own]) for key, own in copies.items())


@on_ranks(2)
def test_an_adapter_loads_in_peft_and_merges(tmp_path):
    on_first_rank(save_release, tmp_path / "in")
    lora = LoraConfig(r=2, init_lora_weights=False)
    model = load_pretrained(tmp_path / "in", mesh := init_mesh(cp=2), ep=2, lora=lora)
    logits = train_and_predict(model, mesh)
    export_adapter(model, tmp_path / "adapter")
    export_pretrained(model, tmp_path / "merged")
    if dist.get_rank() == 0:
        adapted = PeftModel.from_pretrained(transformers_model(tmp_path / "in"), tmp_path / "adapter")
        assert_near(adapted(IDS).logits, logits, 1e-4)
    else:
        assert_near(transformers_model(tmp_path / "merged")(IDS).logits, logits, 1e-4)


@on_ranks(1)
def test_a_release_that_transformers_has_loaded_in_bf16_runs_and_exports(tmp_path):
    on_first_rank(save_release, tmp_path / "in")
    model = parallelize(AutoModelForCausalLM.from_pretrained(tmp_path / "in"), mesh := init_mesh(cp=1))
    assert model(**shard_batch({"input_ids": IDS, "labels": IDS}, mesh)).loss.isfinite()
    state = {name: whole(each) for name, each in model.state_dict().items()}
    export_pretrained(model, tmp_path / "out")
    torch.testing.assert_close(
        transformers_model(tmp_path / "out").state_dict(), state, rtol=0, atol=0, check_dtype=False
    )
    assert "mtp.0.e_proj.weight" in stored_weights(tmp_path / "out")


@on_ranks(2)
def test_a_prediction_layer_under_another_prefix_is_carried_over(tmp_path):
    layer = {"model.mtp_layers.0.mlp.experts.down_proj": torch.arange(24.0).view(4, 3, 2)}

    def save():
        tiny_model("hy_v4").save_pretrained(tmp_path / "in")
        save_file(stored_weights(tmp_path / "in") | layer, tmp_path / "weights", {"format": "pt"})
        (tmp_path / "weights").replace(tmp_path / "in/model.safetensors")

    on_first_rank(save)
    export_pretrained(load_pretrained(tmp_path / "in", init_mesh(cp=2)), tmp_path / "out")
    if dist.get_rank() == 0:
        torch.testing.assert_close({key: stored_weights(tmp_path / "out")[key] for key in layer}, layer)
        torch.testing.assert_close(transformers_model(tmp_path / "out").state_dict(), tiny_model("hy_v4").state_dict())
