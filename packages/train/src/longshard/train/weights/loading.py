"""Build a model without weights, shard it, and let each rank read only what it holds."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedConfig, PreTrainedModel

from longshard.collectives import agree, failing_together
from longshard.dtensor import UserError, join_dims, mesh_device
from longshard.fully_shard import load_into_param, local_part, offloads
from longshard.kernels.internal import Packing
from longshard.models import build_on_meta, read_config
from longshard.models.internal import (
    SCORE_HEAD,
    WeightFiles,
    added_heads,
    check_weights,
    find_snapshot,
    set_added_heads,
    stored_tensors,
    yarn,
)
from longshard.storage import row_chunks

from ..lora.token_rows import reset_token_rows
from ..modules.packed_weights import pack_frozen, stored_packings
from ..options import ParallelOptions
from ..parallel.parallelize import adapt, distribute
from ..state import parallel_state
from .pieces import Piece, pieces_of


def load_pretrained(
    name: str | Path,
    mesh: DeviceMesh,
    *,
    revision: str | None = None,
    dtype: torch.dtype = torch.float32,
    trainable: bool = True,
    keep_quantized: bool = True,
    score_outputs: int = 0,
    extend_context: int | None = None,
    original_context: int | None = None,
    **options: Any,
) -> PreTrainedModel:
    """Load a model and parallelize it, without holding the whole model on any rank. Every rank calls this.

    The result is that of transformers' `from_pretrained` followed by `parallelize`.

    Args:
        name: A folder or a hub name. The indexers that `convert` has added to it are loaded too.
        mesh: The result of `longshard.dtensor.init_mesh`.
        revision: For a hub name, a branch, a tag or a commit. The default is `main`. The model's exports take their
            files from the same commit, and an adapter records it.
        dtype: The dtype that the model comes in. Weights that may train are held in at least fp32, and the others in
            this dtype.
        trainable: With `False`, all weights are frozen, so a model that only evaluates takes no fp32 master weights.
        keep_quantized: Whether the FP8 and FP4 weights that `lora` or `trainable=False` freezes stay in that format, as
            parameters of bytes. Each is upcast to `dtype` only while it is used. Otherwise they are upcast now, as
            all that may train are, and you can read and unfreeze them like any other.
        score_outputs: If above 0, the model gets a linear head `score` with so many outputs, for values or rewards. It
            starts at zero, unless the files have one. An export with such a head loads with it, without this argument.
        extend_context: Extend the model's context to this many positions, with `longshard.models.extend_context`.
        original_context: The length that this extension counts from. The default is what the model's config states.
        **options: The fields of `ParallelOptions`, as for `parallelize`.

    Returns:
        The parallelized model.

    Raises:
        UserError: If `parallelize` refuses the model, its context cannot be extended, or a weight is missing,
            unexpected or of another shape.
    """
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise UserError(f"dtype must be a floating-point torch.dtype, such as torch.bfloat16, not {dtype!r}.")
    if type(score_outputs) is not int or score_outputs < 0:
        raise UserError(f"score_outputs must be a number of outputs, such as 1, not {score_outputs!r}.")
    name, given = expand_home(name), ParallelOptions(**options)
    snapshot = find_snapshot(name, revision)
    config = read_config(snapshot or name)
    config.name_or_path = str(name)
    if extend_context is not None:
        config = yarn.extend_context(config, extend_context, original=original_context)
    elif original_context is not None:
        raise UserError("original_context needs extend_context.")
    if score_outputs and added_heads(config).get(SCORE_HEAD, {}).get("out_features") != score_outputs:
        set_added_heads(config, added_heads(config) | {SCORE_HEAD: {"out_features": score_outputs, "bias": False}})
    model, commit = build(config, mesh, dtype, given, trainable=trainable), snapshot.name if snapshot else None
    agree(group := join_dims(mesh).get_group(), {"the model's commit on the hub": commit})
    with failing_together(group):  # it may download them
        files = WeightFiles(find_snapshot(name, commit, with_weights=True) or name)
    allocate(model, mesh, given, stored_packings(model, files) if keep_quantized else {})
    parallel_state(model).snapshot = snapshot
    new = {f"{SCORE_HEAD}.weight"} - files.entries.keys() if score_outputs else set()
    read_weights(model, files, new)
    return model


def expand_home(name: str | Path) -> str | Path:
    """Replace a leading `~` in a folder's name. A hub name is returned as it is."""
    return Path(name).expanduser() if str(name).startswith("~") else name


def build(
    config: PreTrainedConfig, mesh: DeviceMesh, dtype: torch.dtype, options: ParallelOptions, *, trainable: bool = True
) -> PreTrainedModel:
    """Build a model on the meta device, with its adapter. It raises whatever `parallelize` would."""
    model = build_on_meta(config, dtype, prediction=options.prediction_loss_weight > 0).requires_grad_(trainable)
    adapt(model, mesh, options)
    return model


def allocate(
    model: PreTrainedModel, mesh: DeviceMesh, options: ParallelOptions, packings: Mapping[str, Packing]
) -> None:
    """Parallelize a result of `build`, and allocate its weights without initializing them.

    Those that `packings` names are packed, if they are frozen.
    """
    pack_frozen(model, packings)
    distribute(model, mesh, options)
    device = mesh_device(mesh)
    home = torch.device("cpu") if offloads(options.offload_policy) else device
    for parameter in model.parameters():
        if parameter.is_meta:  # an adapter has its initial values already
            load_into_param(parameter, torch.empty_like(local_part(parameter), device=home))
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_meta:
                setattr(module, name, torch.empty_like(buffer, device=device))
    state = parallel_state(model)
    state.freezer.hold(state.stage)  # to watch the parameters that have just left the meta device


def read_weights(model: PreTrainedModel, files: WeightFiles, new: Collection[str] = ()) -> None:
    """Fill an allocated model. Each rank reads its own rows, and waits for the others while they make progress.

    The parameters that `new` names are not in the files, and become zeros.
    """
    with failing_together(parallel_state(model).group):
        for piece in matching_pieces(model, files, new):
            for rows in row_chunks(piece.own_rows, piece.shape):
                piece.local(rows).copy_(torch.zeros(()) if piece.name in new else _read(files, piece, rows))
    reset_token_rows(model)


def _read(files: WeightFiles, piece: Piece, rows: slice) -> Tensor:
    expert = piece.expert if piece.fused else None
    if piece.packing is None:
        return files.read(piece.key, rows, expert)
    codes, factors = files.read_quantized(piece.key, rows, expert)
    return piece.packing.pack(codes, files.scalings[piece.key].for_each_row(factors, rows))


def matching_pieces(model: PreTrainedModel, files: WeightFiles, new: Collection[str] = ()) -> list[Piece]:
    """List the model's pieces. Raises `UserError` unless the files hold exactly these, except for the `new` ones."""
    check_weights(model, files, is_new=new.__contains__)
    return list(pieces_of(model, stored_tensors(model, files.entries)))
