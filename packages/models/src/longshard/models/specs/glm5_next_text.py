"""GLM-5.3-Flash: Kimi's Delta Attention, latent attention to pools without RoPE, and DeepSeek-V4's residual streams."""

import re
from dataclasses import replace
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from typing_extensions import override

from longshard.dsa import PooledQueries, Pools
from longshard.dtensor import UserError
from longshard.kernels.backend import accumulation_dtype

from ..attention.latent import LatentAttention, check_hybrid_config, latent_sizes, latent_spec
from ..attention.linear import DECAY_PARAMETERS, DELTA_CONVOLUTIONS, DELTA_TARGETS, LINEAR, DeltaAttention, delta_sizes
from ..layers.hyper_connections import hyper_connection
from ..layers.parts import MixedStreamParts
from ..layers.paths import ModulePaths
from ..layers.prediction import DEEPSEEK_PREDICTION
from ..layers.rms_norm import gated_rms_norm
from ..multimodal import Multimodal, inside
from ..rope import unrotated
from ..sizes import Sizes

_LAYER_TYPES = (LINEAR, "indexed_attention")


class _Attention(LatentAttention):
    @override
    def index_key(self) -> Tensor:
        """Return each token's key beside the logits of its weights in the pool."""
        key = super().index_key()
        gates = nn.functional.linear(self.hidden.detach(), cast(Any, self.module.indexer).index_kpool_compress_gate)
        return torch.cat([key, gates[:, :, None]], 3)

    def pool_index(self, groups: Tensor, _positions: Tensor) -> Tensor:
        """Average each pool's keys, weighted by a softmax over its tokens, separately for each channel."""
        keys, gates = groups.chunk(2, 3)
        bias = cast(Any, self.module.indexer).index_kpool_compress_ape.to(accumulation_dtype(gates))
        return cast(Tensor, (keys * (gates + bias).softmax(2)).sum(2, keepdim=True).to(groups.dtype))

    @override
    def queries(self) -> PooledQueries:  # type: ignore[override]
        return PooledQueries(super().queries(), _pools(self.module).size)


def _pools(attention: nn.Module) -> Pools:
    return Pools(cast(Any, attention).config.index_kpool)


def _sizes(config: PreTrainedConfig) -> Sizes:
    sizes = replace(latent_sizes(config), streams=config.hc_mult, linear=delta_sizes(config))
    return sizes.without_indexers() if set(config.layer_types) == {LINEAR} else sizes


def _check_config(config: PreTrainedConfig) -> None:
    check_hybrid_config(config, _LAYER_TYPES)
    if not config.index_kpool_always_select_tail:
        raise UserError("Without index_kpool_always_select_tail, a document's first tokens have no keys. Turn it on.")
    if (config.linear_lower_bound or 0) > 0:
        raise UserError(f"linear_lower_bound is a log decay, so it cannot be {config.linear_lower_bound}.")
    pairs = zip(config.layer_types, config.indexer_types, strict=False)
    kinds = [LINEAR if layer == LINEAR else indexer for layer, indexer in pairs]
    if any(kind == "shared" and before != "full" for before, kind in pairwise([LINEAR, *kinds])):
        raise UserError(
            "transformers shares a selection only with the layer right after an indexer's. Fix indexer_types."
        )


def _stored_name(name: str) -> str:
    return re.sub(r"\.(attn|ffn)_hc\.", r".hc_\1_", name.replace(".forget_gate.", "."))


_LATENT = latent_spec("glm5_next_text", unrotated, _Attention)
_TEXT = replace(
    _LATENT,
    linear_attention=DeltaAttention,
    sizes=_sizes,
    lora_targets=(*_LATENT.lora_targets, *DELTA_TARGETS),
    check_config=_check_config,
    key_pattern=_pools,
    layer_parts={"Glm5NextTextDecoderLayer": MixedStreamParts},
    paths=ModulePaths(rotary=None, branch_starts=("attn_hc", "ffn_hc")),
    unused_mask=lambda: dict.fromkeys(_LAYER_TYPES),
    shared_topk_argument="prev_topk_indices",
    fp32_modules=(*_LATENT.fp32_modules, "attn_hc", "ffn_hc"),
    fp32_parameters=(*DECAY_PARAMETERS, "conv1d.weight"),
    rms_norm_class="Glm5NextTextRMSNorm",
    forwards={"Glm5NextTextHyperConnection": hyper_connection, "Glm5NextTextRMSNormGated": gated_rms_norm},
    split_keys=lambda _config: DELTA_CONVOLUTIONS,
    stored_name=_stored_name,
    prediction=replace(
        DEEPSEEK_PREDICTION,
        layer_settings={**DEEPSEEK_PREDICTION.layer_settings, "layer_types": "indexed_attention"},
        is_plain=True,
    ),
)
SPEC = inside(_TEXT, Multimodal(model_type="glm5_next"))
