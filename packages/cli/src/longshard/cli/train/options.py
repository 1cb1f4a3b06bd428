"""The options of `longshard train`, and the checks on them that need no torch."""

import math
import re
from dataclasses import dataclass
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

from typing_extensions import override

from ..errors import fail
from ..options import PRESET, Packing, Precision, StageName, StepOptions, check_template_variables
from ..paths import check_data, check_model, check_output, check_tokenizer

EVAL_EVERY = 100
"""The default of `--eval-every`."""
DECAY = 0.2
"""The default of `--decay`."""
PROJECT = "longshard"
"""The default of `--tracker-project`."""


class TrackerName(StrEnum):
    """A tracker. Its name is also that of its Python package, and of the extra that installs it."""

    TENSORBOARD = "tensorboard"
    WANDB = "wandb"
    MLFLOW = "mlflow"


class Schedule(StrEnum):
    """The names of `longshard.train.schedule.Shape`, which the flags cannot import without waiting for torch."""

    COSINE = "cosine"
    CONSTANT = "constant"
    WSD = "wsd"


class IndexerWarmup(StrEnum):
    """How stage `dense` trains the indexers."""

    RETRIEVAL = "retrieval"
    """On text with planted lookups, and with orthogonalized gradients."""
    PLAIN = "plain"
    """On the data as it is, with plain AdamW."""


@dataclass(frozen=True)
class TrainOptions(StepOptions):
    """The flags of `longshard train`, whose help describes them."""

    output: Path
    model: str
    tokenizer: str | None
    extend_context: int | None
    original_context: int | None
    data: list[str] | None
    data_weights: str | None
    text_column: str | None
    chat_template: Path | None
    chat_template_kwargs: str | None
    seq_len: int
    packing: Packing | None
    batch_size: int | None
    seed: int
    steps: int
    base_steps: int
    dense_steps: int
    indexer_warmup: IndexerWarmup | None
    stage: StageName
    recall: bool
    retrieval: bool
    base_lr: float | None
    dense_lr: float | None
    lr: float | None
    warmup: float
    schedule: Schedule
    decay: float | None
    weight_decay: float
    clip: float
    accumulate: int
    indexer_loss_weight: float
    routing_bias_rate: float
    merge: bool
    eval_data: list[str] | None
    eval_every: int | None
    eval_sequences: int | None
    tracker: list[TrackerName] | None
    tracker_project: str | None
    tensorboard: bool
    profile: str | None
    new_data: bool
    save_every: int
    keep: int
    export_dtype: Precision

    saves_on_sigterm: ClassVar[bool] = True

    @override
    def check_flags(self) -> None:
        super().check_flags()
        check_template_variables(self.chat_template_kwargs)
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
        if self.original_context and not self.extend_context:
            fail("--original-context needs --extend-context.")
        if self.tracker_project and not set(self.trackers) - {TrackerName.TENSORBOARD}:
            fail("--tracker-project needs --tracker wandb or --tracker mlflow.")
        if any(steps[-1] > self.steps for steps in self.profiled_steps):
            fail(f"--profile {self.profile} is past the last step, which is --steps {self.steps}.")

    @override
    def check_machine(self) -> None:
        super().check_machine()
        check_output(self.output)
        if self.model != PRESET:
            check_model(self.model)
        check_tokenizer(self.tokenizer, self.chat_template)
        check_data("--data", self.data)
        check_data("--eval-data", self.eval_data)
        if problem := self.tracker_problem():
            fail(problem)

    @property
    def trackers(self) -> list[TrackerName]:
        """The trackers of `--tracker` and `--tensorboard`, each once."""
        return list(dict.fromkeys([*(self.tracker or ()), *([TrackerName.TENSORBOARD] if self.tensorboard else ())]))

    def tracker_problem(self) -> str | None:
        """Return how to install the trackers that are missing, or `None` if all are there."""
        if not (missing := [name for name in self.trackers if find_spec(name) is None]):
            return None
        return f"Logging to {' and '.join(missing)} needs the extra of that name, or `pip install {' '.join(missing)}`."

    @property
    def profiled_steps(self) -> list[range]:
        """The steps in `--profile`, as one range for each of its entries."""
        ranges = []
        for entry in [] if self.profile is None else self.profile.split(","):
            bounds = re.fullmatch(r"\s*(\d{1,18})(?:\s*-\s*(\d{1,18}))?\s*", entry)
            steps = range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1) if bounds else range(0)
            if not steps or steps[0] < 1:
                fail(f"--profile takes steps from 1 on, or ranges of them, as in 5 or 5-7,100, not {self.profile!r}.")
            ranges.append(steps)
        return ranges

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
        """Return whether the held-out data is evaluated after this step."""
        return bool(self.eval_data) and (step % (self.eval_every or EVAL_EVERY) == 0 or step == self.steps)
