"""GLM-5. RoPE is interleaved in its indexer, and a layer without an indexer reuses the previous layer's selection."""

from dataclasses import replace

from ..attention.latent import latent_spec
from ..layers.parts import LayerParts
from ..layers.prediction import DEEPSEEK_PREDICTION
from ..rope import rotate_pairs

SPEC = replace(
    latent_spec("glm_moe_dsa", rotate_indexer=rotate_pairs),
    shared_topk_argument="prev_topk_indices",
    caches_latents=True,
    prediction=DEEPSEEK_PREDICTION,
    rms_norm_class="GlmMoeDsaRMSNorm",
    layer_parts={"GlmMoeDsaDecoderLayer": LayerParts},
)
