"""Read a Hugging Face folder's safetensors files, a few rows at a time."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from longshard.collectives import failing_together, gather_objects
from longshard.collectives.agreement import gather_on_first
from longshard.dtensor import UserError

from . import indexer_files

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
SCALE = "_scale_inv"
"""Appended to an FP8 weight's key, it names the factors of its blocks."""

_CHUNK = 2**21
"""Values that are in memory at once."""
_SHARED = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def row_chunks(rows: range, shape: tuple[int, ...]) -> Iterator[slice]:
    """Cut `rows` of a tensor of this shape into slices that are small enough to hold."""
    step = max(1, _CHUNK // max(1, math.prod(shape[1:])))
    return (slice(first, min(first + step, rows.stop)) for first in rows[::step])


class Entry(NamedTuple):
    """Where a tensor is stored, and how."""

    file: Path
    shape: tuple[int, ...]
    dtype: str
    """As safetensors names it."""

    @property
    def is_fp8(self) -> bool:
        return self.dtype.startswith("F8")


class WeightFiles:
    """The tensors of a model's folder, with those of its added indexers. Nothing but safetensors and JSON is read.

    Args:
        name: A folder or a hub name.

    Raises:
        UserError: If a file is missing or damaged, or the weights are quantized other than as block-scaled FP8.
    """

    def __init__(self, name: str | Path) -> None:
        if Path(name).is_file():
            raise UserError(f"{name} is a file. Name the model's folder.")
        is_folder = Path(name).is_dir()
        self.folder = Path(name if is_folder else _download(str(name)))
        config = json.loads((self.folder / "config.json").read_bytes())
        self._config = json.dumps(config, sort_keys=True)
        quantization = config.get("quantization_config") or {}
        if quantization.get("quant_method", "fp8") != "fp8":
            raise UserError(f"{name} is quantized with {quantization['quant_method']}. Only block-scaled FP8 is read.")
        self._block = quantization.get("weight_block_size") or (128, 128)
        self.files = self._list_files()
        if (indexers := self.folder / indexer_files.WEIGHTS).exists():
            self.files.append(indexers)
            self._config += "".join(settings.read_text() for settings in indexers.parent.glob("config.json"))
        found = {key: entry for file in self.files for key, entry in _read_header(file)}
        # Older checkpoints store RoPE's frequencies, which transformers computes from the config.
        found = {key: entry for key, entry in found.items() if not key.endswith("rotary_emb.inv_freq")}
        self._scales = {
            key: found.pop(key + SCALE, None)
            for key, entry in list(found.items())
            if entry.is_fp8 and not key.endswith(SCALE)
        }
        layers = config.get("num_hidden_layers", math.inf)
        # DeepSeek's architectures have one prediction layer unless the config says otherwise.
        count = config.get("num_nextn_predict_layers", int("kv_lora_rank" in config)) or 0
        self._prediction_layers = {layers + extra for extra in range(count)}
        self._prediction_layers |= {n for key in found if ".eh_proj." in key and (n := _layer_of(key)) >= layers}
        self.entries = found
        """Every tensor but the FP8 factors."""
        for key, scale in self._scales.items():
            blocks = tuple(-(-size // block) for size, block in zip(found[key].shape, self._block, strict=False))
            if scale is None or scale.shape != blocks or len(found[key].shape) != 2:
                raise UserError(f"The FP8 weight {key} needs {key}{SCALE} of shape {list(blocks)}, which {name} lacks.")

    def is_prediction_layer(self, key: str) -> bool:
        """The multi-token prediction layer follows the last one. transformers does not build it."""
        return _layer_of(key) in self._prediction_layers

    def original_of(self, key: str) -> str | None:
        """For the prediction layer's copy of the embedding or of the head, the key of the model's own."""
        return _SHARED.get(key.split(".", 3)[-1]) if self.is_prediction_layer(key) else None

    def contradictions(self) -> list[str]:
        """Sentences on settings that `config.json` gives under several names with different values."""
        config = json.loads((self.folder / "config.json").read_bytes())
        counts = {key: config[key] for key in _EXPERT_COUNTS if config.get(key) is not None}
        given = " and ".join(f"{key}={count}" for key, count in counts.items())
        advice = "transformers reads these keys as one number, so delete the stale one."
        return [f"It has {given}. {advice}"] if len(set(counts.values())) > 1 else []

    def read(self, key: str, rows: slice, expert: int | None = None) -> Tensor:
        """FP8 comes back in fp32, with its factors applied. `expert` picks one from a key that holds them all."""
        values = _read_rows(self.entries[key].file, key, rows if expert is None else (expert, rows))
        if (scale := self._scales.get(key)) is None:
            return values
        factors = _read_rows(scale.file, key + SCALE, slice(None)).float()
        factors = factors[torch.arange(rows.start, rows.stop) // self._block[0]].repeat_interleave(self._block[1], 1)
        return values.float().mul_(factors[:, : values.shape[1]])

    def digest(self, group: dist.ProcessGroup | None = None) -> str:
        """Identify the model by its config and by every tensor's first row, without reading terabytes.

        Args:
            group: Ranks that share the reading, and all make this call. The result does not depend on them.

        Returns:
            A SHA-256, in hexadecimal.

        Raises:
            UserError: On every rank, if a file cannot be read.
        """
        digest = hashlib.sha256(self._config.encode())
        if group is None:
            for file in self.files:
                digest.update(_first_rows(file))
            return digest.hexdigest()
        with failing_together(group):
            own = list(map(_first_rows, self.files[group.rank() :: group.size()]))
        for turn in zip_longest(*gather_on_first(group, own), fillvalue=b""):
            digest.update(b"".join(turn))
        return gather_objects(group, digest.hexdigest())[0]

    def _list_files(self) -> list[Path]:
        if (self.folder / SINGLE).exists():  # transformers prefers it too
            return [self.folder / SINGLE]
        if not (self.folder / INDEX).exists():
            raise UserError(f"{self.folder} has neither {SINGLE} nor {INDEX}. Pickled weights are not read.")
        try:
            names = set(json.loads((self.folder / INDEX).read_bytes())["weight_map"].values())
            return [self.folder / name for name in sorted(names)]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{self.folder / INDEX} is damaged ({error!r}). Download it again.") from error


def _download(name: str) -> str:
    # Mistral's repositories hold their weights a second time, in the format of its own library.
    return snapshot_download(name, allow_patterns=["*.safetensors", "*.json"], ignore_patterns=["consolidated*"])


def _layer_of(key: str) -> int:
    layer = re.match(r"model\.layers\.(\d+)\.", key)
    return int(layer[1]) if layer else -1


def _read_header(file: Path) -> list[tuple[str, Entry]]:
    try:
        with safe_open(file, "pt") as tensors:
            slices = {key: tensors.get_slice(key) for key in tensors.keys()}  # noqa: SIM118
            return [(key, Entry(file, tuple(part.get_shape()), part.get_dtype())) for key, part in slices.items()]
    except (SafetensorError, OSError) as error:
        raise UserError(f"{file} cannot be read ({error}). Download it again.") from error


def _first_rows(file: Path) -> bytes:
    with safe_open(file, "pt") as tensors:
        rows = (tensors.get_slice(key)[:1] for key in sorted(tensors.keys()))
        return b"".join(row.flatten().view(torch.uint8).numpy().tobytes() for row in rows)


def _read_rows(file: Path, key: str, rows: slice | tuple[int, slice]) -> Tensor:
    # Opened each time: the pages of a mapped file count as this process's memory until it is closed.
    with safe_open(file, "pt") as tensors:
        values: Tensor = tensors.get_slice(key)[rows]
        return values
