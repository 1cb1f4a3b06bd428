"""The values and the checks that several commands share. They need no torch."""

import json
import os
from contextlib import suppress
from enum import StrEnum
from importlib.util import find_spec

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


class ExportDtype(StrEnum):
    """How an export stores its weights."""

    FP32 = "fp32"
    BF16 = "bf16"
    FP8 = "fp8"
    SOURCE = "source"

    @property
    def may_quantize(self) -> bool:
        """Whether some weights may be in FP8 or FP4."""
        return self in (ExportDtype.FP8, ExportDtype.SOURCE)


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
