"""The Python files that a config's `auto_map` names. They are copied for servers that need them, and never run."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers.dynamic_module_utils import get_relative_import_files

from .json_files import Settings, read_json
from .sources import local_folder


def download_code(name: str | Path, config: str = "config.json") -> None:
    """Add a hub model's Python files to its cached snapshot, if the file `config` names any."""
    if (
        not Path(name).is_dir()
        and (cached := local_folder(name, config))
        and read_json(cached / config).get("auto_map")
    ):
        with suppress(OSError):  # without a connection, the cache has what was loaded
            snapshot_download(str(name), revision=cached.name, allow_patterns=["*.py"])


def copy_code(settings: Settings, source: Path, folder: Path) -> Settings:
    """Copy the modules of `auto_map`, with those that they import, and return the entries whose code is all there."""
    kept = {}
    for auto_class, references in (settings.get("auto_map") or {}).items():
        with suppress(FileNotFoundError, UnicodeError):
            for file in _files(references, source):
                (target := folder / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target)
            kept[auto_class] = references
    return kept


def _files(references: Any, source: Path) -> set[Path]:
    """Find the files of references such as `module.Class`. Code under `repository--module.Class` is not here."""
    files = set[Path]()
    for reference in references if isinstance(references, list) else [references]:
        if reference and "--" not in reference:
            module = source / f"{Path(reference.rpartition('.')[0]).name}.py"
            files |= {module, *map(Path, get_relative_import_files(module))}
    return {file for file in files if ".." not in file.relative_to(source).parts}
