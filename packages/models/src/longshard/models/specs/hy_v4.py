"""Hy4: GLM-5's attention with sinks and an output gate. Its hyper-connections work on each token separately."""

from dataclasses import replace
from typing import cast

from torch import Tensor
from transformers import PreTrainedConfig

from longshard.dsa import LatentQueries
from longshard.dtensor import UserError

from ..attention.latent import LatentAttention, QueryProjections, latent_sizes, latent_spec
from ..layers.hyper_connections import hyper_head, independent_hyper_connection
from ..layers.parts import IndependentStreamParts
from ..layers.paths import ModulePaths
from ..layers.prediction import DEEPSEEK_PREDICTION, stored_under
from ..rope import Angles, rotate_pairs
from ..sizes import Sizes

_ON_DISK = {
    ".attn_hc.": ".hc_attn_layer.hc_pre.hc_",
    ".ffn_hc.": ".hc_mlp_layer.hc_pre.hc_",
    ".hc_head.hc_": ".hc_head.hc_head_",
    ".self_attn.gate_proj.": ".self_attn.linear_gate.",
    ".self_attn.sinks": ".self_attn.learnable_sink_param",
}


class _Attention(LatentAttention):
    def project_queries(self) -> QueryProjections:
        gate = self.module.get_submodule("gate_proj")(self.hidden).unflatten(2, (self.module.num_heads, -1))
        return super().project_queries()._replace(gate=gate)

    def queries(self) -> LatentQueries:
        return super().queries()._replace(sinks=cast(Tensor, self.module.sinks))


def _rotate_indexer(tensor: Tensor, angles: Angles) -> Tensor:
    """Apply RoPE to the last channels. They are moved to the front first, which changes no dot product."""
    return rotate_pairs(tensor.roll(angles[0].shape[-1], -1), angles)


def _sizes(config: PreTrainedConfig) -> Sizes:
    return replace(latent_sizes(config), sinks=True, streams=config.hc_mult)


def _check_config(config: PreTrainedConfig) -> None:
    _LATENT.check_config(config)
    if config.hc_mult < 1:
        raise UserError(f"hc_mult counts the residual streams, and must be positive, not {config.hc_mult}.")
    if config.swiglu_limit <= 0:
        raise UserError(
            f"swiglu_limit={config.swiglu_limit} asks for no clamp, but transformers clamps to it, which makes the "
            "routed experts constant. Set it to a large number, such as 1e4."
        )


def _stored_name(name: str) -> str:
    for in_memory, on_disk in _ON_DISK.items():
        name = name.replace(in_memory, on_disk)
    return name


_LATENT = latent_spec("hy_v4", _rotate_indexer, _Attention)
SPEC = replace(
    _LATENT,
    sizes=_sizes,
    lora_targets=(*_LATENT.lora_targets, "self_attn.gate_proj"),
    check_config=_check_config,
    paths=ModulePaths(branch_starts=("attn_hc", "ffn_hc")),
    layer_parts={"HYV4DecoderLayer": IndependentStreamParts},
    shared_topk_argument="prev_topk_indices",
    caches_latents=True,
    fp32_modules=(*_LATENT.fp32_modules, "indexer.k_norm", "attn_hc", "ffn_hc", "hc_head", "lm_head"),
    fp32_parameters=("sinks",),
    rms_norm_class="HYV4RMSNorm",
    forwards={"HYV4HyperConnection": independent_hyper_connection, "HYV4HyperHead": hyper_head},
    stores_experts_fused=True,
    stored_name=_stored_name,
    prediction_prefixes=("model.mtp_layers.",),
    prediction=replace(
        DEEPSEEK_PREDICTION, stored_prefixes=stored_under("model.mtp_layers.0.", norm="final_layernorm."), is_plain=True
    ),
)
