"""The config.json files and folders that publishers ship, and the mistakes that users make in them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from longshard.dtensor import UserError
from longshard.models import build_on_meta, read_config, require_indexers, spec_of
from longshard.models.files.stored_tensors import check_weights, stored_tensors
from longshard.models.files.weight_files import WeightFiles
from tests.support.dense_models import SHAPES, save_converted, save_dense

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
PLAIN = {"rope_type": "default", "rope_theta": 1e6}


def config_with(folder, model_type="qwen3", **keys):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | SHAPES[model_type] | keys))
    return read_config(folder)


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_scaling": YARN, "rope_theta": 1e6},
        {"rope_parameters": YARN, "rope_theta": 1e6, "rope_scaling": None},
        {"rope_parameters": YARN | {"rope_theta": 1e6}, "rope_scaling": YARN, "rope_theta": 1e6},
        {"rope_parameters": PLAIN, "rope_scaling": YARN, "rope_theta": 1e6},
    ],
)
def test_rope_is_read_from_the_older_keys_and_the_newer_one(tmp_path, keys):
    assert config_with(tmp_path, **keys).rope_parameters == YARN | {"rope_theta": 1e6}


@pytest.mark.parametrize(
    ("keys", "dropped"),
    [
        ({"rope_parameters": PLAIN, "rope_scaling": YARN}, "rope_theta=10000.0 and drop 1000000.0"),
        ({"rope_parameters": PLAIN, "rope_theta": 5e6}, "drop 5000000.0"),
        ({"rope_parameters": YARN | {"factor": 8.0}, "rope_scaling": YARN}, "factor=4.0 and drop 8.0"),
    ],
)
def test_a_rope_setting_that_transformers_would_drop_is_refused(tmp_path, keys, dropped):
    with pytest.raises(UserError, match=dropped):
        config_with(tmp_path, **keys)


@pytest.mark.parametrize(
    ("model_type", "keys", "windows"),
    [
        ("mistral", {}, [4, 4]),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, [None, 4]),
        ("qwen2", {"use_sliding_window": False, "max_window_layers": 1}, [None, None]),
        # transformers reads neither this type's list, nor the next one's window.
        ("qwen3_moe", {"use_sliding_window": True, "layer_types": ["full_attention"] * 2}, [4, 4]),
        ("llama", {}, [None, None]),
    ],
)
def test_the_layers_have_the_windows_that_transformers_gives_them(tmp_path, model_type, keys, windows):
    config = config_with(tmp_path, model_type, sliding_window=4, **keys)
    layers = spec_of(config).layers(build_on_meta(config))
    assert [layer.pattern and layer.pattern.window for layer in layers] == windows


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rope_scaling": {"type": "yran", "factor": 2.0}}, "yran"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"hidden_act": "swish2"}, "swish2"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"pad_token_id": 61}, "Padding_idx"),
    ],
)
def test_a_value_that_transformers_does_not_check_is_a_user_error(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        build_on_meta(config_with(tmp_path, **keys))


@pytest.mark.parametrize("text", ["{", "[]", "{}"])
@pytest.mark.parametrize("file", ["config.json", "model.safetensors.index.json"])
def test_a_damaged_file_is_named(tmp_path, file, text):
    (save_dense(tmp_path, shard_size="20KB") / file).write_text(text)
    with pytest.raises(UserError, match=file):
        read_config(tmp_path), WeightFiles(tmp_path)


def test_a_tied_weight_may_be_stored_under_the_heads_name(tmp_path):
    weights = load_file(file := save_dense(tmp_path) / "model.safetensors")
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, file, {"format": "pt"})
    model, files = AutoModelForCausalLM.from_pretrained(tmp_path), WeightFiles(tmp_path)
    check_weights(model, files)
    torch.testing.assert_close({each.key: each.tensor for each in stored_tensors(model, files.entries)}, weights)


def test_a_tied_head_that_differs_from_the_embedding_is_refused(tmp_path):
    weights = load_file(file := save_dense(tmp_path) / "model.safetensors")
    save_file(weights | {"lm_head.weight": -weights["model.embed_tokens.weight"]}, file)
    with pytest.raises(UserError, match="tie_word_embeddings"):
        check_weights(build_on_meta(read_config(tmp_path)), WeightFiles(tmp_path))


def test_an_adapters_folder_is_refused_as_a_model(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match="--merge"):
        read_config(tmp_path)


def test_an_adapter_beside_the_weights_is_refused(tmp_path):
    (save_dense(tmp_path) / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match="adapter beside the model"):
        check_weights(build_on_meta(read_config(tmp_path)), WeightFiles(tmp_path))


def test_a_converted_model_that_transformers_has_loaded_is_not_sent_to_convert_again(tmp_path):
    config = AutoModelForCausalLM.from_pretrained(save_converted(tmp_path)).config
    with pytest.raises(UserError, match="does not read its indexer/ folder"):
        require_indexers(config, "sparse")
