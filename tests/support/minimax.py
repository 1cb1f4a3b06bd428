"""A tiny MiniMax-M3 in the form of its release, with the same keys in its config and among its weights."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from longshard.data import byte_tokenizer

_SPARSE = {
    "use_sparse_attention": True,
    "sparse_index_dim": 8,
    "sparse_num_index_heads": 2,
    "sparse_topk_blocks": 3,
    "sparse_block_size": 4,
    "sparse_disable_index_value": [0, 1, 1],
    "sparse_score_type": "max",
    "sparse_init_block": 0,
    "sparse_local_block": 1,
    "sparse_attention_freq": [0, 1, 1],
}
_TEXT = {
    "hidden_size": 24,
    "intermediate_size": 8,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 272,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-06,
    "use_gemma_norm": True,
    "attention_output_gate": False,
    "rope_theta": 5000000,
    "rotary_dim": 4,
    "partial_rotary_factor": 0.5,
    "hidden_act": "swigluoai",
    "use_qk_norm": True,
    "tie_word_embeddings": False,
    "dense_intermediate_size": 40,
    "shared_intermediate_size": 16,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "moe_layer_freq": [0, 1, 1],
    "qk_norm_type": "per_head",
    "num_mtp_modules": 7,
    "num_nextn_predict_layers": 1,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "routed_scaling_factor": 2.0,
    "sparse_attention_config": _SPARSE,
    "architectures": ["MiniMaxM3SparseForCausalLM"],
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
}
_VISION = {"hidden_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16}
_VISION |= {"patch_size": 2, "rope_theta": 10000.0, "model_type": "clip_vision_model"}
CODE = ("configuration_minimax_m3_vl.py", "image_processor.py")
PREDICTION_KEY = "language_model.model.mtp.layers.0.eh_proj.weight"


def release_settings(sparse=None, **text):
    """The content of `config.json`, with changes to the text model's settings."""
    return {
        "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
        "auto_map": {"AutoConfig": "configuration_minimax_m3_vl.MiniMaxM3VLConfig"},
        "model_type": "minimax_m3_vl",
        "text_config": copy.deepcopy(_TEXT | text | {"sparse_attention_config": _SPARSE | (sparse or {})}),
        "vision_config": dict(_VISION),
        "image_token_index": 270,
        "video_token_index": 271,
        "torch_dtype": "float32",
        "transformers_version": "4.52.4",
        "projector_hidden_size": 16,
    }


def save_release(folder, *, save_original_format=True, **text):
    """transformers writes the weights, so their names owe nothing to longshard. Returns the folder."""
    settings = release_settings(**text)
    torch.manual_seed(1)
    config = AutoConfig.for_model(**copy.deepcopy(settings))
    model = AutoModelForImageTextToText.from_config(config, trust_remote_code=False)
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(folder, save_original_format=save_original_format)
    weights = load_file(folder / "model.safetensors") | {PREDICTION_KEY: torch.randn(24, 48)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    byte_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(settings))
    processor = {"patch_size": 2, "auto_map": {"AutoImageProcessor": "image_processor.Processor"}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    for name in CODE:
        (folder / name).write_text("raise SystemExit('This must never run.')\n")
    return folder


def load_whole(folder, **options):
    """Load a folder with transformers as the multimodal model, and assert that every weight has found its place."""
    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, output_loading_info=True, trust_remote_code=False, **options
    )
    assert not any(report.values()), report
    return model
