"""An export's tokenizer files, and those of a multimodal model's processor."""

import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import snapshot_download
from transformers import PreTrainedTokenizerBase

from longshard.storage import model_files, short_digest

from .json_files import Settings, changes, read_json, write_json
from .remote_code import copy_code, download_code
from .sources import local_folder

_COPIED = (*model_files.TOKENIZER_FILES, "*.tiktoken", "tokenization_*.py")
"""A tokenizer's files, with its remote code, which is copied and never run."""

_PROCESSOR_FILES = ("*processor_config.json",)
"""The settings of a processor, and of its parts for images, videos and audio."""

_CONFIG, _SPECIAL, _BACKEND = "tokenizer_config.json", "special_tokens_map.json", "tokenizer.json"
_OF_LOADING = ("is_local", "local_files_only", "trust_remote_code", "use_fast", "tokenizer_class", "backend")
"""Saved entries that tell how a tokenizer was loaded, and not what it does."""


def copy_tokenizer(name: str | Path, folder: Path) -> None:
    """Copy the tokenizer files of a folder or a hub model, if it has any."""
    if not Path(name).is_dir():
        with suppress(OSError):  # without a connection, the cache has what was loaded
            name = snapshot_download(str(name), allow_patterns=list(_COPIED))
    if source := local_folder(name, _CONFIG):
        _copy_all(source, folder)


def copy_processor(source: Path, folder: Path) -> None:
    """Copy the settings of a multimodal model's processor, and the remote code that they name."""
    _copy(source, folder, _PROCESSOR_FILES)
    for file in model_files.matching(source, _PROCESSOR_FILES):
        copy_code(read_json(file), source, folder)


def tokenizer_digest(name: str | Path) -> str | None:
    """Hash the tokenizer files of a folder or of a cached hub model. Returns `None` if there is no such folder."""
    if (source := local_folder(name, _CONFIG)) is None:
        return None
    files = sorted({file for pattern in model_files.TOKENIZER_FILES for file in source.glob(pattern)})
    return short_digest(b"".join(file.name.encode() + file.read_bytes() for file in files))


def write_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Copy the files that a tokenizer was loaded from, and apply what has been changed in it since.

    Those changes are found by saving both it and a fresh load. Without such files, it is saved as it is.
    """
    if (fresh := _loaded_again(tokenizer)) is None:
        tokenizer.save_pretrained(folder)
        if (settings := read_json(folder / _CONFIG))["tokenizer_class"] == "TokenizersBackend":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        write_json(folder / _CONFIG, _for_any_release(settings))
        return
    download_code(tokenizer.name_or_path, _CONFIG)  # the only code that reads Kimi's files
    _copy_all(Path(fresh.name_or_path), folder)
    with TemporaryDirectory() as scratch:
        before, after = Path(scratch, "before"), Path(scratch, "after")
        fresh.save_pretrained(before)
        tokenizer.save_pretrained(after)
        changed = changes(read_json(before / _CONFIG), read_json(after / _CONFIG))
        changed = _for_any_release({key: value for key, value in changed.items() if key not in _OF_LOADING})
        # A call of the tokenizer leaves its padding and truncation behind.
        if changes(read_json(before / _BACKEND), read_json(after / _BACKEND)).keys() - {"padding", "truncation"}:
            _copy(after, folder, (_BACKEND,))
            (folder / "added_tokens.json").unlink(missing_ok=True)
            added = tokenizer.added_tokens_decoder.items()
            changed["added_tokens_decoder"] = {number: token.__getstate__() for number, token in added}
        settings = read_json(folder / _CONFIG)
        if tokenizer.chat_template != fresh.chat_template:
            for stale in [file for pattern in model_files.CHAT_TEMPLATES for file in folder.glob(pattern)]:
                stale.unlink()
            _copy(after, folder, model_files.CHAT_TEMPLATES)
            if "chat_template" in settings:
                changed["chat_template"] = tokenizer.chat_template
    if changed:
        write_json(folder / _CONFIG, settings | changed)
    special = read_json(folder / _SPECIAL)
    if overridden := special.keys() & changed:
        write_json(folder / _SPECIAL, special | {key: changed[key] for key in overridden})


def _loaded_again(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase | None:
    """Load the tokenizer's files again. Returns `None` if it has none, or they now hold another vocabulary."""
    if not tokenizer.is_fast or not (source := local_folder(tokenizer.name_or_path, _CONFIG)):
        return None
    try:
        fresh: PreTrainedTokenizerBase = type(tokenizer).from_pretrained(source)
    except Exception:  # the tokenizers library raises no narrower class
        return None
    then, now = (each.backend_tokenizer.get_vocab(with_added_tokens=False) for each in (fresh, tokenizer))
    return fresh if then == now else None


def _for_any_release(settings: Settings) -> Settings:
    """List the extra special tokens under their old key, which transformers 4 needs and transformers 5 reads too."""
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings["extra_special_tokens"]
        settings["extra_special_tokens"] = {}
    return settings


def _copy_all(source: Path, folder: Path) -> None:
    _copy(source, folder, _COPIED)
    if isinstance((settings := read_json(source / _CONFIG)).get("auto_map"), dict):
        copy_code(settings, source, folder)


def _copy(source: Path, folder: Path, patterns: tuple[str, ...]) -> None:
    for file in (file for pattern in patterns for file in source.glob(pattern)):
        (target := folder / file.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, target)
