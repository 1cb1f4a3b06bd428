"""Text models that are released inside a multimodal model. Only the text model is built, and exports copy the rest."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

from .spec import ModelSpec, is_indexer
from .transformers_private import inner_key_renamings, key_renamings, renamed

TEXT_CONFIG = "text_config"
"""The key under which a multimodal model's `config.json` has its text model's settings."""


@dataclass(frozen=True, kw_only=True)
class Multimodal:
    """Describes the folder of a multimodal model, as far as it holds a text model."""

    model_type: str
    """The `model_type` at the top of its `config.json`."""
    stored_name: Callable[[str], str] | None = None
    """Turns a tensor's name in the text model's `state_dict()` into its key in this folder. By default that is the
    spec's own key, moved under `decoder`. Loading also accepts the other spellings that transformers accepts."""
    decoder: str = "model.language_model"
    """The path of the text model's decoder in transformers' multimodal model. The head has the same path in both."""
    stores_experts_fused: bool = False
    """Takes the place of the spec's field of this name."""
    split_keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Adds to the spec's `split_keys`."""

    def loaded_name(self, key: str) -> str:
        """Rename a stored key as transformers does when it loads the multimodal model."""
        return _loaded_name(key, self.model_type)

    def is_in_decoder(self, key: str) -> bool:
        """Tell whether transformers loads a stored key into the text model's decoder."""
        return self.loaded_name(key).startswith(f"{self.decoder}.")


@dataclass(frozen=True, kw_only=True)
class TextModelSpec(ModelSpec):
    """The spec of a type that is also released as the text model of a multimodal one. Both kinds of folder load."""

    multimodal: Multimodal
    """Describes the multimodal folder."""
    check_settings: Callable[[Mapping[str, Any]], None] = lambda _settings: None
    """Called with the text model's part of `config.json`. It raises `UserError` for an option that transformers drops
    on reading, and that `check_config` therefore cannot see."""
    nested_settings: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """Maps a setting of the config to the section and the key under which the release's `config.json` has it."""


def inside(spec: ModelSpec, multimodal: Multimodal) -> TextModelSpec:
    """Return the spec with a description of the multimodal folder that its model is released in."""
    return TextModelSpec(**vars(spec), multimodal=multimodal)


def stored_key(spec: ModelSpec, multimodal: Multimodal | None, name: str) -> str:
    """Return the key of a tensor's name, in a multimodal folder or in the text model's own."""
    if multimodal is None or (spec.stores_indexers_apart and is_indexer(name)):
        return spec.stored_name(name)
    return multimodal.stored_name(name) if multimodal.stored_name else outer_name(spec, spec.stored_name(name))


def outer_name(spec: ModelSpec, name: str) -> str:
    """Turn the name of a text model's module or tensor into its name in transformers' multimodal model."""
    decoder = f"{spec.paths.decoder}."
    if isinstance(spec, TextModelSpec) and name.startswith(decoder):
        return f"{spec.multimodal.decoder}.{name.removeprefix(decoder)}"
    return name


@cache
def _renamings(model_type: str) -> list[Any]:
    return key_renamings(model_type) + inner_key_renamings(f"{model_type}_text")


@lru_cache(maxsize=2**17)  # a load asks several times for each key
def _loaded_name(key: str, model_type: str) -> str:
    return renamed(key, _renamings(model_type))
