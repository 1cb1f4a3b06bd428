"""`StageCallback`, which takes a trainer through the stages."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from typing_extensions import override

from longshard.dtensor import UserError
from longshard.train import parallel_state, set_stage
from longshard.train.stages import Stage


class StageCallback(TrainerCallback):
    """Changes the model's stage at given steps. A resumed run enters the stage of its step.

    Early stopping and `load_best_model_at_end` begin afresh with each stage, and wait for the end of a warm-up.

    Args:
        stages: The stages, each under the number of optimizer steps after which it begins. `{0: "dense", 100:
            "sparse"}` warms the indexers up for 100 steps. Before the first entry, the model keeps its own stage.
        learning_rates: The peak learning rates of stages that need their own, such as `{"dense": 1e-3}`. The others
            have the trainer's. The trainer's schedule still spans the whole run, and scales them all.

    Raises:
        UserError: If a step, a stage or a rate is invalid.
    """

    def __init__(self, stages: Mapping[int, str], learning_rates: Mapping[str, float] | None = None) -> None:
        if not all(isinstance(step, int) and step >= 0 for step in stages):
            raise UserError(f'stages maps numbers of steps to stages, such as {{0: "dense"}}, and {stages} does not.')
        self.stages = {step: Stage(stages[step]) for step in sorted(stages)}
        self._rates = {Stage(stage): rate for stage, rate in (learning_rates or {}).items()}
        if not all(0 < rate < math.inf for rate in self._rates.values()):
            raise UserError(f"The learning_rates must be positive and finite, not {learning_rates}.")

    @override
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        own = parallel_state(kwargs["model"]).stage
        for stage in (*self.stages.values(), own):  # so that a stage which the model cannot enter fails now
            set_stage(kwargs["model"], stage)
        self.on_step_begin(args, state, control, **kwargs)

    @override
    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        model = kwargs["model"]
        begun = [stage for step, stage in self.stages.items() if step <= state.global_step]
        if begun and begun[-1] is not parallel_state(model).stage:
            set_stage(model, begun[-1])
        stage = parallel_state(model).stage
        if self._rates:
            _set_peak_rate(kwargs["lr_scheduler"], self._rates.get(stage))
        # Losses of different stages do not compare, and that of a warm-up cannot improve.
        if state.global_step in self.stages or (stage is Stage.DENSE and len(begun) < len(self.stages)):
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None


def _set_peak_rate(scheduler: Any, rate: float | None) -> None:
    """Scale a schedule to this peak rate. `None` stands for the rate that the optimizer was made with."""
    if not hasattr(scheduler, "lr_lambdas"):
        raise UserError(f"StageCallback's learning_rates need a LambdaLR schedule, not {type(scheduler).__name__}.")
    rate = rate or scheduler.optimizer.param_groups[0]["initial_lr"]
    if (first := scheduler.base_lrs[0]) == rate:
        return
    # Groups with rates of their own keep their proportions.
    scheduler.base_lrs = [rate * (peak / first) for peak in scheduler.base_lrs]
    scheduler._last_lr = [
        peak * factor(scheduler.last_epoch)
        for peak, factor in zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
    ]
    for group, present in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=True):
        group["lr"] = present


def planned_stages(callbacks: Iterable[object]) -> list[Stage]:
    """List the stages that a trainer's callbacks are known to enter."""
    return [stage for each in callbacks if isinstance(each, StageCallback) for stage in each.stages.values()]
