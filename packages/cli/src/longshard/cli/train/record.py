"""Read `run.json`, the record of a run. It imports nothing slow, so `longshard export` checks its flags at once."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from ..options import Packing
from .optimizer_options import Schedule
from .options import IndexerWarmup

RECORD, FORMAT = "run.json", 1
MODEL_DIGEST = "the digest of --model"
"""The key of the record's `settings` that identifies the model that the run began with."""
TOKENS_DIGEST = "the digest of --data's tokens"
"""The key of the record's `settings` that identifies the current data."""
_ABSENT_SETTINGS = {
    "--packing": Packing.CUT,
    "--schedule": Schedule.COSINE,
    "--indexer-warmup": IndexerWarmup.PLAIN,
    "--adam-beta1": 0.9,
    "--adam-beta2": 0.95,
    "--adam-epsilon": 1e-8,
}
"""What a run did whose record lacks these settings."""


class TextSettings(NamedTuple):
    """What decides the tokenizer files and the stop tokens of an export. A run has a new set with each new data."""

    since: int
    """The step after which the data began."""
    tokenizer: str | None
    """The value of `--tokenizer`. A folder's path is absolute."""
    tokenizer_digest: str | None
    chat_template: str | None
    """The content of `--chat-template`."""
    stops_at_end_of_turn: bool


def config_digest(model: Path) -> str:
    """Hash the settings of a model's folder: its config, and those of its added indexers."""
    files = (model / "config.json", model / "indexer/config.json")
    settings = [json.loads(file.read_bytes()) for file in files if file.exists()]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


def parse_record(file: Path) -> dict[str, Any] | None:
    """Read a record, and fill in the settings that earlier releases lacked. Returns `None` if it is damaged."""
    try:
        record: dict[str, Any] = json.loads(file.read_bytes())
        if record["format"] != FORMAT or not record.keys() >= {"settings", "steps", "batch_size", "exported"}:
            return None
        record["settings"] = _ABSENT_SETTINGS | record["settings"]
        record["texts"] = [TextSettings(**entry)._asdict() for entry in record.get("texts", ())]
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    return record
