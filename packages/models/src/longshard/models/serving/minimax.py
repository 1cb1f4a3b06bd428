"""MiniMax-M3's text model, in each program's form."""

from transformers import PreTrainedConfig

from .target import Target

_SGLANG_BLOCKS = (16, 32, 64, 128)
_PLAIN_YARN = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "beta_fast", "beta_slow"}
_PLAIN_YARN |= {"original_max_position_embeddings"}
"""The settings of YaRN that all the programs read alike."""


class MiniMax(Target):
    """A `minimax_m3_vl_text` model."""

    def stock_config(self) -> PreTrainedConfig:
        """Return the config with which transformers builds the served model."""
        return self.config

    def obstacle(self) -> str | None:
        """Refuse the sizes and the kinds of RoPE that the program's code for this type does not take."""
        if self.program == "transformers":
            return None
        config = self.stock_config()
        head, index_head, block = config.head_dim, config.index_head_dim, config.index_block_size
        rope = {key: value for key, value in (config.rope_parameters or {}).items() if value is not None}
        if self.program == "vllm":
            if (head, index_head, block) != (128, 128, 128):
                return (
                    "it needs heads, indexer heads and blocks of 128, and this model has "
                    f"{head}, {index_head} and {block}"
                )
            if rope["rope_type"] != "default":
                return f"some releases silently ignore scaled RoPE in this type, and the model has {rope['rope_type']}"
        if self.program == "sglang":
            if block not in _SGLANG_BLOCKS:
                return f"it needs blocks of 16, 32, 64 or 128 keys, not {block}"
            if head != index_head or head > 256:
                return f"it needs heads and indexer heads of one width up to 256, not {head} and {index_head}"
        if rope["rope_type"] not in ("default", "linear", "llama3", "yarn"):
            return f"RoPE of the type {rope['rope_type']} is computed otherwise there"
        if rope["rope_type"] == "yarn" and (unread := rope.keys() - _PLAIN_YARN):
            return f"YaRN's {min(unread)} is read otherwise there"
        return None
