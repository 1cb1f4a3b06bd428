"""Check the paths in a command's flags before torch is imported, so that a typo fails at once.

These checks refuse only what cannot be right. The code that reads a path later makes the full check.
"""

import glob
import os
import re
from difflib import get_close_matches
from pathlib import Path

from .errors import fail

HUB_DATA = "hf:"
"""The prefix of a data set of the hub in `--data`."""
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)", re.ASCII)


def expand_home(name: str | Path) -> str:
    """Replace a leading `~`. Unlike `Path.expanduser`, this keeps the `./` that tells a folder from a hub name."""
    return os.path.expanduser(name)  # noqa: PTH111


def check_data(flag: str, names: list[str] | None) -> None:
    """Refuse a file, folder or glob that matches nothing."""
    for name in names or ():
        path = expand_home(name)
        if not (name.startswith(HUB_DATA) or _exists(path) or any(glob.iglob(path, recursive=True))):  # noqa: PTH207
            advice = _suggestion(path) or f" Write a data set of the hub as {HUB_DATA}NAME."
            fail(f"{flag}: No file matches {name}.{advice}")


def check_model(name: str) -> None:
    """Refuse a `--model` that can be neither a hub name, nor a config's file, nor a model's folder."""
    path = Path(name)
    if _may_be_on_hub(name) or (_exists(name) and (path.is_file() or (path / "config.json").is_file())):
        return
    if not _exists(name):
        advice = _suggestion(name)
    elif (path / "model/config.json").is_file():
        advice = f" Its trained model is {path / 'model'}."
    elif any(path.glob("adapter_config.json")) or any(path.glob("adapter/adapter_config.json")):
        advice = " It holds an adapter, which must be merged into its model first, as by `longshard train --merge`."
    else:
        advice = ""
    fail(f"--model {name} is not a folder with a config.json.{advice}")


def check_tokenizer(name: str | None, chat_template: Path | None) -> None:
    """Refuse a `--tokenizer` that can be neither a hub name nor a folder, and a `--chat-template` that is missing."""
    if name and not (_may_be_on_hub(name) or _exists(name)):
        fail(f"--tokenizer {name} is not a folder, a hub name or 'bytes'.{_suggestion(name)}")
    if chat_template and (not _exists(chat_template) or chat_template.is_dir()):
        fail(f"--chat-template {chat_template} cannot be read: there is no such file.{_suggestion(chat_template)}")


def check_output(folder: Path) -> None:
    """Refuse an `--output` that cannot become a folder, because a file is in its way."""
    existing = next(path for path in (folder, *folder.absolute().parents) if _exists(path))
    if not existing.is_dir():
        fail(f"{existing} is a file, so {folder} cannot be a folder. Choose another --output.")


def check_empty_output(folder: Path) -> None:
    """Refuse an `--output` that holds files. What a killed command has left is told from others after the imports."""
    check_output(folder)
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if names - {"lost+found"} and ".export.partial" not in names:
        fail(f"--output {folder} exists, and is not an empty folder. Choose another: nothing is overwritten.")


def _exists(path: str | Path) -> bool:
    # `Path.exists` raises on a name that is too long, such as a template's text in place of its path.
    return os.path.exists(path)  # noqa: PTH110


def _may_be_on_hub(name: str) -> bool:
    return _HUB_NAME.fullmatch(name) is not None and not _exists(name)


def _suggestion(name: str | Path) -> str:
    """Return a sentence that names an existing path with one part spelled slightly differently, if there is one."""
    path = Path(name)
    missing = next((part for part in (*reversed(path.parents), path) if not _exists(part)), path)
    try:
        nearest = get_close_matches(missing.name, [each.name for each in missing.parent.iterdir()], 1, 0.8)
    except OSError:
        return ""
    corrected = nearest and missing.with_name(nearest[0]) / path.relative_to(missing)
    return f" Did you mean {corrected}?" if corrected and _exists(corrected) else ""
