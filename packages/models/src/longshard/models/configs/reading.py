"""Read a model's config, and build the model from it without weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_utils import local_torch_dtype

from longshard.dtensor import UserError
from longshard.storage import QUANTIZATION_KEYS

from ..attention.indexer import add_indexers
from ..causal_lm import TextModelForCausalLM, causal_lm, has_causal_lm
from ..files.hub import is_hub_name
from ..files.indexer_files import read_settings
from ..layers.added_heads import build_added_heads
from ..layers.prediction import PREDICTION, PredictionLayer
from ..multimodal import TEXT_CONFIG, TextModelSpec
from ..registry import find_spec, find_text_spec, import_installed_types, spec_of
from ..transformers_private import requested_kernels

_BUILT_IN_KERNELS = (None, "auto", "eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm")
_INVALID = (StrictDataclassError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, AssertionError)
"""transformers checks only some of a config's values. The others fail with whatever their first use raises."""


def read_config(name: str | Path) -> PreTrainedConfig:
    """Read the config of a model that longshard can train, without its quantization settings.

    For a multimodal model, it is the config of the text model.

    Args:
        name: A folder, a hub name or the config's file.

    Returns:
        The config, with the settings of the indexers that `convert` has added.

    Raises:
        UserError: If it is missing or invalid, or `spec_of` refuses it.
    """
    config = read_config_as_saved(name)
    for key in QUANTIZATION_KEYS:
        vars(config).pop(key, None)
    return config


def read_config_as_saved(name: str | Path) -> PreTrainedConfig:
    """Read the config of a model that longshard can train, with its `quantization_config`.

    Args:
        name: A folder, a hub name or the config's file.

    Returns:
        The config, with the settings of the indexers that `convert` has added.

    Raises:
        UserError: If it is missing or invalid, or `spec_of` refuses it.
    """
    config = parse_config(name)
    if spec_of(config).stores_indexers_apart:
        read_settings(name, config)
    return config


def parse_config(name: str | Path) -> PreTrainedConfig:
    """Read a config of any type that transformers has. One that would run code from the hub is refused.

    A multimodal model that a spec describes gives the config of its text model.
    """
    import_installed_types()  # which may add types to transformers too
    path = Path(name)
    is_local = not is_hub_name(name)
    if is_local and not (path.is_file() or (path / "config.json").is_file()):
        raise UserError(f"{name} is not a folder with a config.json.{_where_the_model_is(path)}")
    try:
        stated = PreTrainedConfig.get_config_dict(name)[0]
        # Kimi-K2 is DeepSeek-V3 under a name that only its remote code knows.
        renamed = {"model_type": "deepseek_v3"} if stated.get("model_type") == "kimi_k2" else {}
        config: PreTrainedConfig = AutoConfig.from_pretrained(name, trust_remote_code=False, **renamed)
    except OSError as error:
        where = "" if is_local else f"There is no folder {name}, so it was taken for a name on the hub. "
        raise UserError(f"{where}{error}") from error
    except KeyError as error:  # its message is only the key
        raise UserError(f"The config.json of {name} is not valid. transformers cannot look up {error}.") from error
    except _INVALID as error:
        raise UserError(f"The config.json of {name} is not valid. {error}") from error
    # transformers downloads and runs a kernel that a config names, whatever `trust_remote_code` says.
    parts = [config, *(each for each in vars(config).values() if isinstance(each, PreTrainedConfig))]
    for option, kernel in (item for part in parts for item in requested_kernels(part).items()):
        if kernel not in _BUILT_IN_KERNELS:
            raise UserError(f"{option}={kernel!r} may run code from the hub. Take it out of the model's config.json.")
    if find_text_spec(config.model_type):
        config, stated = text_config_of(config), stated.get(TEXT_CONFIG) or {}
    _check_rope_keys(name, config, stated)
    if isinstance(spec := find_spec(config.model_type), TextModelSpec):
        spec.check_settings(stated)
    return config


def text_config_of(outer: PreTrainedConfig) -> PreTrainedConfig:
    """Return a multimodal model's text config, completed with what only the outer config states."""
    text: PreTrainedConfig = getattr(outer, TEXT_CONFIG)
    text.name_or_path, text.dtype = outer.name_or_path, text.dtype or outer.dtype
    text.architectures = None  # a release names a server's class there, which reads the release's keys
    text.update(
        {key: getattr(outer, key) for key in ("tie_word_embeddings", *QUANTIZATION_KEYS) if hasattr(outer, key)}
    )
    return text


def _where_the_model_is(folder: Path) -> str:
    if (folder / "model/config.json").is_file():
        return f" Its trained model is {folder / 'model'}."
    if any((folder / place / "adapter_config.json").is_file() for place in (".", "adapter")):
        return " It holds an adapter. Merge that into its model first, as `longshard train --merge` does."
    if (folder / "checkpoint.json").is_file() or (folder / "checkpoints").is_dir():
        return " To turn a run's checkpoint into a model, use `longshard export`."
    return ""


def _check_rope_keys(name: str | Path, config: PreTrainedConfig, stated: Mapping[str, Any]) -> None:
    """Refuse a file that sets RoPE both in the older keys and in the newer one, if transformers has dropped a value.

    Model cards say to add `rope_scaling` for a longer context. Beside `rope_parameters`, that resets `rope_theta`.
    """
    if not (newer := stated.get("rope_parameters")):
        return
    used = dict(getattr(config, "rope_parameters", None) or {})
    for key, value in [*newer.items(), ("rope_theta", stated.get("rope_theta"))]:
        if value not in (None, "default") and used.get(key, value) != value:
            raise UserError(
                f"The config.json of {name} has rope_parameters beside rope_scaling or rope_theta, and they disagree: "
                f"transformers would use {key}={used[key]} and drop {value}. Put all of RoPE's settings into "
                "rope_parameters, and delete the other two keys."
            )
    # With a set of parameters for each kind of layer, transformers also saves the older keys, but never reads them.
    thetas = [each.get("rope_theta") for each in used.values() if isinstance(each, dict)]
    for key, value in stated.items():
        if thetas and key.endswith("rope_theta") and value not in (*thetas, getattr(type(config), key, None)):
            raise UserError(
                f"The config.json of {name} has {key}={value}, which transformers ignores beside rope_parameters. "
                f"Set it there, and delete {key}."
            )


def load_with_transformers(name: str | Path, **options: Any) -> Any:
    """Call `AutoModelForCausalLM.from_pretrained`. From a multimodal model's folder, it returns the text model."""
    stated = PreTrainedConfig.get_config_dict(name)[0]
    if (spec := find_text_spec(str(stated.get("model_type")))) is None:
        if not has_causal_lm(config := parse_config(name)):
            return TextModelForCausalLM.from_pretrained(name, config=options.pop("config", config), **options)
        return AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False, **options)
    if (text := options.get("config")) is not None and text.model_type == spec.model_type:
        options["config"] = AutoConfig.from_pretrained(name, trust_remote_code=False)
        options["config"].text_config = text
    # Only the multimodal class knows the folder's keys.
    loaded: Any = AutoModelForImageTextToText.from_pretrained(name, trust_remote_code=False, **options)
    whole = loaded[0] if isinstance(loaded, tuple) else loaded  # `output_loading_info` adds a report
    with torch.device("meta"):
        model = causal_lm(text_config_of(whole.config))
    model.set_submodule(spec.paths.decoder, decoder := whole.get_submodule(spec.multimodal.decoder))
    model.set_submodule(spec.paths.head, spec.head(whole))
    model.config, model.generation_config = decoder.config, whole.generation_config
    return (model.eval(), *loaded[1:]) if isinstance(loaded, tuple) else model.eval()


def build_on_meta(
    config: PreTrainedConfig, dtype: torch.dtype = torch.float32, *, prediction: bool = False
) -> PreTrainedModel:
    """Build a causal LM on the meta device.

    Args:
        config: A result of `read_config`.
        dtype: The dtype of the parameters. The spec's `fp32_modules` and `fp32_parameters` get at least fp32.
        prediction: Whether to build the layer for multi-token prediction too, as the submodule `prediction`.

    Returns:
        The model, with its added indexers if the config has their settings.

    Raises:
        UserError: If `spec_of` refuses the config, transformers cannot build it, or the type has no prediction layer.
    """
    spec = spec_of(config)
    try:
        with torch.device("meta"):
            model = causal_lm(config, dtype)
        build_added_heads(model, dtype)
    except _INVALID as error:
        raise UserError(f"transformers cannot build a model from this config.json: {error!r}") from error
    if spec.stores_indexers_apart:
        add_indexers(model)
    if prediction:
        if spec.prediction is None:
            raise UserError(f"A {spec.model_type} model has no layer for multi-token prediction.")
        with torch.device("meta"), local_torch_dtype(dtype):
            layer = PredictionLayer(spec.prediction, config, spec.decoder(model), spec.layers(model)[-1].module)
        model.add_module(PREDICTION, layer)
    for module in spec.fp32_parts(model):
        module.to(torch.promote_types(dtype, torch.float32))
    for name, parameter in model.named_parameters():
        if spec.is_fp32_parameter(name):
            parameter.data = parameter.data.to(torch.promote_types(dtype, torch.float32))
    return model
