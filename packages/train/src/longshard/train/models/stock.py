"""The parts of the stock modules that longshard uses. Both model types have them under these names."""

from typing import TYPE_CHECKING, cast

from torch import Tensor, nn
from transformers import PreTrainedConfig

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence


class Indexer(nn.Module):
    wq_b: nn.Linear
    wk: nn.Linear
    k_norm: nn.LayerNorm
    weights_proj: nn.Linear
    n_heads: int
    softmax_scale: float


class Attention(nn.Module):
    q_a_proj: nn.Linear
    q_a_layernorm: nn.Module
    q_b_proj: nn.Linear
    kv_a_proj_with_mqa: nn.Linear
    kv_a_layernorm: nn.Module
    kv_b_proj: nn.Linear
    o_proj: nn.Linear
    indexer: Indexer | None
    layer_idx: int
    num_heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    scaling: float


class Router(nn.Module):
    e_score_correction_bias: Tensor


class Experts(nn.Module):
    num_experts: int


class MoE(nn.Module):
    gate: Router
    experts: Experts
    shared_experts: nn.Module


class LoraLinear(nn.Module):
    """peft's wrapper of a projection."""

    base_layer: nn.Linear
    lora_A: nn.ModuleDict
    lora_B: nn.ModuleDict
    scaling: dict[str, float]
    merged_adapters: list[str]
    reset_lora_parameters: "Callable[[str, object], None]"


class Layer(nn.Module):
    input_layernorm: nn.Module
    self_attn: Attention
    post_attention_layernorm: nn.Module
    mlp: nn.Module


class Decoder(nn.Module):
    layers: "Sequence[Layer]"
    embed_tokens: nn.Embedding
    rotary_emb: nn.Module


class CausalLM(nn.Module):
    config: PreTrainedConfig
    model: Decoder
    lm_head: nn.Linear


def moes(model: CausalLM) -> list[MoE]:
    return [cast(MoE, layer.mlp) for layer in model.model.layers if hasattr(layer.mlp, "experts")]
