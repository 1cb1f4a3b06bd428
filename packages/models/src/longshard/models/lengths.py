"""Settings that longshard does not implement, but that change nothing up to some length."""

from collections.abc import Iterator
from dataclasses import fields

from transformers import PreTrainedConfig

from longshard.dtensor import UserError

from .registry import find_spec
from .rope import rope_settings
from .sizes import common_sizes


def longest_document(config: PreTrainedConfig) -> int:
    """Return the most tokens that a document may have: the model's positions, or fewer if `check_length` says so."""
    limits = [common_sizes(config)["max_positions"], _window(config), *(limit for _, limit in _varying_ropes(config))]
    return min(limit for limit in limits if limit is not None)


def check_length(config: PreTrainedConfig, tokens: int, positions: int, *, has_gaps: bool = False) -> None:
    """Raise `UserError` if documents of this length would train differently than they run under transformers.

    Args:
        config: The model's config.
        tokens: The length of the longest document.
        positions: One more than the largest position id.
        has_gaps: Whether a mask hides a token in the middle of a document.
    """
    window = _window(config)
    if window is not None and tokens > window:
        has_switch = any(field.name == "use_sliding_window" for field in fields(config))
        setting = '"use_sliding_window": false' if has_switch else '"sliding_window": null'
        raise UserError(
            f"This model has a sliding window of {window} tokens, which longshard does not implement, and a document "
            f"has {tokens}. Keep documents within {window} tokens, as --seq-len {window} does. Or, to give the model "
            f"full attention, set {setting} in its config.json, and delete any layer_types."
        )
    if window is not None and has_gaps:
        raise UserError(
            "attention_mask hides a token in the middle of a document. transformers counts it in this model's "
            "sliding window, and longshard drops it. Take such tokens out of the batch."
        )
    for rope_type, limit in _varying_ropes(config):
        if positions > limit:
            raise UserError(
                f"Past {limit} positions, RoPE of type {rope_type!r} picks its frequencies by the longest position "
                f"that it sees, which differs between ranks, and a document reaches {positions}. Keep documents "
                f"within {limit} positions, as --seq-len {limit} does."
            )


def _window(config: PreTrainedConfig) -> int | None:
    spec = find_spec(config.model_type)
    return spec.unimplemented_window(config) if spec else None


def _varying_ropes(config: PreTrainedConfig) -> Iterator[tuple[str, int]]:
    """Yield each type of RoPE whose frequencies depend on the length, and the positions up to which they do not."""
    for rope in rope_settings(config):
        if "dynamic" in (rope_type := str(rope["rope_type"])):
            yield rope_type, config.max_position_embeddings
        elif rope_type == "longrope":
            yield rope_type, rope["original_max_position_embeddings"]
