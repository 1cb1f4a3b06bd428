"""The state of a parallelized model. It is kept in an attribute, since other libraries replace `forward`."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from longshard.dtensor import UserError
from longshard.models import ModelSpec, Sizes

from .freezing import Freezer
from .options import ParallelOptions, default_precision
from .stages import Stage

ATTRIBUTE = "longshard_state"


@dataclass(eq=False, kw_only=True)
class ParallelState(ParallelOptions):
    """A parallelized model's options and state. Treat them as read-only, and change the stage with `set_stage`.

    Attributes:
        mesh: The mesh that the model is spread over.
        group: The process group of all ranks of the mesh.
        spec: What is particular to the model's type.
        sizes: The model's sizes, as its spec reads them from the config.
        dtype: The dtype that the weights came in. Those that may train are held in at least fp32.
        stage: The present stage.
        freezer: Keeps track of which parameters may train.
        first_stage: The stage that `parallelize` was given.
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
    freezer: Freezer
    first_stage: Stage
    stage_was_set: bool = False
    routing_bias_moved: bool = False
    replaced: bool = False
    snapshot: Path | None = None

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype that the model computes in, outside autocast."""
        return (self.mp_policy or default_precision(self.mesh.device_type, self.dtype)).param_dtype or self.dtype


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
