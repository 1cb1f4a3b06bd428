"""Build a model without weights, shard it, and let each rank read only what it holds."""

from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from longshard.dtensor import mesh_device
from longshard.fully_shard import MixedPrecisionPolicy, OffloadPolicy, load_into_param, local_part, offloads

from ..models.families import family_of
from ..models.parallelize import parallelize
from ..models.units import is_kept_wide
from .pieces import Piece, pieces_of
from .weight_files import WeightFiles, row_chunks

if TYPE_CHECKING:
    from peft import LoraConfig

_BUILT_IN_KERNELS = (None, "auto", "eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm")


class ParallelOptions(TypedDict, total=False):
    stage: str
    indexer_loss_weight: float
    mp_policy: MixedPrecisionPolicy | None
    offload_policy: OffloadPolicy | None
    activation_checkpointing: bool
    refetch_keys: bool
    ep: int
    lora: "LoraConfig | None"


def load_pretrained(
    name: str | Path, mesh: DeviceMesh, *, dtype: torch.dtype = torch.float32, **options: Unpack[ParallelOptions]
) -> PreTrainedModel:
    """`parallelize(from_pretrained(name), mesh, **options)`, without the whole model on any rank.

    `name` is a folder or a hub name. Block-scaled FP8 weights are widened to `dtype`.
    """
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"dtype must be a floating-point torch.dtype, such as torch.bfloat16, not {dtype!r}.")
    config = read_config(name)
    files = WeightFiles(name)
    model = allocate(config, mesh, dtype, options)
    read_weights(model, files)
    return model


def read_config(name: str | Path) -> PreTrainedConfig:
    """From a folder, a hub name or the file itself. Quantized weights are widened as they are read."""
    config = read_config_as_saved(name)
    vars(config).pop("quantization_config", None)
    return config


def read_config_as_saved(name: str | Path) -> PreTrainedConfig:
    path = Path(name)
    is_local = isinstance(name, Path) or name.startswith((".", "/")) or name.count("/") > 1 or path.exists()
    if is_local and not (path.is_file() or (path / "config.json").is_file()):
        advice = f" Its trained model is {path / 'model'}." * (path / "model/config.json").is_file()
        raise ValueError(f"{name} is not a folder with a config.json.{advice}")
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except StrictDataclassError as error:
        raise ValueError(f"The config.json of {name} is not valid. {error}") from error
    family_of(config)
    # transformers downloads and runs a kernel that a config names, whatever `trust_remote_code` says.
    for option in ("attn_implementation", "experts_implementation"):
        if (kernel := getattr(config, f"_{option}")) not in _BUILT_IN_KERNELS:
            raise ValueError(f"{option}={kernel!r} may run code from the hub. Take it out of the model's config.json.")
    return config


def build_on_meta(config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    with torch.device("meta"):
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, module in model.named_modules():
        if is_kept_wide(name):
            module.to(torch.promote_types(dtype, torch.float32))
    return model


def allocate(
    config: PreTrainedConfig, mesh: DeviceMesh, dtype: torch.dtype, options: ParallelOptions
) -> PreTrainedModel:
    """A parallelized model whose weights are yet to be written."""
    model, device = parallelize(build_on_meta(config, dtype), mesh, **options), mesh_device(mesh)
    home = torch.device("cpu") if offloads(options.get("offload_policy")) else device
    for parameter in model.parameters():
        if parameter.is_meta:  # an adapter is not
            load_into_param(parameter, torch.empty_like(local_part(parameter), device=home))
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_meta:
                setattr(module, name, torch.empty_like(buffer, device=device))
    return model


def read_weights(model: nn.Module, files: WeightFiles) -> None:
    for piece in matching_pieces(model, files):
        for rows in row_chunks(piece.own_rows, piece.shape):
            piece.local(rows).copy_(files.read(piece.key, rows, piece.expert if piece.fused else None))


def matching_pieces(model: nn.Module, files: WeightFiles) -> list[Piece]:
    """The model's pieces, if the files hold just these, in these shapes."""
    pieces = list(pieces_of(model, kept_fused=files.entries))
    wanted = {piece.key: tuple(piece.tensor.shape) if piece.fused else piece.shape for piece in pieces}
    found = {key: entry.shape for key, entry in files.entries.items() if not files.is_prediction_layer(key)}
    if _HEAD not in wanted and found.get(_HEAD) == found.get(_EMBEDDING) and _is_copy(files, _HEAD, _EMBEDDING):
        del found[_HEAD]
    resized = [
        f"{key} is {list(found[key])}, not {list(wanted[key])}"
        for key in wanted
        if found.get(key, wanted[key]) != wanted[key]
    ]
    faults = {
        "Missing": sorted(wanted.keys() - found),
        "Unexpected": sorted(found.keys() - wanted),
        "Wrong shape": resized,
    }
    lines = [
        f"{fault} ({len(keys)}): {'; '.join(keys[:8])}{'; ...' * (len(keys) > 8)}"
        for fault, keys in faults.items()
        if keys
    ]
    if lines:
        raise ValueError("\n".join([f"The weights in {files.folder} do not match its config.json.", *lines]))
    return pieces


_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def _is_copy(files: WeightFiles, key: str, original: str) -> bool:
    """Some writers store a tied weight under both its names."""
    if key not in files.entries:
        return False
    shape = files.entries[key].shape
    return all(
        torch.equal(files.read(key, rows), files.read(original, rows)) for rows in row_chunks(range(shape[0]), shape)
    )
