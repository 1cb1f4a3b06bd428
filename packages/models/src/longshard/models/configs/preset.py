"""The built-in model: DeepSeek-V3.2's architecture, small enough to learn something on a CPU in minutes."""

from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase


def preset_config(tokenizer: PreTrainedTokenizerBase) -> PreTrainedConfig:
    """Return the built-in model's config, with the tokenizer's vocabulary and special tokens."""
    config: PreTrainedConfig = AutoConfig.for_model(
        "deepseek_v32",
        vocab_size=len(tokenizer),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        hidden_size=128,
        num_hidden_layers=2,
        first_k_dense_replace=1,
        intermediate_size=256,
        moe_intermediate_size=64,
        n_routed_experts=4,
        num_experts_per_tok=2,
        n_group=1,
        topk_group=1,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=64,
        kv_lora_rank=32,
        qk_nope_head_dim=16,
        qk_rope_head_dim=16,
        v_head_dim=32,
        index_n_heads=4,
        index_head_dim=32,
        index_topk=64,
        initializer_range=0.05,
    )
    return config
