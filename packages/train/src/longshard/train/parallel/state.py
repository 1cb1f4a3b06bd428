"""The state of a parallelized model. It is kept in an attribute, since other libraries replace `forward`."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from longshard.dtensor import UserError
from longshard.fully_shard import MixedPrecisionPolicy, OffloadPolicy
from longshard.models import ModelSpec, Sizes

from ..stages import Stage
from .freezing import Freezer

ATTRIBUTE = "longshard_state"


@dataclass(eq=False)
class ParallelState:
    """The settings of a parallelized model. Treat them as read-only, and change the stage with `set_stage`.

    Attributes:
        mesh: The mesh that the model is spread over.
        group: The process group of all ranks of the mesh.
        spec: What is particular to the model's type.
        sizes: The model's sizes, as its spec reads them from the config.
        dtype: The dtype that the weights came in. Those that may train are held in at least fp32.
        stage: The present stage.
        indexer_loss_weight: As given to `parallelize`.
        refetch_keys: As given to `parallelize`.
        freezer: Keeps track of which parameters may train.
        first_stage: The stage that `parallelize` was given.
        offload_activations: As given to `parallelize`.
        mp_policy: As given to `parallelize`.
        offload_policy: As given to `parallelize`.
        ep: As given to `parallelize`.
        stage_was_set: Whether `set_stage` has been called.
        routing_bias_moved: Whether the routing bias differs from the one that the model was loaded with.
        replaced: Whether a trainer has moved the weights to a new model that has an adapter.
        snapshot: If `load_pretrained` has read the model from the hub, the folder of that commit in the hub's cache.
    """

    mesh: DeviceMesh
    group: dist.ProcessGroup
    spec: ModelSpec
    sizes: Sizes
    dtype: torch.dtype
    stage: Stage
    indexer_loss_weight: float
    refetch_keys: bool
    freezer: Freezer
    first_stage: Stage
    offload_activations: bool = False
    mp_policy: MixedPrecisionPolicy | None = None
    offload_policy: OffloadPolicy | None = None
    ep: int = 1
    stage_was_set: bool = False
    routing_bias_moved: bool = False
    replaced: bool = False
    snapshot: Path | None = None


def parallel_state(model: nn.Module) -> ParallelState:
    """Read a parallelized model's mesh, stage and other settings.

    Args:
        model: What `parallelize` or `load_pretrained` returned.

    Returns:
        Its state.

    Raises:
        UserError: If the model is not parallelized.
    """
    state = getattr(model, ATTRIBUTE, None)
    if not isinstance(state, ParallelState):
        raise UserError("This takes a parallelized model: one that went through parallelize or load_pretrained.")
    if state.replaced:
        raise UserError("This model lacks the adapter that the trainer made from peft_config. Use trainer.model.")
    return state
