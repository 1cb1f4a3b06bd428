"""The checks of a config's attention that several types share."""

from collections.abc import Iterable

from transformers import PreTrainedConfig

from longshard.dtensor import UserError

from ..rope import rotated_channels


def check_layer_types(stated: Iterable[str], known: Iterable[str]) -> None:
    """Refuse a config's `layer_types` if it has a kind of layer that is not known."""
    if unknown := set(stated) - set(known):
        raise UserError(f"longshard does not implement this model's {min(unknown)} layers. Check its layer_types.")


def check_shared_heads(config: PreTrainedConfig, shared: str, heads: str) -> None:
    """Refuse heads that do not form equal groups. `shared` and `heads` name the settings that count them."""
    if getattr(config, shared) < 1 or getattr(config, heads) % getattr(config, shared):
        raise UserError(f"{shared} must divide {heads}.")


def check_rotated_channels(config: PreTrainedConfig) -> None:
    """Refuse a `partial_rotary_factor` that does not give whole pairs of a head's channels."""
    if not 0 < (rope := rotated_channels(config)) <= config.head_dim or rope % 2:
        raise UserError(f"RoPE rotates {rope} channels. partial_rotary_factor must give an even share of head_dim.")
