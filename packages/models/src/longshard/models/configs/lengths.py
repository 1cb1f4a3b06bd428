"""Settings that longshard does not implement, but that change nothing up to some length."""

from collections.abc import Iterator

from transformers import PreTrainedConfig

from longshard.dtensor import UserError

from ..rope import rope_settings
from ..sizes import common_sizes


def longest_document(config: PreTrainedConfig) -> int:
    """Return the most tokens that a document may have: the model's positions, or fewer if `check_length` says so."""
    return min([common_sizes(config)["max_positions"], *(limit for _, limit in _varying_ropes(config))])


def check_length(config: PreTrainedConfig, positions: int) -> None:
    """Raise `UserError` if documents with so many positions would train differently than they run in transformers."""
    for rope_type, limit in _varying_ropes(config):
        if positions > limit:
            raise UserError(
                f"Past {limit} positions, RoPE of type {rope_type!r} picks its frequencies by the longest position "
                f"that it sees, which differs between ranks, and a document reaches {positions}. Keep documents "
                f"within {limit} positions, as --seq-len {limit} does."
            )


def _varying_ropes(config: PreTrainedConfig) -> Iterator[tuple[str, int]]:
    """Yield each type of RoPE whose frequencies depend on the length, and the positions up to which they do not."""
    for rope in rope_settings(config):
        if "dynamic" in (rope_type := str(rope["rope_type"])):
            yield rope_type, config.max_position_embeddings
        elif rope_type == "longrope":
            yield rope_type, rope["original_max_position_embeddings"]
