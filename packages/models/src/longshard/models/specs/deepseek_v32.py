"""DeepSeek-V3.2. RoPE pairs the two halves of its indexer's channels, unlike those of its attention."""

from dataclasses import replace

from ..latent import latent_spec
from ..rope import rotate_halves

SPEC = replace(latent_spec("deepseek_v32", rotate_indexer=rotate_halves), rms_norm_class="DeepseekV32RMSNorm")
