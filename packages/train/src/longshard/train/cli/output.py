"""The output folder."""

from pathlib import Path


def check_output(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty. Choose another --output.")
