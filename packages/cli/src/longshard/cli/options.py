"""The options that several commands share. Their flags' help describes them."""

import math
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import ClassVar

from .errors import fail

PRESET = "preset"
"""What `--model` calls the small built-in model."""
LONGEST = 2**31 - 1
"""The most tokens in a CP group's micro-batch: top-k indices are 32 bits wide."""


class Precision(StrEnum):
    FP32 = "fp32"
    BF16 = "bf16"


class StageName(StrEnum):
    """The names of `longshard.train.stages.Stage`, which the flags cannot import without waiting for torch."""

    BASE = "base"
    DENSE = "dense"
    SPARSE = "sparse"
    FROZEN = "frozen"


class Packing(StrEnum):
    WHOLE = "whole"
    CUT = "cut"


class Device(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"
    NPU = "npu"


@dataclass(frozen=True)
class RankOptions:
    """The options of every command that runs on a mesh."""

    cp: int
    ep: int
    ranks: int | None
    replicas: int
    device: Device | None
    precision: Precision | None
    timeout: int

    saves_on_sigterm: ClassVar[bool] = False


@dataclass(frozen=True)
class StepOptions(RankOptions):
    """How a training step is computed. `train` and `verify` share these options."""

    offload: bool
    activation_checkpointing: bool
    offload_activations: bool
    refetch_keys: bool
    lora_rank: int | None
    lora_alpha: float | None
    lora_targets: str | None

    def __post_init__(self) -> None:
        if not self.lora_rank and (self.lora_alpha is not None or self.lora_targets):
            fail("--lora-alpha and --lora-targets need --lora-rank.")
        for name, value in asdict(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                fail(f"--{name.replace('_', '-')} must be a finite number, not {value}.")
