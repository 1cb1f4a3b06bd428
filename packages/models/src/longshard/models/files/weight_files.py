"""Read a Hugging Face folder's safetensors files, a few rows at a time."""

import hashlib
import json
import math
import re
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
from longshard.storage.folders.contents import INDEX, SINGLE
from longshard.storage.tensors.quantization import find_scalings

from ..registry import find_spec
from . import indexer_files

_COPY = re.compile(r"\.\d+\.(?:(embed_tokens|emb\.tok_emb)|(?:shared_head\.)?head)\.weight$")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


class TensorInfo(NamedTuple):
    """Where a tensor is stored, and how."""

    file: Path
    shape: tuple[int, ...]
    """The shape after dequantizing. FP4 stores two values in a byte, so its stored shape differs."""
    dtype: str
    """The stored dtype, as safetensors names it."""


class WeightFiles:
    """The tensors of a model's folder, with those of its added indexers. Nothing but safetensors and JSON is read.

    Args:
        name: A folder or a hub name.

    Raises:
        UserError: If a file is missing or damaged, or the weights are quantized other than in blocks of FP8 or FP4.
    """

    def __init__(self, name: str | Path) -> None:
        if Path(name).is_file():
            raise UserError(f"{name} is a file. Name the model's folder.")
        is_folder = Path(name).is_dir()
        self.folder = Path(name if is_folder else _download(str(name)))
        config = json.loads((self.folder / "config.json").read_bytes())
        self._config = json.dumps(config, sort_keys=True)
        quantization = config.get("quantization_config") or {}
        if (method := quantization.get("quant_method", "fp8")) != "fp8":
            raise UserError(f"{name} is quantized with {method}. Only DeepSeek's blocks of FP8 and FP4 are read.")
        block = quantization.get("weight_block_size") or [128, 128]
        if not isinstance(block, list) or len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
            raise UserError(f"In {name}, weight_block_size must be two positive integers, not {block!r}.")
        self.files = self._list_files()
        if (indexers := self.folder / indexer_files.WEIGHTS).exists():
            self.files.append(indexers)
            self._config += "".join(settings.read_text() for settings in indexers.parent.glob("config.json"))
        found = {key: entry for file in self.files for key, entry in _read_header(file)}
        # Older checkpoints store RoPE's frequencies, which transformers computes from the config.
        found = {key: entry for key, entry in found.items() if not key.endswith("rotary_emb.inv_freq")}
        try:
            self._scalings = find_scalings({key: (entry.shape, entry.dtype) for key, entry in found.items()}, block)
        except UserError as error:
            raise UserError(f"The weights in {name} are damaged, or in an unknown format. {error}") from error
        self._factor_files = {key: found.pop(each.factors).file for key, each in self._scalings.items()}
        found |= {key: found[key]._replace(shape=each.shape) for key, each in self._scalings.items()}
        spec = find_spec(str(config.get("model_type")))
        self._prediction_prefixes = spec.prediction_prefixes if spec else ()
        layers = config.get("num_hidden_layers", math.inf)
        # DeepSeek's architectures have one prediction layer unless the config says otherwise.
        count = config.get("num_nextn_predict_layers", int("kv_lora_rank" in config)) or 0
        self._prediction_layers = {layers + extra for extra in range(count)}
        self._prediction_layers |= {n for key in found if ".eh_proj." in key and (n := _layer_of(key)) >= layers}
        self.entries = found
        """Every stored tensor by its key, except for the scale factors of quantized weights."""

    def is_quantized(self, key: str) -> bool:
        """Whether the weight under this key is stored in blocks of FP8 or FP4."""
        return key in self._scalings

    def is_prediction_layer(self, key: str) -> bool:
        """Whether a key belongs to a layer for multi-token prediction, which transformers does not build."""
        if self._prediction_prefixes:
            return key.startswith(self._prediction_prefixes)
        return _layer_of(key) in self._prediction_layers

    def original_of(self, key: str) -> str | None:
        """For a prediction layer's copy of the embedding or the head, return the original's parameter name."""
        if not (self.is_prediction_layer(key) and (copy := _COPY.search(key))):
            return None
        return "model.embed_tokens.weight" if copy[1] else "lm_head.weight"

    def contradictions(self) -> list[str]:
        """Return an error sentence if `config.json` gives the number of experts twice, with different values."""
        config = json.loads((self.folder / "config.json").read_bytes())
        counts = {key: config[key] for key in _EXPERT_COUNTS if config.get(key) is not None}
        given = " and ".join(f"{key}={count}" for key, count in counts.items())
        advice = "transformers reads these keys as one number, so delete the stale one."
        return [f"It has {given}. {advice}"] if len(set(counts.values())) > 1 else []

    def read(self, key: str, rows: slice, expert: int | None = None) -> Tensor:
        """Read rows of a tensor, or of one `expert` in a fused tensor. A quantized weight is dequantized to fp32."""
        values = _read_rows(self.entries[key].file, key, rows if expert is None else (expert, rows))
        if (scaling := self._scalings.get(key)) is None:
            return values
        factors = _read_rows(self._factor_files[key], scaling.factors, scaling.factor_rows(rows))
        values = scaling.dequantize(values, factors, rows)
        if not values.sum().isfinite():
            raise UserError(f"{key} in {self.folder} is damaged: with {scaling.factors}, its values are not finite.")
        return values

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
        for one_per_rank in zip_longest(*gather_on_first(group, own), fillvalue=b""):
            digest.update(b"".join(one_per_rank))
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


def _read_header(file: Path) -> list[tuple[str, TensorInfo]]:
    try:
        with safe_open(file, "pt") as tensors:
            slices = {key: tensors.get_slice(key) for key in tensors.keys()}  # noqa: SIM118
            return [(key, TensorInfo(file, tuple(part.get_shape()), part.get_dtype())) for key, part in slices.items()]
    except (SafetensorError, OSError) as error:
        raise UserError(f"{file} cannot be read ({error}). Download it again.") from error


def _first_rows(file: Path) -> bytes:
    with safe_open(file, "pt") as tensors:
        rows = (tensors.get_slice(key)[:1] for key in sorted(tensors.keys()))
        return b"".join(row.flatten().view(torch.uint8).numpy().tobytes() for row in rows)


def _read_rows(file: Path, key: str, rows: slice | tuple[int, slice]) -> Tensor:
    # The file is opened for each read, because its mapped pages count as this process's memory until it is closed.
    with safe_open(file, "pt") as tensors:
        values: Tensor = tensors.get_slice(key)[rows]
        return values
