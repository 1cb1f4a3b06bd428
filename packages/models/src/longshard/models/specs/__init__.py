"""The built-in model types, one file each."""

from . import (
    axk2,
    deepseek_v4,
    deepseek_v32,
    glm_moe_dsa,
    hy_v4,
    llama,
    minimax_m3_vl_text,
    mistral,
    qwen2,
    qwen3,
    qwen3_moe,
)

BUILT_IN = (
    deepseek_v32.SPEC,
    deepseek_v4.SPEC,
    glm_moe_dsa.SPEC,
    hy_v4.SPEC,
    axk2.SPEC,
    minimax_m3_vl_text.SPEC,
    llama.SPEC,
    mistral.SPEC,
    qwen2.SPEC,
    qwen3.SPEC,
    qwen3_moe.SPEC,
)
