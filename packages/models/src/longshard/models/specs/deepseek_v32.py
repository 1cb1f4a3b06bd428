"""DeepSeek-V3.2. RoPE is half-split in its indexer, and interleaved in its attention."""

from dataclasses import replace

from ..attention.latent import latent_spec
from ..layers.parts import LayerParts
from ..layers.prediction import DEEPSEEK_PREDICTION
from ..rope import rotate_halves

SPEC = replace(
    latent_spec("deepseek_v32", rotate_indexer=rotate_halves),
    caches_latents=True,
    prediction=DEEPSEEK_PREDICTION,
    released_as="fp8",
    scale_format="ue8m0",
    rms_norm_class="DeepseekV32RMSNorm",
    layer_parts={"DeepseekV32DecoderLayer": LayerParts},
)
