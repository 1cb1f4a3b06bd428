"""A config.json can name kernels, which transformers downloads and runs whatever `trust_remote_code` says."""

from transformers import PreTrainedConfig

_BUILT_IN = (None, "eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm")


def refuse_hub_kernels(config: PreTrainedConfig) -> None:
    """Call it before a model is built from a config that was read from a folder or from the hub."""
    for option in ("attn_implementation", "experts_implementation"):
        if (name := getattr(config, f"_{option}")) not in _BUILT_IN:
            raise ValueError(f"{option}={name!r} may run code from the hub. Take it out of the model's config.json.")
