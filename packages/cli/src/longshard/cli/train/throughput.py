"""A run's achieved TFLOPS, and the time that it has left."""

import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from transformers import PreTrainedConfig

from longshard.models import build_on_meta, spec_of
from longshard.planning import Job, Weights, operations
from longshard.train.stages import Stage

from ..lora import check_lora, lora_config
from .display import StepMetrics
from .options import TrainOptions
from .schedule import stage_steps

_RECENT_STEPS = 100
"""The time left is extrapolated from this many steps."""


class _Step(NamedTuple):
    seconds: float
    """The time since the end of the step before, which includes evaluations and checkpoints."""
    flops: dict[Stage, float]
    """What the step's documents cost in its own stage and in each later one."""
    stage: Stage


class Throughput:
    """Counts the floating-point operations (FLOPs) of each step, and works out rates from them.

    The count is the model's, as in model FLOPs utilization: matmuls in forward and backward, without recomputation.

    Args:
        options: The run's options.
        config: The model's config.
        ranks: The number of ranks that share the work.
    """

    def __init__(self, options: TrainOptions, config: PreTrainedConfig, ranks: int) -> None:
        lora = lora_config(options.lora_rank, options.lora_alpha, options.lora_targets)
        model = check_lora(lora, config, []) if lora else build_on_meta(config)
        self._stage_steps, self._sizes, self._ranks = stage_steps(options), spec_of(config).sizes(config), ranks
        self._weights = {stage: Weights.of(model, stage) for stage, _ in self._stage_steps}
        self._document_flops = lru_cache(2**16)(self._count_document)
        self._recent = deque[_Step](maxlen=_RECENT_STEPS)
        self._last_end: float | None = None

    def measure(self, metrics: StepMetrics, lengths: Sequence[int]) -> StepMetrics:
        """Return a step's metrics with `tflops` and `seconds_left`, given the lengths of its documents on all ranks."""
        step, stage, counts = metrics.step, Stage(metrics.stage), Counter(lengths)
        ahead = [(each, min(len(steps), steps[-1] - step)) for each, steps in self._stage_steps if steps[-1] >= step]
        flops = {each: sum(n * self._document_flops(each, size) for size, n in counts.items()) for each, _ in ahead}
        seconds, now = metrics.tokens / metrics.tokens_per_second, time.monotonic()
        # The first step of a process also compiles kernels, so it counts only until there is a second one.
        if self._last_end is not None:
            self._recent.append(_Step(now - self._last_end, flops, stage))
        recent, self._last_end = self._recent or [_Step(seconds, flops, stage)], now
        flops_left = sum(steps * past.flops[each] for each, steps in ahead for past in recent) / len(recent)
        rate = sum(past.flops[past.stage] for past in recent) / sum(past.seconds for past in recent)
        tflops = flops[stage] / seconds / self._ranks / 1e12
        return metrics._replace(tflops=tflops, seconds_left=round(flops_left / rate, 1))

    def _count_document(self, stage: Stage, length: int) -> float:
        weights = self._weights[stage]
        # `operations` always counts the logits that the head recomputes in backward.
        head = sum(2 * math.prod(weight.shape) for weight in weights.head or weights.embedding)
        return length * (operations(Job(self._sizes, weights, stage, length, 1)).total - stage.trains_model * head)
