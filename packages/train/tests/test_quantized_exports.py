"""Exports in FP8, and in a source's own format."""

import json

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from longshard.dtensor import UserError, init_mesh
from longshard.models import from_pretrained
from longshard.models.internal import WeightFiles
from longshard.storage.tensors import chunking
from longshard.train import export_pretrained, load_pretrained, parallelize
from tests.support import hybrid_models, minimax
from tests.support.compare import relative_error, whole
from tests.support.hf_models import MINIMAX, stored_weights, tiny_dense_model, tiny_model
from tests.support.prediction import longer_model, save_with_prediction_layer
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.released_configs import save_small_release
from tests.support.released_models import TINY, save_release

WIDE = {"hidden_size": 256}
EVERYTHING = {"target_modules": ["q_b_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def as_bytes(folder):
    return {
        key: (each.dtype, each.shape, each.flatten().view(torch.uint8).tolist())
        for key, each in stored_weights(folder).items()
    }


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def values_of(folder):
    files = WeightFiles(folder)
    return {key: files.read(key, slice(0, entry.shape[0])).float() for key, entry in files.entries.items()}


def loaded(folder, kind=AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return model.state_dict()


def assert_within_rounding(found, expected):
    """E4M3 has three bits after the point. Its smallest numbers lie 2**-9 apart, where the largest is over 224."""
    for name, values in expected.items():
        bound = values.abs() / 16 * 1.001 + values.abs().max() * 2**-10 / 224
        assert ((found[name] - values).abs() <= bound).all(), name


def save_v32(folder):
    save_small_release(folder, "DeepSeek-V3.2")


@pytest.mark.parametrize(
    ("model_type", "changes", "ep"),
    [
        ("deepseek_v32", {"moe_intermediate_size": 256, "q_lora_rank": 128, "kv_lora_rank": 184}, 1),
        ("deepseek_v4", {}, 1),
        ("qwen3_moe", {"num_experts": 6, "moe_intermediate_size": 128}, 3),
        ("hy_v4", {"moe_intermediate_size": 128}, 1),
        (MINIMAX, {}, 1),
    ],
    ids=str,
)
@on_ranks(3)
def test_transformers_reads_an_fp8_export_which_is_the_same_on_any_mesh(tmp_path, model_type, changes, ep):
    chunking._CHUNK = 10_000
    build = tiny_dense_model if model_type == "qwen3_moe" else tiny_model
    expected = build(model_type, **WIDE, **changes).state_dict()
    for name, sizes, split in (("out", {"cp": 3}, ep), ("alone", {"dp_replicate": 3}, 1)):
        model = parallelize(build(model_type, **WIDE, **changes), init_mesh(**sizes), stage="base", ep=split)
        cost = export_pretrained(model, tmp_path / name, dtype="fp8")
        assert 0.02 < cost.error < 0.03
    assert as_bytes(tmp_path / "out") == as_bytes(tmp_path / "alone")
    assert_within_rounding(loaded(tmp_path / "out"), expected)
    again = load_pretrained(tmp_path / "out", model.longshard_state.mesh, stage="base")
    assert_within_rounding({name: whole(each) for name, each in again.state_dict().items()}, expected)

    stored, settings = stored_weights(tmp_path / "out"), config_of(tmp_path / "out")["quantization_config"]
    in_fp8 = {key for key, each in stored.items() if each.dtype == torch.float8_e4m3fn}
    experts = {key for key in stored if ".experts." in key and "scale" not in key}
    if model_type in ("hy_v4", MINIMAX):  # transformers loads their experts only fused, and those not from FP8
        assert experts.isdisjoint(in_fp8)
        assert "model.layers.1.mlp.experts" in settings["modules_to_not_convert"]
    else:
        assert experts < in_fp8
    assert (settings["quant_method"], settings["weight_block_size"]) == ("fp8", [128, 128])
    left = {
        key.removesuffix(".weight")
        for key in stored.keys() - in_fp8
        if key.endswith(".weight") and stored[key].ndim == 2
    }
    assert left <= set(settings["modules_to_not_convert"])
    if model_type == "deepseek_v32":  # 192 rows are no whole blocks, and servers join the two projections
        assert {f"model.layers.0.self_attn.{name}" for name in ("q_a_proj", "kv_a_proj_with_mqa")} <= left
        assert all(torch.equal(each, each.log2().round().exp2()) for key, each in stored.items() if "scale_inv" in key)


def save_fused(folder, model_type):
    whole_model = hybrid_models.load_release(hybrid_models.save_release(folder.with_name("apart"), model_type))
    whole_model.save_pretrained(folder, save_original_format=False)


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "qwen4_moe_text", "glm5_next_text"])
@on_ranks(2)
def test_a_multimodal_folders_experts_get_a_key_each(tmp_path, model_type):
    on_first_rank(save_fused, tmp_path / "in", model_type)
    model = load_pretrained(tmp_path / "in", init_mesh(), stage="base")
    export_pretrained(model, tmp_path / "out", dtype=torch.float8_e4m3fn)
    assert_within_rounding(*(loaded(tmp_path / name, AutoModelForImageTextToText) for name in ("out", "in")))
    assert "model.language_model.layers.1.mlp.experts.3.up_proj.weight_scale_inv" in stored_weights(tmp_path / "out")


@on_ranks(2)
def test_a_carried_prediction_layer_is_quantized_like_the_others(tmp_path):
    on_first_rank(save_with_prediction_layer, longer_model("deepseek_v32"), tmp_path / "in")
    export_pretrained(load_pretrained(tmp_path / "in", init_mesh()), tmp_path / "out", dtype="fp8")
    assert_within_rounding(values_of(tmp_path / "out"), values_of(tmp_path / "in"))
    assert "model.layers.2.mlp.experts.0.up_proj.weight_scale_inv" in stored_weights(tmp_path / "out")


@on_ranks(2)
def test_a_source_with_fused_experts_in_fp8_is_read_and_written_back(tmp_path):
    def save():
        tiny_model("hy_v4").save_pretrained(tmp_path / "in")
        weights = stored_weights(tmp_path / "in")
        for key in [key for key in weights if ".experts." in key]:
            weights[f"{key}_scale_inv"] = factors = 0.01 + torch.rand(4, 1, 1) / 100
            weights[key] = (weights[key] / factors).to(torch.float8_e4m3fn)
        save_file(weights, tmp_path / "in/model.safetensors")

    on_first_rank(save)
    original = tiny_model("hy_v4").model.layers[1].mlp.experts.down_proj
    for number, trainable in enumerate((True, False)):
        model = load_pretrained(tmp_path / "in", init_mesh(), trainable=trainable)
        export_pretrained(model, tmp_path / f"same-{number}", dtype="source")
        assert as_bytes(tmp_path / f"same-{number}") == as_bytes(tmp_path / "in")
        export_pretrained(model, tmp_path / f"upcast-{number}")
        assert (
            relative_error(loaded(tmp_path / f"upcast-{number}")["model.layers.1.mlp.experts.down_proj"], original)
            < 0.04
        )


@pytest.mark.parametrize("save", [save_release, save_v32])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.bfloat16, "lora": LoraConfig(r=2, **EVERYTHING)},
        {"dtype": torch.bfloat16, "trainable": False, "keep_quantized": False},
    ],
    ids=["trainable", "new adapter", "upcast"],
)
@on_ranks(3)
def test_an_unchanged_model_keeps_its_bytes(tmp_path, save, options):
    chunking._CHUNK = 700
    on_first_rank(save, tmp_path / "in")
    model = load_pretrained(tmp_path / "in", init_mesh(cp=3), **options)
    assert export_pretrained(model, tmp_path / "out", dtype="source", stochastic_rounding=True)[1:] == (0, 0, 1)
    assert as_bytes(tmp_path / "out") == as_bytes(tmp_path / "in")
    assert config_of(tmp_path / "out") == config_of(tmp_path / "in")


@on_ranks(2)
def test_fp4_experts_become_fp8_with_the_config_that_servers_expect(tmp_path):
    on_first_rank(save_release, tmp_path / "in")
    export_pretrained(load_pretrained(tmp_path / "in", init_mesh(), trainable=False), tmp_path / "out", dtype="fp8")
    assert config_of(tmp_path / "out") == TINY | {"expert_dtype": "fp8"}
    before, after = as_bytes(tmp_path / "in"), as_bytes(tmp_path / "out")
    assert after["layers.0.attn.wq_a.weight"] == before["layers.0.attn.wq_a.weight"]
    assert {dtype for key, (dtype, *_) in after.items() if key.endswith(".scale")} == {torch.float32}
    torch.testing.assert_close(loaded(tmp_path / "out"), loaded(tmp_path / "in"), rtol=0, atol=0)


def with_update(folder, mesh, size):
    torch.manual_seed(0)
    model = load_pretrained(folder, mesh, lora=LoraConfig(r=2, init_lora_weights=False, **EVERYTHING))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.detach().mul_(size)
    return model


def share_kept(folder, name):
    base, exact, found = (values_of(folder / each) for each in ("in", "exact", name))
    pairs = [(exact[key] - base[key], found[key] - base[key]) for key in base]
    return float(
        sum((update * kept).sum() for update, kept in pairs) / sum(update.square().sum() for update, _ in pairs)
    )


@on_ranks(3)
def test_a_small_update_that_is_rounded_away_is_reported_and_stochastic_rounding_keeps_it(tmp_path):
    on_first_rank(save_release, tmp_path / "in")
    model = with_update(tmp_path / "in", init_mesh(cp=3), 0.02)
    export_pretrained(model, tmp_path / "exact")
    with pytest.warns(UserWarning, match="The rest is rounded away"):
        nearest = export_pretrained(model, tmp_path / "nearest", dtype="source")
    assert nearest.update_kept == pytest.approx(share_kept(tmp_path, "nearest"), abs=1e-3)
    assert nearest.update_kept < 0.6
    assert "The rest is rounded away" in (tmp_path / "nearest/README.md").read_text()
    random = export_pretrained(model, tmp_path / "random", dtype="source", stochastic_rounding=True)
    assert random.update_kept == pytest.approx(share_kept(tmp_path, "random"), abs=1e-3)
    assert 0.9 < random.update_kept < 1.1
    before, after = as_bytes(tmp_path / "in"), as_bytes(tmp_path / "random")
    assert all(after[key] == each for key, each in before.items() if not ("wq_b" in key or ".experts." in key))


@on_ranks(3)
def test_a_large_update_gets_new_factors(tmp_path):
    on_first_rank(save_release, tmp_path / "in")
    model = with_update(tmp_path / "in", init_mesh(cp=3), 30)
    export_pretrained(model, tmp_path / "exact")
    assert export_pretrained(model, tmp_path / "out", dtype="source").update_kept > 0.95
    exact, found = loaded(tmp_path / "exact"), loaded(tmp_path / "out")
    assert_within_rounding(found, {name: each for name, each in exact.items() if ".experts." not in name})
    assert 0.05 < relative_error(*(each["model.layers.1.mlp.experts.down_proj"] for each in (found, exact))) < 0.15


@on_ranks(1)
def test_settings_that_only_the_text_config_states_are_kept(tmp_path):
    hybrid_models.save_release(tmp_path / "bf16", "qwen3_5_moe_text")
    export_pretrained(
        load_pretrained(tmp_path / "bf16", mesh := init_mesh(), stage="base"), tmp_path / "in", dtype="fp8"
    )
    config = json.loads((file := tmp_path / "in/config.json").read_text())
    config["text_config"]["quantization_config"] = stated = config.pop("quantization_config")
    file.write_text(json.dumps(config))
    export_pretrained(load_pretrained(tmp_path / "in", mesh, stage="base"), tmp_path / "out", dtype="source")
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"] == stated


@on_ranks(1)
def test_joined_projections_load_in_fp32_too(tmp_path):
    minimax.save_release(tmp_path / "in")
    export_pretrained(load_pretrained(tmp_path / "in", init_mesh()), tmp_path / "out", dtype="fp8")
    model = from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert model(torch.arange(9)[None]).logits.isfinite().all()


@on_ranks(2)
def test_refusals_leave_nothing(tmp_path):
    mesh, folder = init_mesh(), tmp_path / "out"
    odd = parallelize(tiny_dense_model("llama", hidden_size=192), mesh, stage="base")
    for options, message in (
        ({"dtype": "fp8"}, "fit none of this model's matrices"),
        ({"dtype": "source"}, "needs a source"),
        ({"dtype": "int4"}, "dtype must be"),
        ({"stochastic_rounding": True}, "stochastic_rounding needs"),
    ):
        with pytest.raises(UserError, match=message):
            export_pretrained(odd, folder, **options)
    broken = parallelize(tiny_model(**WIDE), mesh)
    broken.model.layers[0].self_attn.o_proj.weight.to_local().detach()[0, 0] = torch.inf if dist.get_rank() else 0
    with pytest.raises(UserError, match=r"o_proj\.weight is not finite"):
        export_pretrained(broken, folder, dtype="fp8")
    assert not (folder / "config.json").exists()
