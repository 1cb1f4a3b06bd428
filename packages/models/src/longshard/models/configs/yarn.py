"""Extend a model's context with YaRN (Peng et al., 2023).

Only the config changes. transformers computes the frequencies and the attention's scale from it, and training takes
both from transformers' modules, so an export with this config computes what was trained.
"""

import copy
from typing import Any

from transformers import PreTrainedConfig

from longshard.dtensor import UserError

from ..registry import spec_of
from ..rope import rope_settings

_DISTANT_LAYERS = "compress"
"""DeepSeek-V4's key in `rope_parameters` for the layers with compressed entries. The others see only a short window."""


def extend_context(config: PreTrainedConfig, positions: int, *, original: int | None = None) -> PreTrainedConfig:
    """Make a config whose RoPE reaches `positions` tokens through YaRN.

    YaRN's factor becomes `positions` divided by `original`. A model that has YaRN already keeps its other settings,
    and without `original` its factor never shrinks. Build or load the model with the result: a model that exists has
    computed its frequencies already.

    Args:
        config: The config of a model that longshard trains. It is not changed.
        positions: The new `max_position_embeddings`. With exactly as many and no `original`, nothing changes.
        original: The length that the model was pretrained on. The default is that of its YaRN, or else its
            `max_position_embeddings`. Qwen3's makers count from 32,768, although its config says 40,960.

    Returns:
        A changed copy of `config`.

    Raises:
        UserError: If the model has more positions already, or fewer than `original`, or its RoPE is scaled in another
            way, such as `llama3`.
    """
    sizes, stated = spec_of(config).sizes(config), config.max_position_embeddings
    if spec_of(config).paths.rotary is None:
        raise UserError(f"A {config.model_type} model has no RoPE to extend. Raise max_position_embeddings instead.")
    if type(positions) is not int:
        raise UserError(f"The extended context must be an integer number of positions, not {positions!r}.")
    if original is not None and (type(original) is not int or not 0 < original <= stated):
        raise UserError(f"The original context must be from 1 to the model's {stated} positions, not {original!r}.")
    if positions < stated:
        raise UserError(
            f"The model has {sizes.max_positions} positions already, so its context cannot be extended to "
            f"{positions}. It trains on sequences of that length as it is."
        )
    extended = copy.deepcopy(config)
    if positions == stated and original is None:
        return extended
    parameters: dict[str, Any] = dict(extended.rope_parameters or {})
    rope = parameters.get(_DISTANT_LAYERS, parameters)
    if (rope_type := rope.get("rope_type")) not in ("default", "yarn"):
        raise UserError(
            f"This model's RoPE is of type {rope_type!r}, and a config cannot combine that with YaRN. Replacing it "
            f"would change what the model computes at every length. Train it within its {sizes.max_positions} "
            "positions, or set rope_parameters and max_position_embeddings in its config.json yourself."
        )
    if rope_type == "default":
        # transformers prefers a top-level entry of this name to the one in `rope_parameters`.
        pretrained = getattr(config, "original_max_position_embeddings", None) or stated
        rope.pop("type", None)  # the older name of `rope_type`
        rope.update(rope_type="yarn", original_max_position_embeddings=pretrained)
        if rope is not parameters:
            rope["attention_factor"] = 1.0  # DeepSeek-V4 is released without YaRN's change of temperature
        elif sizes.latent:
            # RoPE covers only a part of each head here, so the temperature goes into the softmax's scale instead.
            rope.update(mscale=1.0, mscale_all_dim=1.0)
    if original is not None:
        rope.update(original_max_position_embeddings=original, factor=None)
        if hasattr(extended, "original_max_position_embeddings"):
            extended.original_max_position_embeddings = original
    rope["factor"] = float(max(rope.get("factor") or 1, positions / rope["original_max_position_embeddings"]))
    extended.update({"rope_parameters": parameters, "max_position_embeddings": positions})
    return extended


def yarn_of(config: PreTrainedConfig) -> tuple[float, int] | None:
    """Return the factor of a config's YaRN and the original length that it counts from, or `None` without YaRN."""
    for rope in rope_settings(config):
        if rope["rope_type"] == "yarn":
            original = rope["original_max_position_embeddings"]
            return rope.get("factor") or config.max_position_embeddings / original, original
    return None
