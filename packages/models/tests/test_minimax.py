"""MiniMax-M3's configs and folders."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from longshard.dtensor import UserError
from longshard.models import build_on_meta, extend_context, from_pretrained, read_config, require_indexers, spec_of
from longshard.models.configs.reading import load_with_transformers
from longshard.models.internal import WeightFiles, check_weights, stored_tensors
from tests.support.minimax import load_whole, release_settings, save_release


def config_of(folder, sparse=None, **text):
    (folder / "config.json").write_text(json.dumps(release_settings(sparse, **text)))
    return read_config(folder)


def test_the_sizes_are_read_from_the_releases_keys(tmp_path):
    config = config_of(tmp_path)
    sizes = spec_of(config).sizes(config)
    assert (config.model_type, config.dtype, config.name_or_path) == (
        "minimax_m3_vl_text",
        torch.float32,
        str(tmp_path),
    )
    assert (sizes.topk, sizes.block_size, sizes.local_blocks, sizes.rope, sizes.experts) == (12, 4, 1, 4, 4)


def test_the_keys_are_those_of_the_release(tmp_path):
    config = config_of(tmp_path)
    keys = {each.key for each in stored_tensors(build_on_meta(config), multimodal=spec_of(config).multimodal)}
    in_layers = [
        *("0.mlp.gate_proj.weight", "0.mlp.up_proj.weight", "0.mlp.down_proj.weight"),
        *("1.block_sparse_moe.e_score_correction_bias", "1.block_sparse_moe.gate.weight"),
        *(f"1.block_sparse_moe.experts.3.w{number}.weight" for number in (1, 2, 3)),
        *("1.block_sparse_moe.shared_experts.up_proj.weight", "1.self_attn.index_k_norm.weight"),
    ]
    assert keys >= {"language_model.lm_head.weight", *(f"language_model.model.layers.{key}" for key in in_layers)}


@pytest.mark.parametrize(
    ("sparse", "text", "message"),
    [
        ({"sparse_init_block": 1}, {}, "sparse_init_block=1"),
        ({"sparse_score_type": "lse"}, {}, "sparse_score_type='lse'"),
        ({"use_sparse_attention": False}, {}, "use_sparse_attention=False"),
        ({"sparse_num_index_heads": 1}, {}, "must equal num_key_value_heads"),
        ({"sparse_index_dim": 2}, {}, "at least the 4 channels"),
        ({"sparse_local_block": 4}, {}, "index_local_blocks must be from 0"),
        ({}, {"attention_output_gate": True}, "attention_output_gate=True"),
        ({}, {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({}, {"swiglu_beta": 0.0}, "swiglu_beta=0.0"),
        ({}, {"swiglu_limit": 0.0}, "transformers clamps"),
        ({}, {"partial_rotary_factor": 0.375}, "rotates 3 channels"),
        ({}, {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}, "they disagree"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(tmp_path, sparse, text, message):
    with pytest.raises(UserError, match=message):
        config_of(tmp_path, sparse, **text)


def test_a_kernel_from_the_hub_is_refused_for_any_part(tmp_path):
    settings = release_settings() | {"attn_implementation": {"vision_config": "someone/kernel"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="may run code from the hub"):
        read_config(tmp_path)


def test_a_model_with_only_full_layers_has_no_sparse_stage(tmp_path):
    with pytest.raises(UserError, match=r"trains as it is in stage base\.$"):
        require_indexers(config_of(tmp_path, {"sparse_attention_freq": [0, 0, 0]}), "sparse")


def test_a_stray_tensor_in_the_text_model_is_not_taken_for_another_part(tmp_path):
    file = save_release(tmp_path) / "model.safetensors"
    check_weights(model := build_on_meta(read_config(tmp_path)), WeightFiles(tmp_path))
    save_file(load_file(file) | {"language_model.model.layers.1.self_attn.index_v_proj.weight": torch.ones(2)}, file)
    with pytest.raises(UserError, match=r"Unexpected \(1\): .*index_v_proj"):
        check_weights(model, WeightFiles(tmp_path))


def test_the_text_model_that_transformers_loads_generates_as_the_whole_one(tmp_path):
    ids, text = torch.arange(30)[None], load_with_transformers(save_release(tmp_path))
    assert text.config.model_type == "minimax_m3_vl_text"
    assert torch.equal(text.generate(ids, max_new_tokens=4), load_whole(tmp_path).generate(ids, max_new_tokens=4))


@torch.no_grad()
def test_generation_takes_a_release_with_padding_in_whole_blocks(tmp_path):
    model = from_pretrained(folder := save_release(tmp_path), config=extend_context(read_config(folder), 1024))
    assert model.config.max_position_embeddings == 1024
    size, ids = model.config.index_block_size, torch.arange(40)[None]

    def last_logits(padding):
        mask = (torch.arange(40 + padding) >= padding)[None].long()
        padded = torch.nn.functional.pad(ids, (padding, 0))
        return model(padded, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0)).logits[0, -1]

    torch.testing.assert_close(last_logits(size), last_logits(0), atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match="Padding would shift"):
        last_logits(size + 1)
    model.config.index_topk = 8
    with pytest.raises(UserError, match="set index_topk_blocks"):
        last_logits(0)
