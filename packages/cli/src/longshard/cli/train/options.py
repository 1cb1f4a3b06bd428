"""The options of `longshard train`."""

import math
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import ClassVar

from ..errors import fail
from ..options import PRESET, Packing, Precision, StageName, StepOptions

EVAL_EVERY = 100


class Schedule(StrEnum):
    """The names of `longshard.train.schedule.Shape`, which the flags cannot import without waiting for torch."""

    COSINE = "cosine"
    CONSTANT = "constant"
    WSD = "wsd"


DECAY = 0.2
"""The default of `--decay`."""


@dataclass(frozen=True)
class TrainOptions(StepOptions):
    output: Path
    model: str
    tokenizer: str | None
    chat_template: Path | None
    chat_template_kwargs: str | None
    data: list[str] | None
    text_column: str | None
    seq_len: int
    packing: Packing | None
    batch_size: int | None
    seed: int
    steps: int
    base_steps: int
    dense_steps: int
    stage: StageName
    recall: bool
    base_lr: float | None
    dense_lr: float | None
    lr: float | None
    warmup: float
    weight_decay: float
    clip: float
    accumulate: int
    indexer_loss_weight: float
    routing_bias_rate: float
    merge: bool
    eval_data: list[str] | None
    eval_every: int | None
    eval_sequences: int | None
    tensorboard: bool
    new_data: bool
    save_every: int
    keep: int
    export_dtype: Precision
    data_weights: str | None
    extend_context: int | None
    schedule: Schedule
    decay: float | None

    saves_on_sigterm: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.eval_every or self.eval_sequences) and not self.eval_data:
            fail("--eval-every and --eval-sequences need --eval-data.")
        if self.merge and not self.lora_rank:
            fail("--merge needs --lora-rank.")
        if self.lora_rank and self.model == PRESET:
            fail("--lora-rank needs a --model: the preset has no trained weights to adapt.")
        if self.lora_rank and self.routing_bias_rate:
            fail("An adapter cannot hold the routing bias. Leave out --routing-bias-rate or --lora-rank.")
        if self.base_steps + self.dense_steps > self.steps:
            fail(
                f"--steps counts all steps, so it must be at least --base-steps plus --dense-steps "
                f"({self.base_steps + self.dense_steps}), not {self.steps}."
            )
        if self.data_weights is not None and len(self.source_weights) != len(self.data or ()):
            fail(
                f"--data-weights needs one weight for each --data, but it has {len(self.source_weights)} "
                f"and there are {len(self.data or ())}."
            )
        if self.decay is not None and self.schedule != Schedule.WSD:
            fail("--decay needs --schedule wsd.")
        if self.schedule == Schedule.WSD and self.warmup + self.decay_share > 1:
            fail(f"--warmup {self.warmup} and --decay {self.decay_share} are shares of a stage, and add up to over 1.")
        if self.extend_context and self.seq_len > self.extend_context:
            fail(f"--seq-len {self.seq_len} is past --extend-context {self.extend_context}. Raise --extend-context.")

    @property
    def decay_share(self) -> float:
        """The share of each stage in which the rate of `--schedule wsd` falls."""
        return DECAY if self.decay is None else self.decay

    @property
    def source_weights(self) -> list[float]:
        """The numbers in `--data-weights`. The list is empty without that flag."""
        if self.data_weights is None:
            return []
        try:
            weights = [float(weight) for weight in self.data_weights.split(",")]
        except ValueError:
            fail(f"--data-weights takes numbers separated by commas, such as 3,1, not {self.data_weights!r}.")
        if not all(0 < weight < math.inf for weight in weights):
            fail(f"--data-weights must be positive and finite, not {self.data_weights}. Leave out a source to drop it.")
        return weights

    def evaluates_after(self, step: int) -> bool:
        return bool(self.eval_data) and (step % (self.eval_every or EVAL_EVERY) == 0 or step == self.steps)
