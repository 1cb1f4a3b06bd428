"""Build a model without weights, shard it, and let each rank read only what it holds."""

from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

import torch
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedConfig, PreTrainedModel

from longshard.collectives import failing_together
from longshard.dtensor import UserError, mesh_device
from longshard.fully_shard import MixedPrecisionPolicy, OffloadPolicy, load_into_param, local_part, offloads
from longshard.models import build_on_meta, read_config
from longshard.models.stored_tensors import check_weights
from longshard.models.weight_files import WeightFiles, row_chunks

from ..parallel.parallelize import parallelize
from ..parallel.state import parallel_state
from .pieces import Piece, pieces_of

if TYPE_CHECKING:
    from peft import LoraConfig


class ParallelOptions(TypedDict, total=False):
    """The keywords of `parallelize`."""

    stage: str
    indexer_loss_weight: float
    mp_policy: MixedPrecisionPolicy | None
    offload_policy: OffloadPolicy | None
    activation_checkpointing: bool
    offload_activations: bool
    refetch_keys: bool
    ep: int
    lora: "LoraConfig | None"


def load_pretrained(
    name: str | Path, mesh: DeviceMesh, *, dtype: torch.dtype = torch.float32, **options: Unpack[ParallelOptions]
) -> PreTrainedModel:
    """`parallelize(from_pretrained(name), mesh, **options)`, without the whole model on any rank.

    Args:
        name: A folder or a hub name. The indexers that `convert` has added to it are loaded too.
        mesh: The result of `longshard.dtensor.init_mesh`.
        dtype: Of the parameters. Block-scaled FP8 and FP4 weights are upcast to it.
        **options: The keywords of `parallelize`.

    Returns:
        The parallelized model.

    Raises:
        UserError: If `parallelize` refuses the model, or a weight is missing, unexpected or of another shape.
    """
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise UserError(f"dtype must be a floating-point torch.dtype, such as torch.bfloat16, not {dtype!r}.")
    name = expanded(name)
    config = read_config(name)
    model = allocate(config, mesh, dtype, options)
    with failing_together(parallel_state(model).group):  # it may download them
        files = WeightFiles(name)
    read_weights(model, files)
    return model


def expanded(name: str | Path) -> str | Path:
    """A folder's or a hub model's name, with `~` replaced."""
    return Path(name).expanduser() if str(name).startswith("~") else name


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
    state = parallel_state(model)
    state.freezer.hold(state.stage)  # to watch the parameters that have just left the meta device
    return model


def read_weights(model: PreTrainedModel, files: WeightFiles) -> None:
    """Fill an allocated model. Each rank reads its own rows, and waits for the others while they make progress."""
    with failing_together(parallel_state(model).group):
        for piece in matching_pieces(model, files):
            for rows in row_chunks(piece.own_rows, piece.shape):
                piece.local(rows).copy_(files.read(piece.key, rows, piece.expert if piece.fused else None))


def matching_pieces(model: PreTrainedModel, files: WeightFiles) -> list[Piece]:
    """The model's pieces, if the files hold just these, in these shapes."""
    check_weights(model, files)
    return list(pieces_of(model, files.entries))
