"""The learning rate within a stage."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from .stages import Stage

_COSINE_FLOOR = 0.1
"""The share of its peak at which the cosine ends."""
_STEEPEST_RISE = 1.5
"""The largest factor by which the rate rises in one step after a stage has grown."""


class Shape(StrEnum):
    """What the learning rate does after its warm-up."""

    COSINE = "cosine"
    """It falls along a cosine, to a tenth of its peak."""
    CONSTANT = "constant"
    """It stays at its peak."""
    WSD = "wsd"
    """Warmup-stable-decay: it stays at its peak, and falls linearly toward zero in the last steps."""


class Growth(NamedTuple):
    """The step after which a stage under way was made longer, and that step's learning rate."""

    step: int
    rate: float


@dataclass(frozen=True)
class Phase:
    """Consecutive steps of one stage, with their learning rates.

    Attributes:
        stage: The stage.
        steps: Its steps, counted from 1 over the whole run.
        peak_rate: The highest learning rate.
        warmup: The share of the steps in which the rate rises linearly to its peak.
        grown: Where the stage was last made longer while it was under way, if it was.
        shape: What the rate does after the warm-up.
        decay: With `Shape.WSD`, the share of the steps in which the rate falls.
    """

    stage: Stage
    steps: range
    peak_rate: float
    warmup: float
    grown: Growth | None = None
    shape: Shape = Shape.COSINE
    decay: float = 0.0

    def rate(self, step: int) -> float:
        """Return a step's learning rate.

        In a stage that has grown, the rate rises from where it stood until it meets the longer schedule.
        """
        done, rising = step - self.steps.start, round(self.warmup * len(self.steps))
        # The longer schedule has a longer warm-up too, into which the rate must not drop.
        if done < rising and self.grown is None:
            rate = self.peak_rate * (done + 1) / rising
        else:
            rate = self.peak_rate * self._share_of_peak(done, rising)
        if self.grown is None:
            return rate
        since, reached = max(0, step - self.grown.step), self.grown.rate
        linear, geometric = self.peak_rate * since / max(1, rising), _STEEPEST_RISE ** min(since, 100)
        return min(rate, reached + linear, reached * geometric)

    def _share_of_peak(self, done: int, rising: int) -> float:
        """Return the rate divided by its peak once `done` steps are made, of which `rising` were the warm-up."""
        if self.shape == Shape.COSINE:
            progress = max(0, done - rising) / max(1, len(self.steps) - rising - 1)
            return _COSINE_FLOOR + (1 - _COSINE_FLOOR) * (1 + math.cos(math.pi * progress)) / 2
        falling = round(self.decay * len(self.steps)) if self.shape == Shape.WSD else 0
        if self.grown is not None:  # a decay that began in the past would make the rate jump
            falling = min(falling, self.steps[-1] - self.grown.step)
        # The line reaches zero one step after the last, so that no step is wasted.
        return min(1.0, (len(self.steps) - done) / (falling + 1))
