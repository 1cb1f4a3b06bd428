"""Folders for serving compute what was trained, under the keys that vLLM 0.36, SGLang 1.0 and mlx-lm 0.32 read."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, MixtralConfig

from longshard.data import byte_tokenizer
from longshard.dtensor import UserError
from longshard.models import convert, from_pretrained
from longshard.models.serving import check_servable, export_for_serving, grouped, serving_report, streaming
from longshard.storage.tensors import chunking
from tests.support import minimax
from tests.support.compare import assert_near, relative_error
from tests.support.dense_models import IDS, edit_json, quantize, save_converted, save_dense
from tests.support.hf_models import MINIMAX, stored_weights, tiny_model
from tests.support.released_models import save_release

pytestmark = pytest.mark.usefixtures("no_gradients")

BLOCKS = {"topk": 12, "block_size": 4}
WIDE_BLOCKS = {"topk": 256, "block_size": 128}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 500.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SOURCES = {
    "tied llama": ("llama", {}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": False, "rms_norm_eps": 1e-5}),
    "mistral": ("mistral", {}),
    "qwen3 with yarn": ("qwen3", {"rope_parameters": YARN, "max_position_embeddings": 16}),
}
REFERENCE = "reference/logits.safetensors"


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def served(source, program="transformers", dtype=torch.float32, **options):
    export_for_serving(source, folder := source.with_name(program), program=program, dtype=dtype, **options)
    return folder


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())


def stock(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def change_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    save_file({key: change(key, tensor) for key, tensor in weights.items()}, folder / "model.safetensors")


def assert_gives_the_reference(model, folder):
    reference = load_file(folder / REFERENCE)
    assert_near(model(reference["input_ids"][None]).logits[0, -16:], reference["logits"])


def as_a_release(folder):
    """Load a folder for a server by transformers' own rules for MiniMax's release. Only its vision model is missing."""
    (copy := folder.with_name("as-a-release")).mkdir()
    weights = {f"language_model.{key.removeprefix('language_model.')}": w for key, w in stored_weights(folder).items()}
    save_file(weights, copy / "model.safetensors")
    settings = minimax.release_settings() | {"text_config": settings_of(folder)["text_config"]}
    (copy / "config.json").write_text(json.dumps(settings))
    options = {"output_loading_info": True, "trust_remote_code": False, "dtype": torch.float32}
    model, report = AutoModelForImageTextToText.from_pretrained(copy, **options)
    assert not report["unexpected_keys"]
    assert all("vision" in key or "projector" in key for key in report["missing_keys"])
    return model


@pytest.mark.parametrize("source", SOURCES)
def test_stock_transformers_runs_a_converted_model_sparsely(tmp_path, source, monkeypatch):
    sparse = save_converted(tmp_path, *SOURCES[source], **BLOCKS)
    monkeypatch.setattr(chunking, "_CHUNK", 200)  # so that a read spans the gate's rows and the up projection's
    model, trained = stock(folder := served(sparse)), from_pretrained(sparse)
    assert model.config.model_type == MINIMAX
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (source == "tied llama")
    assert_near(model(IDS).logits, expected := trained(IDS).logits, 1e-5)
    assert relative_error(stock(sparse)(IDS).logits, expected) > 0.05
    assert torch.equal(*(each.generate(IDS[:1], max_new_tokens=5, do_sample=False) for each in (model, trained)))
    assert_gives_the_reference(trained, folder)


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_bf16_loses_nothing_of_small_negative_or_zero_gains(tmp_path, model_type):
    """Stored as they are, minus 1, these gains would be wrong by up to 100%."""
    sparse = save_converted(tmp_path, model_type, {"tie_word_embeddings": False}, **BLOCKS)

    def change(key, weight):
        if key.endswith(("layernorm.weight", "model.norm.weight")):
            weight = weight * torch.tensor([1e-3, -1, 0, 1, 0.02, 3, -1e-2, 1]).repeat(4)
        elif key.endswith(("q_norm.weight", "k_norm.weight")):
            weight = (weight.abs() + 0.5) * (2.0**-7 if "q_norm" in key else 2.0**7)
        return weight.bfloat16().float()

    change_weights(sparse, change)
    change_weights(sparse / "indexer", lambda _key, weight: weight.bfloat16().float())
    folder = served(sparse, dtype=torch.bfloat16)
    assert {tensor.dtype for tensor in stored_weights(folder).values()} == {torch.bfloat16}
    expected = from_pretrained(sparse)(IDS).logits
    assert_near(stock(folder, dtype=torch.float32)(IDS).logits, expected, 2e-4)
    assert stock(folder)(IDS).logits.isfinite().all()


@pytest.mark.parametrize("program", ["vllm", "mlx"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_the_forms_for_servers_compute_the_same(tmp_path, model_type, program):
    sparse = save_converted(tmp_path, model_type, {"head_dim": 128}, **WIDE_BLOCKS)
    model = as_a_release(folder := served(sparse, program))
    assert_gives_the_reference(model, folder)
    assert_gives_the_reference(from_pretrained(sparse), folder)


def test_vllm_and_sglang_find_every_key_that_they_read_in_one_folder(tmp_path):
    sparse = save_converted(tmp_path, "llama", {"head_dim": 128, "num_hidden_layers": 1}, **WIDE_BLOCKS)
    folder, other = (served(sparse, program, check=False) for program in ("vllm", "sglang"))
    for name in ("config.json", "model.safetensors"):
        assert (folder / name).read_bytes() == (other / name).read_bytes()
    assert [file.name for file in folder.glob("*.safetensors")] == ["model.safetensors"]
    attention = "q_proj k_proj v_proj o_proj q_norm k_norm index_q_proj index_k_proj index_q_norm index_k_norm"
    in_layer = [f"self_attn.{name}" for name in attention.split()] + ["input_layernorm", "post_attention_layernorm"]
    in_layer += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    modules = ["model.embed_tokens", "model.norm", "lm_head", *(f"model.layers.0.{name}" for name in in_layer)]
    assert stored_weights(folder).keys() == {f"{module}.weight" for module in modules}

    settings = settings_of(folder)
    assert (settings["architectures"], settings["dtype"]) == (["MiniMaxM3SparseForCausalLM"], "bfloat16")
    vllm = AutoConfig.from_pretrained(folder).get_text_config()
    assert (vllm.layer_types, vllm.mlp_layer_types) == (["indexed_attention"], ["dense"])
    assert (vllm.index_block_size, vllm.index_topk_blocks, vllm.index_local_blocks) == (128, 2, 1)
    assert vllm.rope_parameters == {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1}
    sglang = {"hidden_act": "swigluoai", "use_gemma_norm": True, "qk_norm_type": "per_head", "use_qk_norm": True}
    sglang |= {"moe_layer_freq": [0], "rotary_dim": 128, "dense_intermediate_size": 40, "num_local_experts": 128}
    sglang |= {"swiglu_alpha": 1, "swiglu_limit": 1e30, "tie_word_embeddings": False}
    sparse = {"sparse_attention_freq": [1], "sparse_disable_index_value": [1], "use_sparse_attention": True}
    sparse |= {"sparse_num_index_heads": 2, "sparse_index_dim": 128, "sparse_block_size": 128, "sparse_topk_blocks": 2}
    sparse |= {"sparse_init_block": 0, "sparse_local_block": 1, "sparse_score_type": "max"}
    sglang["sparse_attention_config"] = sparse
    assert "model_type" not in settings["text_config"]  # SGLang then parses it as Mixtral's, which keeps every key
    for read in (settings, vars(MixtralConfig(**settings["text_config"]))):
        assert {key: read[key] for key in sglang} == sglang


def test_no_matrix_shrinks_for_mlx_lm_whose_quantization_would_flush_it(tmp_path):
    folder = served(save_converted(tmp_path, **BLOCKS), "mlx", check=False)
    assert settings_of(folder)["model_type"] == "minimax_m3_vl"
    assert all(key.startswith("language_model.") for key in stored_weights(folder))
    assert min(weight.abs().mean() for weight in stored_weights(folder).values() if weight.ndim == 2) > 1e-3


@pytest.mark.parametrize("source", [*SOURCES, MINIMAX])
def test_mlx_lm_gives_the_reference_logits(tmp_path, source):
    """It needs `pip install "mlx[cpu]" mlx-lm`."""
    load_model, mx = pytest.importorskip("mlx_lm.utils").load_model, pytest.importorskip("mlx.core")
    if source == MINIMAX:
        sparse = minimax.save_release(tmp_path / "release")
    else:
        sparse = save_converted(tmp_path, *SOURCES[source], **BLOCKS)
    reference = load_file((folder := served(sparse, "mlx")) / REFERENCE)
    found = load_model(folder)[0](mx.array(reference["input_ids"].numpy())[None])
    assert_near(torch.tensor(np.array(found))[0, -16:], reference["logits"])


@pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa", "deepseek_v4", "hy_v4", "axk2", MINIMAX])
def test_a_type_with_its_own_indexers_keeps_its_weights(tmp_path, model_type):
    (trained := tiny_model(model_type).eval()).save_pretrained(tmp_path / "model")
    model = stock(folder := served(tmp_path / "model"))
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)
    assert_gives_the_reference(model, folder)


def test_a_converted_latent_model_gets_one_folder_with_the_servers_keys(tmp_path):
    convert(
        quantize(save_dense(tmp_path / "dense", "deepseek_v3", tie_word_embeddings=True)), tmp_path / "sparse", topk=6
    )
    folders = [served(tmp_path / "sparse", program, torch.bfloat16) for program in ("vllm", "mlx")]
    assert settings_of(folders[0]) == settings_of(folders[1])
    assert settings_of(folders[0])["topk_method"] == "noaux_tc"
    assert "quantization_config" not in settings_of(folders[0])
    assert "lm_head.weight" in stored_weights(folders[0])
    assert "--tokenizer-mode hf" in (folders[0] / "README.md").read_text()
    assert_gives_the_reference(stock(folders[0], dtype=torch.float32), folders[0])


def test_deepseek_v4_reaches_sglang_only_with_its_releases_config(tmp_path):
    save_release(tmp_path / "release", index_head_dim=128)
    folder = served(tmp_path / "release", "sglang", torch.bfloat16, check=False)
    assert settings_of(folder)["compress_ratios"] == settings_of(tmp_path / "release")["compress_ratios"]
    assert stored_weights(folder).keys() == {
        key for key in stored_weights(tmp_path / "release") if key[-6:] != ".scale"
    }
    tiny_model("deepseek_v4", index_head_dim=128).save_pretrained(tmp_path / "saved")
    with pytest.raises(UserError, match="without compress_ratios"):
        export_for_serving(tmp_path / "saved", tmp_path / "out", program="sglang")


def test_minimaxs_release_stays_whole_for_a_gpu_server_and_is_text_alone_for_the_others(tmp_path):
    release = minimax.save_release(tmp_path / "release", shared_intermediate_size=8)
    settings = settings_of(release)
    settings["text_config"]["sparse_attention_config"]["sparse_block_size"] = 16
    edit_json(release / "config.json", **settings)
    whole = served(release, "sglang")
    torch.testing.assert_close(stored_weights(whole), stored_weights(release), rtol=0, atol=0)
    assert settings["text_config"].items() <= settings_of(whole)["text_config"].items()
    assert (whole / "preprocessor_config.json").exists()
    assert_gives_the_reference(minimax.load_whole(whole, dtype=torch.float32), whole)
    assert_gives_the_reference(stock(text := served(release)), whole)
    assert not (text / "preprocessor_config.json").exists()
    assert_gives_the_reference(as_a_release(served(release, "mlx")), whole)


def test_the_files_beside_the_weights_carry_over_and_the_cards_check_runs(tmp_path, capsys):
    sparse = save_converted(tmp_path, "llama", {"eos_token_id": 3}, **BLOCKS)
    (tokenizer := byte_tokenizer()).chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(sparse)
    (sparse / "LICENSE").write_text("Free.")
    (sparse / "README.md").write_text("---\nlicense: mit\n---\nThe source.")
    folder = served(sparse)
    for name in ("LICENSE", "tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (folder / name).read_bytes() == (sparse / name).read_bytes()
    assert not (folder / "indexer").exists()
    assert settings_of(folder)["eos_token_id"] == 3
    card = (folder / "README.md").read_text()
    assert all(part in card for part in ("license: mit", "The source.", "3 blocks of 4 keys", "never in fp16"))
    exec(re.findall(r"```python\n(.*?)```", card, re.DOTALL)[-1].replace("FOLDER", str(folder)), {})
    assert float(capsys.readouterr().out) < 1e-5


@pytest.mark.parametrize(
    ("fault", "place"),
    [("indexer.k_proj", "attention of layer 1"), ("down_proj", "MLP of layer 1"), ("lm_head", "head")],
)
def test_a_wrong_rewriting_is_never_published(tmp_path, monkeypatch, fault, place):
    scaled = grouped.scaled

    def wrongly_scaled(matrix, factor):
        return scaled(matrix, -factor if fault in matrix.key and "layers.0" not in matrix.key else factor)

    sparse = save_converted(tmp_path, "mistral", **BLOCKS)
    monkeypatch.setattr(grouped, "scaled", wrongly_scaled)
    with pytest.raises(UserError, match=f"the {place} differs"):
        served(sparse, dtype=torch.bfloat16)
    assert {path.name for path in tmp_path.iterdir()} == {"dense", "sparse"}


def test_only_one_layer_is_in_memory_and_none_of_its_other_experts(tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path / "model")
    held, read_while_running = [], streaming._read_while_running

    def watch(module, path, weights):
        read_while_running(module, path, weights)
        modules[path] = module
        module.register_forward_pre_hook(
            lambda *_: held.append(
                [path for path, each in modules.items() if not all(p.is_meta for p in each.parameters())]
            )
        )

    modules = {}
    monkeypatch.setattr(streaming, "_read_while_running", watch)
    served(tmp_path / "model")
    assert max(map(len, held)) == 1
    assert ["model.layers.2"] in held
    assert not list(modules["model.layers.2"].mlp.experts.parameters())


def blocks_config(model_type="llama", block=128, **changes):
    shape = {"head_dim": 128, "num_key_value_heads": 8, "sliding_window": None}
    config = AutoConfig.for_model(model_type, **shape | changes)
    config.update({"index_topk": 2048, "index_n_heads": 8, "index_head_dim": 128, "added_indexers": True})
    config.update({"index_block_size": block, "index_local_blocks": 1} if block else {})
    return config


EVERY = "transformers vllm sglang mlx"
REFUSALS = {
    "has no indexers": (lambda: AutoConfig.for_model("llama"), EVERY),
    "Convert with --block-size": (lambda: blocks_config(block=0), EVERY),
    "MiniMax-M3, which has no biases": (lambda: blocks_config("qwen2"), EVERY),
    "which has no biases": (lambda: blocks_config(mlp_bias=True), EVERY),
    "take a softmax": (lambda: blocks_config("qwen3_moe"), EVERY),
    "no gelu activation": (lambda: blocks_config(hidden_act="gelu"), EVERY),
    "ignore scaled RoPE": (lambda: blocks_config(rope_parameters=dict(LLAMA3)), "vllm"),
    "this model has 128, 128 and 16": (lambda: blocks_config(block=16), "vllm"),
    "128, and this|up to 256, not 64 and 128": (lambda: blocks_config(head_dim=64), "vllm sglang"),
    "blocks of (128|16, 32)": (lambda: blocks_config(block=8), "vllm sglang"),
    "RoPE": (lambda: blocks_config(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "vllm sglang mlx"),
    "RoPE|attention_factor": (
        lambda: blocks_config(rope_parameters=YARN | {"attention_factor": 2.0}),
        "vllm sglang mlx",
    ),
    "axk2 is unknown": (lambda: AutoConfig.for_model("axk2"), "vllm sglang mlx"),
    "deepseek_v4 is unknown": (lambda: AutoConfig.for_model("deepseek_v4"), "mlx"),
    "width 128, not 64": (lambda: AutoConfig.for_model("deepseek_v32", index_head_dim=64), "vllm sglang"),
    "share one": (lambda: AutoConfig.for_model("glm_moe_dsa", index_topk_freq=4), "mlx"),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_program_that_would_not_run_the_model_is_refused_with_the_reason(reason):
    config, refusing = REFUSALS[reason][0](), REFUSALS[reason][1].split()
    for program in EVERY.split():
        if program in refusing:
            with pytest.raises(UserError, match=reason):
                check_servable(config, program)
        else:
            check_servable(config, program)
    assert re.search(reason, serving_report(config))


def test_the_report_groups_the_programs():
    assert serving_report(blocks_config()).endswith(
        "transformers, vLLM, SGLang and mlx-lm will run this model sparsely."
    )
    able, unable = serving_report(blocks_config(block=16)).splitlines()
    assert "transformers, SGLang and mlx-lm will" in able
    assert unable.startswith("It will not run sparsely in vLLM: ")


def test_refusals_need_no_weights_and_leave_nothing(tmp_path):
    sparse = save_converted(tmp_path, **BLOCKS)
    (sparse / "model.safetensors").unlink()
    for options, message in [
        ({"program": "vllm"}, "It can be exported for transformers or mlx-lm"),
        ({"program": "ollama"}, "must be one of"),
        ({"program": "mlx", "dtype": torch.float16}, "not in torch.float16"),
    ]:
        with pytest.raises(UserError, match=message):
            export_for_serving(sparse, tmp_path / "out", **options)
    with pytest.raises(UserError, match="not an empty folder"):
        export_for_serving(sparse, sparse, program="mlx")
    assert {path.name for path in tmp_path.iterdir()} == {"dense", "sparse"}
