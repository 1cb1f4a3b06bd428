"""transformers' `Trainer` for a parallelized model, and the mixin that adapts its subclasses."""

import transformers

from .mixin import ParallelTrainerMixin
from .routing_bias_callback import RoutingBiasCallback
from .stage_callback import StageCallback

__all__ = ["ParallelTrainerMixin", "RoutingBiasCallback", "StageCallback", "Trainer"]


class Trainer(ParallelTrainerMixin, transformers.Trainer):
    """`transformers.Trainer` for a parallelized model. It takes the same arguments.

    `ParallelTrainerMixin` says what differs.
    """
