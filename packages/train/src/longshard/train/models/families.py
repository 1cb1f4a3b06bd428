"""The model types that longshard trains, and what differs between them."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedConfig

from . import rope


@dataclass(frozen=True)
class Family:
    rotate_indexer: Callable[[Tensor, rope.Angles], Tensor]
    passes_topk_on: bool
    """Whether attention returns its top-k, for later layers that have no indexer."""


FAMILIES = {
    "deepseek_v32": Family(rope.rotate_halves, passes_topk_on=False),
    "glm_moe_dsa": Family(rope.rotate_pairs, passes_topk_on=True),
}


def family_of(config: PreTrainedConfig) -> Family:
    """Refuses a config that would be trained differently from how the stock model runs it."""
    if config.model_type not in FAMILIES:
        raise ValueError(f"longshard trains the model types {' and '.join(FAMILIES)}, not {config.model_type!r}.")
    for option in ("attention_dropout", "output_attentions", "output_hidden_states", "output_router_logits"):
        if getattr(config, option):
            raise ValueError(f"longshard does not implement {option}={getattr(config, option)}. Turn it off.")
    rope_type = str(dict(config.rope_parameters or {}).get("rope_type"))
    if "dynamic" in rope_type or rope_type == "longrope":
        raise ValueError(
            f"RoPE of type {rope_type!r} picks its frequencies by the longest position it sees, which differs between "
            'ranks. Use a type with fixed frequencies, such as "yarn".'
        )
    if config.num_key_value_heads != config.num_attention_heads:
        raise ValueError("In latent attention, num_key_value_heads must equal num_attention_heads.")
    if config.n_routed_experts < 1:
        raise ValueError("n_routed_experts must be positive, also if no layer has experts.")
    if getattr(config, "indexer_types", ["full"])[0] != "full":
        raise ValueError('The first layer has no earlier top-k to share: indexer_types must begin with "full".')
    return FAMILIES[config.model_type]
