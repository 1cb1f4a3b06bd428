"""Pin a model of the hub to one commit, so that all its files stay the same though its branch moves on."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from longshard.dtensor import UserError

_OTHER_FILES = ["*.jinja", "*.model", "*.txt", "*.py", "README.md", "LICENSE*"]
"""The rest of a tokenizer, and what an export carries over. Remote code is copied, and never run."""


def find_snapshot(name: str | Path, revision: str | None = None, *, with_weights: bool = False) -> Path | None:
    """Download a hub model's files into the cache, and return the folder of their commit. It has that commit's name.

    Args:
        name: A folder or a hub name.
        revision: A branch, a tag or a commit. The default is `main`.
        with_weights: Whether to download the safetensors files too.

    Returns:
        The folder, or `None` if `name` is a local path.

    Raises:
        UserError: If the files cannot be had, or a local path comes with a revision.
    """
    if not is_hub_name(name):
        if revision is not None:
            raise UserError(f"{name} is a local path, which has no revisions. Leave revision out.")
        return None
    download = partial(snapshot_download, str(name), ignore_patterns=["consolidated*"])
    try:
        folder = Path(
            download(revision=revision, allow_patterns=["*.json", *(["*.safetensors"] if with_weights else [])])
        )
        with suppress(LocalEntryNotFoundError):  # offline, with a cache that has only what loading needs
            download(revision=folder.name, allow_patterns=_OTHER_FILES)
    except (OSError, ValueError) as error:
        if revision is None:
            raise UserError(f"There is no folder {name}, so it was taken for a name on the hub. {error}") from error
        raise UserError(f"The revision {revision} of {name} is neither in the cache nor on the hub. {error}") from error
    return folder


def is_hub_name(name: str | Path) -> bool:
    """Tell a name on the hub from a local path, which need not exist."""
    return not (isinstance(name, Path) or name.startswith((".", "/")) or name.count("/") > 1 or Path(name).exists())
