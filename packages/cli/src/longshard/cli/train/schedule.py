"""Each step's stage and learning rate."""

from dataclasses import replace

from transformers import PreTrainedConfig

from longshard.models.internal import has_added_indexers
from longshard.train.internal import Growth, Phase, Shape
from longshard.train.stages import Stage

from ..options import PRESET
from .options import IndexerWarmup, TrainOptions


def stage_steps(options: TrainOptions) -> list[tuple[Stage, range]]:
    """List the run's stages in order, each with its steps."""
    stages = (Stage.BASE, Stage.DENSE, Stage(options.stage))
    bounds = (0, options.base_steps, options.base_steps + options.dense_steps, options.steps)
    spans = zip(stages, bounds, bounds[1:], strict=False)
    return [(stage, range(start + 1, end + 1)) for stage, start, end in spans if start < end]


def warms_up_added_indexers(options: TrainOptions, config: PreTrainedConfig) -> bool:
    """Whether the run has a stage `dense`, for indexers that `convert` has added."""
    return options.dense_steps > 0 and has_added_indexers(config)


def kept_steps(options: TrainOptions, config: PreTrainedConfig) -> list[int]:
    """List the steps whose checkpoints are never deleted. Around a warm-up, they show which stage has lost what."""
    stages = stage_steps(options)
    return [steps[-1] for _, steps in (stages if warms_up_added_indexers(options, config) else stages[-1:])]


def peak_rate(options: TrainOptions, stage: Stage) -> float:
    """Return a stage's peak learning rate: its flag, or else a default for a pretrained model or for the preset."""
    usual = 1e-4 if options.lora_rank else 1e-5
    of_warm_up = 4e-3 if options.indexer_warmup is IndexerWarmup.RETRIEVAL else 1e-3
    given, pretrained, preset = {
        Stage.BASE: (options.base_lr, usual, 6e-3),
        Stage.DENSE: (options.dense_lr, of_warm_up, 1e-2),
    }.get(stage, (options.lr, usual, 2e-3))
    return given if given is not None else preset if options.model == PRESET else pretrained


def phases(options: TrainOptions, grown: Growth | None = None) -> list[Phase]:
    """Return the run's schedule. Each stage has a warm-up and a decay of its own, and only the last can have grown."""
    shape, decay = Shape(options.schedule), options.decay_share
    *first, last = (
        Phase(stage, steps, peak_rate(options, stage), options.warmup, shape=shape, decay=decay)
        for stage, steps in stage_steps(options)
    )
    return [*first, replace(last, grown=grown)]
