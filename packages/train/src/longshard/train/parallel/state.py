"""What `parallelize` has made of a model. It is kept in an attribute, since other libraries replace `forward`."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from longshard.dtensor import UserError
from longshard.models import ModelSpec, Sizes

from ..stages import Stage
from .freezing import Freezer

ATTRIBUTE = "longshard_state"


@dataclass(eq=False)
class ParallelState:
    """The settings of a parallelized model. Change the stage with `set_stage`, and nothing else."""

    mesh: DeviceMesh
    group: dist.ProcessGroup
    """All ranks of the mesh."""
    spec: ModelSpec
    sizes: Sizes
    stage: Stage
    indexer_loss_weight: float
    refetch_keys: bool
    freezer: Freezer
    first_stage: Stage
    """The stage that `parallelize` was given."""
    offload_activations: bool = False
    stage_was_set: bool = False
    """Whether `set_stage` has been called since."""
    routing_bias_moved: bool = False
    """Whether the routing bias is no longer the one that the model was loaded with."""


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
    return state
