"""Read, compare and write the JSON files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from longshard.dtensor import UserError

Settings = dict[str, Any]


def read_json(file: Path) -> Settings:
    """Return a JSON object's entries, or an empty mapping if there is no such file."""
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is not a JSON object. {error}") from error


def write_json(file: Path, settings: Settings) -> None:
    """Write the settings as indented JSON in UTF-8."""
    file.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def changes(before: Settings, after: Settings) -> Settings:
    """Return the entries of `after` that differ from those of `before`. A removed entry becomes `None`."""
    return {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}
