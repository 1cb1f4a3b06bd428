"""What vLLM, SGLang and mlx-lm need to find in a `deepseek_v32` or `glm_moe_dsa` folder.

transformers fixes in its code what those programs read from `config.json`. Where a key is missing they fail, or take a
default that computes something else: vLLM routes by softmax, and rotates GLM's indexer as if it were DeepSeek's.
"""

from dataclasses import fields
from typing import Any

from transformers import PreTrainedConfig

from ..attention.indexer import has_added_indexers

ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
"""How transformers routes in both types, and in the dense types that are converted to them."""

_DEEPSEEK, _GLM = "deepseek_v32", "glm_moe_dsa"
_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")
_DERIVED = ("layer_types", "indexer_types")
"""Each release of transformers has its own names for the first. Every program derives the second in the same way."""


def stated_for_servers(settings: dict[str, Any], config: PreTrainedConfig) -> dict[str, Any]:
    """Complete the content of a `config.json`, so that no program needs a default. Other types stay as they are.

    Args:
        settings: The file's content so far.
        config: What transformers makes of it.
    """
    if config.model_type not in (_DEEPSEEK, _GLM):
        return settings
    own = {field.name for field in fields(config)} - {field.name for field in fields(PreTrainedConfig)}
    resolved = {key: value for key, value in config.to_dict().items() if key in own and key not in _DERIVED}
    stated = {key: value for key, value in (settings | resolved).items() if key not in _ROPE_KEYS}
    rotation = {"rope_interleave": True, "indexer_rope_interleave": config.model_type == _GLM}
    return stated | ROUTING | rotation | _rope(config) | _layers_with_experts(config.mlp_layer_types)


def stores_head_twice(config: PreTrainedConfig) -> bool:
    """Whether a converted model's tied head is stored under its own name too. vLLM and mlx-lm never tie these types."""
    return config.model_type in (_DEEPSEEK, _GLM) and has_added_indexers(config) and config.tie_word_embeddings


def _rope(config: PreTrainedConfig) -> dict[str, Any]:
    """Spell RoPE as the type's releases do, which is all that mlx-lm reads. A second spelling could go stale."""
    rope = dict(config.rope_parameters or {})
    if config.model_type == _GLM:
        return {"rope_parameters": rope}
    return {"rope_theta": rope.pop("rope_theta"), "rope_scaling": None if rope["rope_type"] == "default" else rope}


def _layers_with_experts(kinds: list[str]) -> dict[str, int]:
    """Express `mlp_layer_types` as a first layer and a period. If none fits, a server misses weights and stops."""
    sparse, layers = [number for number, kind in enumerate(kinds) if kind == "sparse"], len(kinds)
    first = min(sparse, default=layers)
    periods = (each for each in range(1, layers + 1) if sparse == [n for n in range(first, layers) if n % each == 0])
    return {"first_k_dense_replace": first, "moe_layer_freq": next(periods, 1)}
