"""Choose which of an export's weights are quantized and how, and say so in its config."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from longshard.dtensor import UserError
from longshard.storage import model_files
from longshard.storage.internal import E4M3, FP4, Scaling, fp8_block, quantization_settings

from ..files.weight_files import WeightFiles
from ..registry import spec_of
from ..spec import is_adapter, is_indexer, plain_name
from .json_files import Settings, read_json, write_json

QuantizedFormat = Literal["fp8", "source"]

_BLOCK = 128
_JOINED = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj", "gate_up_proj": "down_proj"}
_JOINED |= {"kv_a_proj_with_mqa": "q_a_proj", "kv_proj": "q_a_proj"}
"""Servers load each of these into one module with the projection beside it, so the two must have one format."""
_IN_LAYER = re.compile(r"\.\d+\.(?:transformer_layer\.)?(.*)")


class Quantization(NamedTuple):
    """How an export is quantized."""

    scalings: dict[str, Scaling]
    """The format of each quantized weight, by its key."""
    settings: Settings
    """The keys of `config.json` that describe it."""
    follows_source: bool
    """Whether the other tensors keep their dtypes in the source. Otherwise the weights among them are in bf16."""

    @property
    def has_powers_of_two(self) -> bool:
        """Whether new scale factors must be powers of two."""
        return bool((self.settings.get("quantization_config") or {}).get("scale_fmt") == "ue8m0")

    def write(self, folder: Path) -> None:
        """Add the settings to the folder's config."""
        write_json(folder / model_files.CONFIG, read_json(folder / model_files.CONFIG) | self.settings)


def quantized_format(dtype: object) -> QuantizedFormat | None:
    """Return the format that an export's `dtype` names, or `None` for a plain dtype. Raises `UserError` for neither."""
    if dtype in ("fp8", torch.float8_e4m3fn):
        return "fp8"
    if dtype == "source":
        return "source"
    if dtype in (None, torch.float64, torch.float32, torch.float16, torch.bfloat16):
        return None
    raise UserError(f'dtype must be a torch.dtype such as torch.bfloat16, or "fp8" or "source", not {dtype!r}.')


def quantized_in_releases(model: PreTrainedModel) -> list[str]:
    """List the names of the parameters that an FP8 release of this model would hold in FP8, without any wrappers."""
    spec = spec_of(model.config)
    routed = {weight for moe in spec.moes(model) for weight in moe.experts.parameters() if weight.ndim == 3}
    # Servers join the projections of linear attention with small ones that no release quantizes.
    left_out = {weight for layer in spec.layers(model) if layer.is_linear for weight in layer.attention.parameters()}
    linears = {module.weight for module in model.modules() if isinstance(module, nn.Linear)} - left_out
    suffixes = tuple(f".{suffix}.weight" for suffix in spec.quantized_modules)
    named = (
        (plain_name(name.replace("_orig_mod.", "")), p) for name, p in model.named_parameters() if not is_adapter(name)
    )
    return [
        name
        for name, weight in named
        if (weight in routed or (weight in linears and name.endswith(suffixes)))
        and spec.is_in_layer(name)
        and not (spec.is_fp32_parameter(name) or (spec.stores_indexers_apart and is_indexer(name)))
    ]


def choose_quantization(
    wanted: QuantizedFormat,
    model: PreTrainedModel,
    shapes: Mapping[str, tuple[int, ...]],
    names: Mapping[str, str],
    source: WeightFiles | None,
) -> Quantization:
    """Follow a quantized source, or else the type's releases.

    Args:
        wanted: With "fp8", a source's FP4 becomes FP8. With "source", every tensor keeps its format.
        model: The model that is exported.
        shapes: Those of the export's tensors, by their keys.
        names: For the keys of the model's own tensors, their names in the model.
        source: The folder that the model was loaded from, if the export has its keys.

    Raises:
        UserError: If "source" is wanted and there is none, or no weight can be stored in blocks of FP8.
    """
    if source is None and wanted == "source":
        raise UserError("The dtype 'source' needs a source that has the export's tensors. Choose fp8 or bf16.")
    if source is None or (wanted == "fp8" and not source.scalings):
        return _as_releases(model, shapes, names, [key for key in shapes if source and source.is_prediction_layer(key)])
    scalings = {key: each._replace(shape=shapes[key][-2:]) for key, each in source.scalings.items() if key in shapes}
    settings = quantization_settings(source.config)
    settings |= {key: source.config[key] for key in ("dtype", "torch_dtype") if key in source.config}
    if wanted == "fp8" and any(each.dtype == FP4 for each in scalings.values()):
        # Beside experts in FP8, vLLM reads all factors as fp32.
        block = tuple(fp8_block(source.config, source.folder))
        scalings |= {key: each._replace(dtype=E4M3, block=block) for key, each in scalings.items() if each.dtype == FP4}
        scalings = {key: each._replace(factor_dtype="F32") for key, each in scalings.items()}
        settings["expert_dtype"] = "fp8"
    return Quantization(scalings, settings, follows_source=True)


def _as_releases(
    model: PreTrainedModel,
    shapes: Mapping[str, tuple[int, ...]],
    names: Mapping[str, str],
    predictions: Collection[str],
) -> Quantization:
    spec, eligible = spec_of(model.config), set(quantized_in_releases(model))
    joined = defaultdict[object, list[str]](list)
    for key, name in names.items():
        # Without a GPU, transformers would take the codes of fused experts for their values.
        if name in eligible and key.endswith(".weight"):
            parent, _, own = name.removesuffix(".weight").rpartition(".")
            joined[parent, _JOINED.get(own, own)].append(key)
    # transformers infers the size of a block from the number of factors, and would misread a last, partial one.
    whole = (
        keys for keys in joined.values() if all(n <= _BLOCK or not n % _BLOCK for key in keys for n in shapes[key][-2:])
    )
    if not (keys := {key for each in whole for key in each}):
        raise UserError(
            f"FP8 needs blocks of {_BLOCK} by {_BLOCK}, which fit none of this model's matrices. Choose bf16."
        )
    keys |= _like_the_layers(keys, shapes, predictions)

    def scaling(key: str) -> Scaling:
        factors = key.removesuffix(".weight") + spec.factor_suffix
        return Scaling(factors, shapes[key][-2:], (_BLOCK, _BLOCK), E4M3, "F32")

    others = {
        key.rpartition(".")[0]
        for key, shape in shapes.items()
        if key not in keys and key.endswith(".weight") and len(shape) == 2
    }
    others |= {
        name.rpartition(".")[0] for key, name in names.items() if key not in keys and spec.expert_projections(name)
    }
    config: Settings = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [_BLOCK, _BLOCK],
    }
    config |= {"scale_fmt": spec.scale_format} if spec.scale_format else {}
    settings: Settings = {
        "quantization_config": config | {"modules_to_not_convert": sorted({*others, spec.paths.head})}
    }
    if spec.released_as == "fp4":
        settings["expert_dtype"] = "fp8"
    return Quantization({key: scaling(key) for key in keys}, settings, follows_source=False)


def _like_the_layers(
    quantized: Collection[str], shapes: Mapping[str, tuple[int, ...]], predictions: Collection[str]
) -> set[str]:
    """Find the weights of a prediction layer that the model's own layers hold in FP8."""

    def role(key: str) -> object:
        return (inside := _IN_LAYER.search(key)) and (inside[1], shapes[key])

    roles = set(map(role, quantized)) - {None}
    return {key for key in predictions if role(key) in roles}
