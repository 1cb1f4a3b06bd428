"""The names of the files in a model's folder, and which of them a folder holds."""

import json
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open

CONFIG, INDEX, SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
INDEXER_SETTINGS, INDEXER_WEIGHTS = "indexer/config.json", "indexer/model.safetensors"

MODEL_FILES = (
    *(CONFIG, ADAPTER_CONFIG, INDEX, SINGLE, "model-*-of-*.safetensors", ADAPTER_WEIGHTS),
    *(INDEXER_SETTINGS, INDEXER_WEIGHTS, "generation_config.json"),
    *("base_config/config.json", "base_config/README.md"),  # of an adapter; only older ones have the second
)
"""A model's files. Old ones are removed in this order, and new ones are added in the reverse order.

Nothing loads without a config, nor without the index of its files, so no reader sees a mixture of two models.
"""

CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
    *("merges.txt", "tekken.json", "tokenizer.model", "tokenizer.model.v[0-9]", "tiktoken.model", *CHAT_TEMPLATES),
)
"""Patterns for the files that loaders take for a tokenizer's, relative to its folder."""


def matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    """List the files and links to files that match, each once, in the order of the patterns."""
    found = (file for pattern in patterns for file in sorted(folder.glob(pattern)) if not file.is_dir())
    return list(dict.fromkeys(found))


def indexed_files(folder: Path) -> list[str]:
    """List the weight files that the folder's index names. Raises `ValueError` if the index is damaged."""
    try:
        names = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError("it has no valid weight_map") from error
    if not all(isinstance(name, str) for name in names):
        raise ValueError("its weight_map holds more than the names of files")
    return sorted(names)


def has_tokenizer(folder: str | Path) -> bool:
    """Whether the folder holds a tokenizer's files."""
    return bool(matching(Path(folder).expanduser(), ("tokenizer.json", "tokenizer_config.json", "tokenizer.model")))


def has_weights(folder: Path) -> bool:
    """Whether any weight file in the folder, or below it, can still be read."""
    return any(map(_is_whole, folder.rglob("*.safetensors")))


def exported_files(folder: Path) -> list[str]:
    """List the files in `folder` that hold part of a model, an adapter or their tokenizer."""
    files = matching(folder, (*MODEL_FILES, *TOKENIZER_FILES))
    return [file.relative_to(folder).as_posix() for file in files if file.stat().st_size]


def is_intact(folder: Path, names: Sequence[str]) -> bool:
    """Whether an export loads: it has a config, weights and the named files, and none is truncated."""
    try:
        found = exported_files(folder)
        weights = indexed_files(folder) if INDEX in found else [SINGLE]
    except (FileNotFoundError, ValueError):
        return False
    needed = [ADAPTER_CONFIG, ADAPTER_WEIGHTS] if ADAPTER_CONFIG in found else [CONFIG, *weights]
    return all(_is_whole(folder / name) for name in {*names, *needed, *found})


def _is_whole(file: Path) -> bool:
    try:
        if file.suffix == ".json":
            json.loads(file.read_bytes())
        elif file.suffix == ".safetensors":
            safe_open(file, "pt")  # it compares the header with the file's length
        return file.stat().st_size > 0
    except (FileNotFoundError, ValueError, SafetensorError):
        return False
