"""A.X-K2: DeepSeek-V3.2 with a gate on attention's output. Its gated norms run transformers' own code."""

from dataclasses import replace

import torch

from ..attention.latent import LatentAttention, QueryProjections, latent_spec
from ..layers.parts import LayerParts
from ..rope import rotate_halves


class _Attention(LatentAttention):
    def project_queries(self) -> QueryProjections:
        """One projection makes each head's query and gate, from the query latent after and before its norm."""
        module = self.module
        raw = module.q_a_proj(self.hidden)
        latent = module.q_a_layernorm(raw)
        joined = module.get_submodule("q_gate_proj")(torch.cat([latent, raw], -1)).unflatten(2, (module.num_heads, -1))
        heads, gate = joined.split([module.qk_nope_head_dim + module.qk_rope_head_dim, module.v_head_dim], -1)
        return QueryProjections(latent, heads, gate)


def _stored_name(name: str) -> str:
    return name.replace(".q_gate_proj.", ".q_b_proj.").replace(".mlp.fc1.", ".W_down.").replace(".mlp.fc2.", ".W_up.")


SPEC = replace(
    latent_spec("axk2", rotate_halves, _Attention),
    lora_targets=("q_a_proj", "q_gate_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "wq_b", "wk", "weights_proj"),
    caches_latents=True,
    rms_norm_class="AXK2RMSNorm",
    layer_parts={"AXK2DecoderLayer": LayerParts},
    stored_name=_stored_name,
)
