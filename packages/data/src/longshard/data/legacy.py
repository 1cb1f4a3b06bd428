"""Find the tokens that longshard cached before runs recorded a date.

If such a run's chat template wrote the date, only that cache has the tokens with which the run can resume.
"""

import json
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow
from datasets.fingerprint import Hasher
from transformers import PreTrainedTokenizerBase

from .blocks import DocumentStats
from .texts import asks_for_bos

_VERSION = 6


def legacy_blocks(
    contents: list[tuple[str, ...]], column: str | None, tokenizer: PreTrainedTokenizerBase, variables: dict[str, Any]
) -> pyarrow.Table | None:
    """Return the table for the sources with these fingerprints, unless it is missing or damaged."""
    key = Hasher.hash((_VERSION, json.dumps([contents, column, variables]), tokenizer, asks_for_bos(tokenizer)))
    folder = Path(datasets.config.HF_DATASETS_CACHE, "generator", f"default-fingerprint={key}", "0.0.0")
    try:
        files = [pyarrow.memory_map(str(file)) for file in sorted(folder.glob("*.arrow"))]
        table = pyarrow.concat_tables(pyarrow.ipc.open_stream(file).read_all() for file in files)
        table.validate(full=True)
        rows = json.loads((folder / "dataset_info.json").read_bytes())["splits"]["train"]["num_examples"]
        return table if len(table) == rows and _is_consistent(table) else None
    except (ValueError, LookupError, OSError):
        return None


def _is_consistent(table: pyarrow.Table) -> bool:
    """Tell whether the tokens still give the statistics beside them. The file has no digest of its own."""
    stats, unended = DocumentStats(), 0
    for block, tokens in enumerate(table["tokens"]):
        stream, lengths = tokens.values.to_numpy(), table["lengths"][block].values.to_numpy()
        found = stats.add(stream, (np.cumsum(lengths) - unended).tolist())
        if len(stream) != table["size"][block].as_py() or not all(
            np.array_equal(values, table[name][block].values) for name, values in found.items()
        ):
            return False
        unended += len(stream) - lengths.sum()
    return not unended
