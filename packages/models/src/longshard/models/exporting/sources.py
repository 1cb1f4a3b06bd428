"""Find the files that a model or a tokenizer was loaded from."""

import re
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError


def local_folder(name: str | Path | None, file: str = "config.json") -> Path | None:
    """Return the folder of this name, or the hub's cached snapshot that holds `file`, or `None` if neither exists."""
    if not name or Path(name).is_dir():
        return Path(name) if name else None
    try:
        found = try_to_load_from_cache(str(name), file)
    except HFValidationError:  # a folder that is gone
        return None
    return Path(found).parent if isinstance(found, str) else None


def hub_name(folder: Path) -> str | None:
    """Return the name on the hub of a cached snapshot, or `None` for any other folder."""
    cached = re.search(r"/models--(\w[\w.-]*)/snapshots/[0-9a-f]{40}\Z", folder.as_posix(), re.ASCII)
    return cached[1].replace("--", "/") if cached else None
