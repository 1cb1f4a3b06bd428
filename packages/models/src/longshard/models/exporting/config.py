"""An export's `config.json`."""

import copy
import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from longshard.storage import QUANTIZATION_KEYS

from ..attention.indexer import has_added_indexers
from ..causal_lm import has_causal_lm
from ..configs.servers import stated_for_servers
from ..files.indexer_files import move_settings, read_settings
from ..multimodal import TEXT_CONFIG, TextModelSpec
from ..registry import find_text_spec, spec_of
from ..rope import rope_settings
from ..sizes import set_topk
from .json_files import Settings, changes, read_json, write_json
from .remote_code import copy_code

_NOT_COMPARED = ("_name_or_path", "transformers_version", "architectures", "dtype", "auto_map", *QUANTIZATION_KEYS)
BASE_CONFIG = "base_config"
"""An adapter's subfolder for the config with which its base model must be loaded."""


def write_config(
    model: PreTrainedModel,
    folder: Path,
    source: Path | None,
    dtype: torch.dtype,
    has_prediction_layer: bool,
    *,
    is_multimodal: bool = False,
) -> None:
    """Write the config of an export, and the settings of its added indexers.

    Args:
        model: The model that is exported.
        folder: Where to write.
        source: The folder whose `config.json` is copied, and changed where the model's config differs from it.
            The code that its `auto_map` names is copied too.
        dtype: The dtype of the exported weights.
        has_prediction_layer: Whether the export holds the layer for multi-token prediction.
        is_multimodal: Whether it holds the other parts of a multimodal `source`, and so keeps their settings too.
    """
    config = copy.deepcopy(model.config)
    config.dtype = dtype
    spec_of(config).sizes(config)  # it refuses a top-k with which the export would not load
    if spec_of(config).stores_indexers_apart:
        move_settings(config, folder)
    given = read_json(source / "config.json") if source else {}
    patched = _patched(_text_settings(given) if is_multimodal else given, config)
    settings = patched or _written_anew(config)
    # A release's own config is what servers were written for. One from `convert` may predate some of their keys.
    if not patched or has_added_indexers(config):
        settings = stated_for_servers(settings, config)
    parts = [settings]
    if is_multimodal:
        settings = _with_text_settings(given, settings)
        parts = [settings, settings[TEXT_CONFIG]]
    for part in parts:
        for key in QUANTIZATION_KEYS:  # a quantized export states its own
            part.pop(key, None)
        for key in [key for key in ("dtype", "torch_dtype") if key in part] or (["dtype"] if part is settings else []):
            part[key] = str(dtype).removeprefix("torch.")
    # Code for another type would build another model, and an entry without its code would fail to load.
    if source and given.get("model_type") == settings["model_type"] and (kept := copy_code(given, source, folder)):
        settings["auto_map"] = kept
    else:
        settings.pop("auto_map", None)
    if not is_multimodal and has_causal_lm(config):  # otherwise the class is longshard's own
        settings["architectures"] = settings.get("architectures") or [type(model).__name__.removeprefix("FSDP")]
    for part, key in product(parts, ("num_nextn_predict_layers", "mtp_num_hidden_layers")):
        if part.get(key) and not has_prediction_layer:
            part[key] = 0
    write_json(folder / "config.json", settings)


def is_multimodal_folder(folder: Path | None) -> bool:
    """Whether a folder holds a multimodal model that a spec describes."""
    return bool(folder and find_text_spec(str(read_json(folder / "config.json").get("model_type"))))


def has_other_vocabulary(config: PreTrainedConfig, source: Path) -> bool:
    """Whether the embedding has been resized since the model was loaded from the folder `source`."""
    return bool(
        _text_settings(read_json(source / "config.json")).get("vocab_size", config.vocab_size) != config.vocab_size
    )


def write_base_config(config: PreTrainedConfig, folder: Path, source: Path) -> bool:
    """If an adapter was trained with another RoPE or top-k than its base model has, write that config with them.

    Args:
        config: The config that the adapter was trained with.
        folder: The adapter's folder. The config goes into its subfolder `base_config`.
        source: The base model's folder.

    Returns:
        Whether the settings differ, and the config was written.
    """
    given = read_json(source / "config.json")
    if (settings := _text_settings(given)).get("model_type") != config.model_type:
        return False
    base = type(config).from_dict(copy.deepcopy(settings))
    with_indexers = copy.deepcopy(base)
    if spec_of(config).stores_indexers_apart:
        read_settings(source, with_indexers)
    stored_topk, topk = (spec_of(config).sizes(each).topk for each in (with_indexers, config))
    if stored_topk and topk and stored_topk != topk:
        set_topk(base, topk)
    elif rope_settings(base) == rope_settings(config):
        return False
    # Nothing else is taken from `config`, which lacks the base model's quantization and has the added indexers.
    names = [name for name in ("rope_parameters", "max_position_embeddings") if hasattr(config, name)]
    base.update({name: copy.deepcopy(getattr(config, name)) for name in names})
    (subfolder := folder / BASE_CONFIG).mkdir()
    changed = _patched(settings, base) or _written_anew(base)
    whole = changed if settings is given else _with_text_settings(given, changed)
    write_json(subfolder / "config.json", {key: whole[key] for key in whole if key != "auto_map"})  # it has no code
    return True


def _text_settings(given: Settings) -> Settings:
    """Return the content of a `config.json`, or of a multimodal model's the part for its text model, with its type."""
    if (spec := find_text_spec(str(given.get("model_type")))) is None:
        return given
    return {**(given.get(TEXT_CONFIG) or {}), "model_type": spec.model_type}


def _with_text_settings(outer: Settings, text: Settings) -> Settings:
    """Put changed `_text_settings` back. The type stays as the source has it, which may be absent."""
    before = outer.get(TEXT_CONFIG) or {}
    kept = {key: before.get(key) if key == "model_type" else value for key, value in text.items()}
    if "model_type" not in before:
        del kept["model_type"]
    return outer | {TEXT_CONFIG: kept}


def _patched(settings: Settings, config: PreTrainedConfig) -> Settings | None:
    """Change the source's settings so that they load as `config`. Returns `None` if that cannot be done."""
    if settings.get("model_type") != config.model_type:
        return None
    changed = _differences(settings, config)
    rope = changed.pop("rope_parameters", None)
    # A key that transformers has renamed on reading is changed under the source's name for it.
    spelled = {config.attribute_map.get(key, key): key for key in settings}
    patched = settings | {spelled.get(key, key): value for key, value in changed.items()}
    spec = spec_of(config)
    for name, (section, key) in spec.nested_settings.items() if isinstance(spec, TextModelSpec) else ():
        if name in changed and key in (settings.get(section) or {}):
            patched[section] = patched[section] | {key: patched.pop(name)}
    candidates = (patched | form for form in _rope_forms(settings, rope)) if rope else [patched]
    return next((each for each in candidates if not _differences(each, config)), None)


def _rope_forms(settings: Settings, rope: Settings) -> Iterator[Settings]:
    """Yield ways to write `rope_parameters` into these settings. transformers 4 has two older keys in its place."""
    newer = {"rope_parameters": rope} if "rope_parameters" in settings else {}
    if "rope_type" in rope:
        older = {"rope_theta": rope.get("rope_theta"), "rope_scaling": _rope_scaling(rope)}
        yield newer | {key: value for key, value in older.items() if key in settings or not newer}
        return
    # Each kind of layer has its own, and `rope_scaling` is that of one kind.
    yield from ({"rope_scaling": _rope_scaling(each)} for each in rope.values() if not newer)
    yield {"rope_parameters": rope} | ({"rope_scaling": None} if "rope_scaling" in settings else {})


def _rope_scaling(rope: Settings) -> Settings | None:
    return None if rope["rope_type"] == "default" else {key: each for key, each in rope.items() if key != "rope_theta"}


def _written_anew(config: PreTrainedConfig) -> Settings:
    """Serialize a config, without `layer_types` if transformers can derive them: each release has its own names."""
    settings: Settings = json.loads(config.to_json_string())
    shorter = {key: value for key, value in settings.items() if key != "layer_types"}
    return settings if _differences(shorter, config) else shorter


def _differences(settings: Settings, config: PreTrainedConfig) -> Settings:
    """Return the values of `config` that differ from what transformers makes of these settings."""
    parsed = type(config).from_dict(copy.deepcopy(settings))
    found = changes(*(json.loads(each.to_json_string(use_diff=False)) for each in (parsed, config)))
    return {key: value for key, value in found.items() if key not in _NOT_COMPARED}
