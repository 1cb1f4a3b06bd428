"""The settings of a run. `command.py` describes each."""

import json
import math
import signal
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self

from ..stages import Stage

PRESET = "preset"
STOPPED = 128 + signal.SIGTERM
"""The exit code of a run that saved and stopped before its end."""


class Precision(StrEnum):
    FP32 = "fp32"
    BF16 = "bf16"


@dataclass(frozen=True)
class Options:
    output: Path
    model: str
    tokenizer: str | None
    data: list[str] | None
    text_column: str
    seq_len: int
    batch_size: int | None
    seed: int
    steps: int
    base_steps: int
    dense_steps: int
    stage: Stage
    recall: bool
    base_lr: float | None
    dense_lr: float | None
    lr: float | None
    warmup: float
    weight_decay: float
    clip: float
    accumulate: int
    indexer_loss_weight: float
    cp: int
    ranks: int | None
    replicas: int
    precision: Precision | None
    offload: bool
    activation_checkpointing: bool
    save_every: int
    keep: int
    export_dtype: Precision

    def __post_init__(self) -> None:
        if self.base_steps + self.dense_steps > self.steps:
            raise ValueError(
                f"--steps counts all steps, so it must be at least --base-steps plus --dense-steps "
                f"({self.base_steps + self.dense_steps}), not {self.steps}."
            )
        for name, value in asdict(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise ValueError(f"--{name.replace('_', '-')} must be a finite number, not {value}.")

    def peak_rate(self, stage: Stage) -> float:
        """The defaults suit a pretrained model, except for the preset, which starts from nothing."""
        given, pretrained, preset = {
            Stage.BASE: (self.base_lr, 1e-5, 6e-3),
            Stage.DENSE: (self.dense_lr, 1e-3, 1e-2),
        }.get(stage, (self.lr, 1e-5, 2e-3))
        return given if given is not None else preset if self.model == PRESET else pretrained

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**{**fields, "output": Path(fields["output"]), "stage": Stage(fields["stage"])})
