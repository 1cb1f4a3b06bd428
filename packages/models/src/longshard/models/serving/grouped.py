"""Rewrite a grouped-query model that selects blocks as MiniMax-M3's text model, exactly."""

from transformers import MiniMaxM3VLTextConfig, PreTrainedConfig

from .minimax import MiniMax

_EXACT_TYPES = ("llama", "mistral", "qwen3")
_LACKING = {"qwen2": "biases", "qwen3_moe": "routers that take a softmax"}


class GroupedAsMiniMax(MiniMax):
    """A Llama, Mistral or Qwen3 that `convert` has given block indexers."""

    def stock_config(self) -> PreTrainedConfig:
        """Describe the model as a MiniMax-M3 with dense MLPs, whose activation is SiLU and never clamps."""
        config, sizes = self.config, self.sizes
        return MiniMaxM3VLTextConfig(
            head_dim=sizes.query // sizes.heads,
            rope_parameters=dict(config.rope_parameters or {}) | {"partial_rotary_factor": 1.0},
            index_head_dim=sizes.index_dim,
            index_block_size=config.index_block_size,
        )

    def obstacle(self) -> str | None:
        """Refuse what MiniMax-M3 cannot express, and then what the program cannot run of that type."""
        config = self.config
        lacking = _LACKING.get(config.model_type)
        if getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False):
            lacking = "biases"
        if lacking:
            return f"the only stock type that selects blocks is MiniMax-M3, which has no {lacking}"
        if config.model_type not in _EXACT_TYPES:
            return f"no stock sparse type is known to compute what {config.model_type} does"
        if config.hidden_act not in ("silu", "swish"):
            return f"the only stock type that selects blocks is MiniMax-M3, which has no {config.hidden_act} activation"
        if not getattr(config, "index_block_size", 0):
            return "no stock type selects single tokens for grouped queries. Convert with --block-size instead"
        return super().obstacle()
