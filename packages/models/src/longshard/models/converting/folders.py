"""The files that a conversion copies as they are, and the folder that it writes them to."""

import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

from longshard.dtensor import UserError
from longshard.storage import is_unused, model_files

from ..files.weight_files import WeightFiles

_WEIGHTS = (
    "*.safetensors",
    "*.index.json",
    "*.bin",
    "*.pt",
    "*.pth",
    "*.ckpt",
    "*.gguf",
    "*.h5",
    "*.msgpack",
    "*.onnx",
)
"""The weight files, which `other_files` leaves out. Copies in other formats would lack the indexers."""
_DOWNLOADED = ["*.json", "*.txt", "*.md", "*.jinja", "*.model", "*.tiktoken", "*.py", "tokenizer*", "LICEN*", "NOTICE*"]


def other_files(model: str | Path) -> dict[Path, Path]:
    """Find the config, the tokenizer, the licence and all other files but the weights, keyed by relative path."""
    folder = Path(model if Path(model).is_dir() else snapshot_download(str(model), allow_patterns=_DOWNLOADED))
    found = [*folder.glob("[!.]*"), *folder.glob("additional_chat_templates/*")]
    return {file.relative_to(folder): file for file in found if file.is_file() and not any(map(file.match, _WEIGHTS))}


def copy_files(files: dict[Path, Path], folder: Path) -> None:
    """Copy each file to its relative path under `folder`."""
    for name, file in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / name)


def copy_weights(weights: WeightFiles, folder: Path) -> None:
    """Copy the weight files under their own names, and their index if they have one."""
    if elsewhere := [file for file in weights.files if file.parent != weights.folder]:
        raise UserError(
            f"{weights.folder / model_files.INDEX} names {elsewhere[0]}, which is not beside it. Move it there."
        )
    index = [] if weights.files == [weights.folder / model_files.SINGLE] else [weights.folder / model_files.INDEX]
    copy_files({Path(file.name): file for file in weights.files + index}, folder)


def check_unused(folder: Path) -> None:
    """Raise `UserError` unless `folder` is missing or empty."""
    if folder.exists() and not is_unused(folder):
        raise UserError(
            f"{folder} is not an empty folder, counting hidden files. Choose another: nothing is overwritten."
        )
