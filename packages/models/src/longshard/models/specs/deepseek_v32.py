"""DeepSeek-V3.2. RoPE is half-split in its indexer, and interleaved in its attention."""

from dataclasses import replace

from ..latent import latent_spec
from ..rope import rotate_halves

SPEC = replace(
    latent_spec("deepseek_v32", rotate_indexer=rotate_halves), caches_latents=True, rms_norm_class="DeepseekV32RMSNorm"
)
