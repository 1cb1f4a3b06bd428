"""The types in transformers that have an indexer but that longshard cannot train, and what it lacks for each."""

from collections.abc import Container

from transformers import PreTrainedConfig

from longshard.dtensor import UserError

LACKING = {
    "dots3_note": "latent attention in a sliding window, with heads and latents of another size than the other layers'",
    "kolibri1_1": "a two-stage indexer whose candidates the layers share, and keys and values shared between layers",
    "mistral_large4": "keys and values shared between layers, and queries that are scaled by their position",
}
"""What longshard lacks, by model type. The type of a multimodal model's text model is this name with `_text` added."""


def refuse_known_type(config: PreTrainedConfig, trained_types: Container[str]) -> None:
    """For a config without a spec, raise `UserError` if the reason is more specific than an unknown type."""
    outer, inner = config.model_type, getattr(getattr(config, "text_config", None), "model_type", "")
    for model_type in (outer, inner):
        if lacking := LACKING.get(model_type.removesuffix("_text")):
            raise UserError(f"A {outer} model has indexers, but cannot be trained. longshard lacks {lacking}.")
    if inner in trained_types:
        raise UserError(
            f"A {outer} model holds a {inner} text model beside other parts, which longshard cannot load or train. "
            f"Save the text model and its head as a {inner} folder, and train that."
        )
