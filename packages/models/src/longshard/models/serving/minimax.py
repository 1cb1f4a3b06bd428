"""MiniMax-M3's text model, in each program's form.

| Program | `config.json` | Keys |
|---|---|---|
| transformers | Flat, in its own spelling | Those of `state_dict()` |
| vLLM, SGLang | The release's spelling, in `text_config` and again beside it | The release's, without their prefix |
| mlx-lm | The release's spelling, in `text_config` | The release's |

vLLM and SGLang get a multimodal model whole. The others get its text model.
"""

import copy
import json
from pathlib import Path
from typing import cast

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from typing_extensions import override

from longshard.storage import model_files

from ..exporting import write_config
from ..exporting.json_files import Settings, read_json, write_json
from ..files.stored_tensors import StoredTensor, stored_tensors
from ..files.weight_files import WeightFiles
from ..multimodal import TEXT_CONFIG, Multimodal, TextModelSpec
from ..registry import spec_of
from .target import GPU_SERVERS, Target

_SGLANG_BLOCKS = (16, 32, 64, 128)
_PLAIN_YARN = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "beta_fast", "beta_slow"}
_PLAIN_YARN |= {"original_max_position_embeddings"}
"""The settings of YaRN that all the programs read alike."""

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_SPELLED_ALIKE = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("intermediate_size", "dense_intermediate_size", "shared_intermediate_size", "swiglu_alpha", "swiglu_limit"),
    *("num_local_experts", "num_experts_per_tok", "routed_scaling_factor", "rms_norm_eps", "tie_word_embeddings"),
    *TOKEN_IDS,
)


class MiniMax(Target):
    """A `minimax_m3_vl_text` model."""

    @override
    def stock_config(self) -> PreTrainedConfig:
        config = copy.deepcopy(self.config)
        config.tie_word_embeddings = self._keeps_tie
        return config

    @override
    def obstacle(self) -> str | None:
        if self.program == "transformers":
            return None
        config = self.stock_config()
        head, index_head, block = config.head_dim, config.index_head_dim, config.index_block_size
        rope = {key: value for key, value in (config.rope_parameters or {}).items() if value is not None}
        shared = config.shared_intermediate_size if self.sizes.experts else config.intermediate_size
        if self.program in GPU_SERVERS and shared != config.intermediate_size:
            return "the shared expert must be as wide as the routed ones"
        if self.program == "vllm":
            if (head, index_head, block) != (128, 128, 128):
                return (
                    "it needs heads, indexer heads and blocks of 128, and this model has "
                    f"{head}, {index_head} and {block}"
                )
            if rope["rope_type"] != "default":
                return f"some releases silently ignore scaled RoPE in this type, and the model has {rope['rope_type']}"
        if self.program == "sglang":
            if block not in _SGLANG_BLOCKS:
                return f"it needs blocks of 16, 32, 64 or 128 keys, not {block}"
            if head != index_head or head > 256:
                return f"it needs heads and indexer heads of one width up to 256, not {head} and {index_head}"
        if rope["rope_type"] not in ("default", "linear", "llama3", "yarn"):
            return f"RoPE of the type {rope['rope_type']} is computed otherwise there"
        if rope["rope_type"] == "yarn" and (unread := rope.keys() - _PLAIN_YARN):
            return f"YaRN's {min(unread)} is read otherwise there"
        return None

    @override
    def layout(self, stock: PreTrainedModel, multimodal: Multimodal | None) -> list[StoredTensor]:
        if self.program == "transformers":
            return stored_tensors(stock)
        released = stored_tensors(stock, multimodal=cast(TextModelSpec, spec_of(stock.config)).multimodal)
        if self.program == "mlx" or self._stays_multimodal(multimodal):
            return released
        return [stored._replace(key=stored.key.removeprefix("language_model.")) for stored in released]

    @override
    def carried(self, source: WeightFiles) -> list[str]:
        return [key for key in source.entries if self._stays_multimodal(source.multimodal) and source.is_carried(key)]

    @override
    def write_config(self, stock: PreTrainedModel, source: WeightFiles, folder: Path, dtype: torch.dtype) -> None:
        config, file = stock.config, folder / model_files.CONFIG
        # The servers' kernels take only 16 bits. If the config said fp32, SGLang would choose fp16.
        dtype = torch.bfloat16 if self.program in GPU_SERVERS else dtype
        stated_dtype = {"dtype": str(dtype).removeprefix("torch.")}
        text = _as_released(config) | stated_dtype
        if self.program == "transformers":
            settings = json.loads(config.to_json_string()) | stated_dtype | {"architectures": [type(stock).__name__]}
            # Each release of transformers has its own names for the layers' types, and all read the release's keys.
            del settings["layer_types"]
            settings.pop("auto_map", None)
            settings["sparse_attention_config"] = text["sparse_attention_config"]
        elif self.program == "mlx":
            settings = {"model_type": "minimax_m3_vl", TEXT_CONFIG: text} | {key: text[key] for key in TOKEN_IDS}
        elif self._stays_multimodal(source.multimodal):
            write_config(stock, folder, source.folder, dtype, bool(self.carried(source)), is_multimodal=True)
            settings = read_json(file) | {"architectures": ["MiniMaxM3SparseForConditionalGeneration"]}
            given = settings[TEXT_CONFIG]
            settings[TEXT_CONFIG] = {
                key: given[key] for key in given if key not in ("model_type", "layer_types")
            } | text
        else:  # SGLang's model reads the outer config, and its scheduler and vLLM the inner one
            outer = {"model_type": "minimax_m3_vl", "architectures": ["MiniMaxM3SparseForCausalLM"]}
            settings = outer | text | {TEXT_CONFIG: text}
        write_json(file, settings)

    @property
    def _keeps_tie(self) -> bool:
        """Whether the head stays tied. vLLM and SGLang never tie this type's."""
        return bool(self.config.tie_word_embeddings) and self.program not in GPU_SERVERS

    def _stays_multimodal(self, multimodal: Multimodal | None) -> bool:
        return multimodal is not None and self.program in GPU_SERVERS


def _as_released(config: PreTrainedConfig) -> Settings:
    """Spell a config as MiniMax's release does, with every option that transformers fixes in its code.

    It has no `model_type`, or SGLang would parse it with transformers' class, which drops keys that SGLang needs.
    """
    sizes, rope = spec_of(config).sizes(config), dict(config.rope_parameters or {})
    is_indexed = [int(kind != "full_attention") for kind in config.layer_types]
    return {key: getattr(config, key) for key in _SPELLED_ALIKE} | {
        "max_position_embeddings": sizes.max_positions,
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "rotary_dim": sizes.rope,
        "partial_rotary_factor": sizes.rope / config.head_dim,
        "hidden_act": "swigluoai",
        "swiglu_beta": 1.0,
        "use_gemma_norm": True,
        "use_qk_norm": True,
        "qk_norm_type": "per_head",
        "attention_output_gate": False,
        "moe_layer_freq": [int(kind == "sparse") for kind in config.mlp_layer_types],
        "n_shared_experts": 1,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "sparse_attention_config": {
            "use_sparse_attention": True,
            "sparse_attention_freq": is_indexed,
            "sparse_disable_index_value": is_indexed,
            "sparse_num_index_heads": sizes.index_heads,
            "sparse_index_dim": sizes.index_dim,
            "sparse_block_size": sizes.block_size,
            "sparse_topk_blocks": sizes.topk // sizes.block_size,
            "sparse_local_block": sizes.local_blocks,
            "sparse_init_block": 0,
            "sparse_score_type": "max",
        },
    }
