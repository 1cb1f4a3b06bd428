"""`RoutingBiasCallback`, which balances the experts' load in a trainer."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from typing_extensions import override

from longshard.dtensor import UserError
from longshard.train import ParallelOutput, parallel_state, update_routing_bias
from longshard.train.internal import adapter_of


class RoutingBiasCallback(TrainerCallback):
    """Calls `longshard.train.update_routing_bias` after each optimizer step, with the load of that step's batches.

    The bias stays as it is in stage `dense`, which trains only the indexers.

    Args:
        rate: The size of one update. DeepSeek-V3 used the default.

    Raises:
        UserError: If the rate is not positive and finite. When training begins, also if the routers have no bias, or
            the model has an adapter, which could not hold it.
    """

    def __init__(self, rate: float = 1e-3) -> None:
        if not 0 < rate < math.inf:
            raise UserError(f"rate must be positive and finite, not {rate}.")
        self._rate = rate
        self._loads: list[Tensor] = []
        self._hook: RemovableHandle | None = None

    @override
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        model = kwargs["model"]
        if not ((spec := parallel_state(model).spec).routing_bias and spec.moes(model)):
            raise UserError(f"This {spec.model_type} model has no routing bias. Leave RoutingBiasCallback out.")
        if adapter_of(model):
            raise UserError("An adapter cannot hold the routing bias. Leave out RoutingBiasCallback or LoRA.")

    @override
    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._stop_counting()  # a step before may have failed
        self._hook = kwargs["model"].register_forward_hook(self._count)

    @override
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if (loads := self._stop_counting()) and parallel_state(kwargs["model"]).stage.trains_model:
            update_routing_bias(kwargs["model"], torch.stack(loads).sum(0), self._rate)

    def _count(self, _model: nn.Module, _args: object, output: ParallelOutput) -> None:
        if torch.is_grad_enabled() and output.expert_load is not None:  # and so not for a reference model
            self._loads.append(output.expert_load)

    def _stop_counting(self) -> list[Tensor]:
        if self._hook is not None:
            self._hook.remove()
        loads, self._loads, self._hook = self._loads, [], None
        return loads
