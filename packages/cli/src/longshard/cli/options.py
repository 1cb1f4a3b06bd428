"""The options that several commands share, and the checks on them that need no torch.

Each field is the flag of the same name, whose help describes it.
"""

import json
import math
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from enum import StrEnum
from importlib.util import find_spec
from typing import ClassVar

from typing_extensions import override

from .errors import fail

PRESET = "preset"
"""The value of `--model` that selects the small built-in model."""
LONGEST = 2**31 - 1
"""The most tokens in a CP group's micro-batch, because top-k indices are 32 bits wide."""
NO_PEFT = "--lora-rank needs the extra `lora`, or `pip install peft`."


class Precision(StrEnum):
    """A floating-point dtype."""

    FP32 = "fp32"
    BF16 = "bf16"


class StageName(StrEnum):
    """The names of `longshard.train.stages.Stage`, which the flags cannot import without waiting for torch."""

    BASE = "base"
    DENSE = "dense"
    SPARSE = "sparse"
    FROZEN = "frozen"


class Packing(StrEnum):
    """Whether documents that fit into a sequence stay whole, or may be cut to fill it."""

    WHOLE = "whole"
    CUT = "cut"


class Device(StrEnum):
    """A device type of torch."""

    CPU = "cpu"
    CUDA = "cuda"
    NPU = "npu"


def is_under_torchrun() -> bool:
    """Return whether this process is a rank that torchrun, or a launcher like it, has started."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def check_peft(lora_rank: int | None) -> None:
    """Refuse LoRA if peft is not installed."""
    if lora_rank and find_spec("peft") is None:
        fail(NO_PEFT)


def check_template_variables(given: str | None) -> None:
    """Refuse a `--chat-template-kwargs` that is not a JSON object."""
    with suppress(ValueError):
        if isinstance(json.loads(given or "{}"), dict):
            return
    fail(f'--chat-template-kwargs must be a JSON object such as {{"enable_thinking": false}}, not {given}.')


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

    def check(self) -> None:
        """Refuse flags that contradict each other, and paths that do not exist.

        Under torchrun, a path may be missing on one machine only. It is then refused after the rendezvous instead, when
        the other machines can be told.
        """
        self.check_flags()
        if not is_under_torchrun():
            if self.ranks and (problem := self.mesh_problem(self.ranks)):
                fail(problem)
            self.check_machine()

    def check_flags(self) -> None:
        """Refuse values that are wrong on any machine."""
        for name, value in asdict(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                fail(f"--{name.replace('_', '-')} must be a finite number, not {value}.")

    def check_machine(self) -> None:
        """Refuse paths and libraries that this machine does not have."""

    @property
    def min_ranks(self) -> int:
        """The smallest number of ranks that the mesh fits."""
        return math.lcm(self.cp, self.ep) * self.replicas

    def mesh_problem(self, ranks: int) -> str | None:
        """Return why the mesh does not fit this number of ranks, or `None` if it fits."""
        if ranks % self.min_ranks == 0:
            return None
        return f"--cp, --ep and --replicas need {self.min_ranks} ranks, which does not divide the {ranks} rank(s)."


@dataclass(frozen=True)
class StepOptions(RankOptions):
    """The options that decide how a training step is computed, which `train` and `verify` share."""

    offload: bool
    activation_checkpointing: bool
    offload_activations: bool
    refetch_keys: bool
    lora_rank: int | None
    lora_alpha: float | None
    lora_targets: str | None

    @override
    def check_flags(self) -> None:
        super().check_flags()
        if not self.lora_rank and (self.lora_alpha is not None or self.lora_targets):
            fail("--lora-alpha and --lora-targets need --lora-rank.")

    @override
    def check_machine(self) -> None:
        check_peft(self.lora_rank)
