"""The flags of `longshard train` for the optimizer, its learning rate and the weights of the losses."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

from typer import Option
from typing_extensions import override

from ..errors import fail
from ..rank_options import StepOptions

DECAY = 0.2
"""The default of `--decay`."""
_OPTIMIZER = "Optimizer"


class Schedule(StrEnum):
    """The names of `longshard.train.schedule.Shape`, which the flags cannot import without waiting for torch."""

    COSINE = "cosine"
    CONSTANT = "constant"
    WSD = "wsd"


def _learning_rate(stages: str, default: str) -> Any:
    return Option(min=0, help=f"The peak learning rate of {stages}.", show_default=default, rich_help_panel=_OPTIMIZER)


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(StepOptions):
    """The flags that decide how a step changes the weights."""

    base_lr: Annotated[float | None, _learning_rate("stage base", "1e-5, with LoRA 1e-4, and for the preset 6e-3")] = (
        None
    )
    dense_lr: Annotated[
        float | None, _learning_rate("stage dense", "4e-3, in a plain warm-up 1e-3, and for the preset 1e-2")
    ] = None
    lr: Annotated[
        float | None, _learning_rate("stages sparse and frozen", "1e-5, with LoRA 1e-4, and for the preset 2e-3")
    ] = None
    warmup: Annotated[
        float,
        Option(
            min=0,
            max=1,
            help="The share of each stage, at its start, in which the learning rate rises.",
            rich_help_panel=_OPTIMIZER,
        ),
    ] = 0.1
    schedule: Annotated[
        Schedule,
        Option(
            help="Each stage's learning rate after its warm-up. 'cosine' falls to a tenth, 'constant' stays, and "
            "'wsd' (warmup-stable-decay) stays and then falls linearly toward zero.",
            rich_help_panel=_OPTIMIZER,
        ),
    ] = Schedule.COSINE
    decay: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            help="With --schedule wsd, the share of each stage, at its end, in which the learning rate falls.",
            show_default=str(DECAY),
            rich_help_panel=_OPTIMIZER,
        ),
    ] = None
    adam_beta1: Annotated[
        float,
        Option(
            min=0,
            help="AdamW's decay rate for its mean of the gradients. A 'retrieval' warm-up uses at most 0.7.",
            rich_help_panel=_OPTIMIZER,
        ),
    ] = 0.9
    adam_beta2: Annotated[
        float,
        Option(min=0, help="AdamW's decay rate for its mean of the squared gradients.", rich_help_panel=_OPTIMIZER),
    ] = 0.95
    adam_epsilon: Annotated[
        float, Option(min=0, help="What AdamW adds to the denominator of its update.", rich_help_panel=_OPTIMIZER)
    ] = 1e-8
    weight_decay: Annotated[
        float, Option(min=0, help="AdamW's weight decay. It applies to matrices only.", rich_help_panel=_OPTIMIZER)
    ] = 0.1
    clip: Annotated[
        float,
        Option(min=0, help="Clip the gradients to this norm. 0 turns clipping off.", rich_help_panel=_OPTIMIZER),
    ] = 1.0
    indexer_loss_weight: Annotated[
        float,
        Option(min=0, help="The weight of the indexer loss, relative to the LM loss.", rich_help_panel=_OPTIMIZER),
    ] = 1.0
    router_loss_weight: Annotated[
        float | None,
        Option(
            min=0,
            help="The weight of the routers' auxiliary loss, which evens out the experts' load. 0 turns it off.",
            show_default="the model's router_aux_loss_coef, but a resumed run keeps its own",
            rich_help_panel=_OPTIMIZER,
        ),
    ] = None
    router_loss_per_layer: Annotated[
        bool,
        Option(
            help="Balance each layer by itself. transformers' loss pools the layers, which leaves more experts idle.",
            rich_help_panel=_OPTIMIZER,
        ),
    ] = False
    prediction_loss_weight: Annotated[
        float,
        Option(
            min=0,
            help="Also train the model's layer for multi-token prediction, with this weight for its loss. DeepSeek-V3 "
            "ended with 0.1.",
            rich_help_panel=_OPTIMIZER,
        ),
    ] = 0.0
    routing_bias_rate: Annotated[
        float,
        Option(
            min=0,
            help="How far each step moves the routers' bias toward an even load of the experts. DeepSeek-V3 used 1e-3.",
            rich_help_panel=_OPTIMIZER,
        ),
    ] = 0.0

    @override
    def check_flags(self) -> None:
        super().check_flags()
        if max(self.adam_beta1, self.adam_beta2) >= 1:
            fail(f"--adam-beta1 and --adam-beta2 must be below 1, not {self.adam_beta1} and {self.adam_beta2}.")
        if self.adam_epsilon < 1e-30:
            fail(f"--adam-epsilon must be at least 1e-30, not {self.adam_epsilon}, or a zero gradient gives NaN.")
        if self.lora_rank and self.routing_bias_rate:
            fail("An adapter cannot hold the routing bias. Leave out --routing-bias-rate or --lora-rank.")
        if self.decay is not None and self.schedule != Schedule.WSD:
            fail("--decay needs --schedule wsd.")
        if self.schedule == Schedule.WSD and self.warmup + self.decay_share > 1:
            fail(f"--warmup {self.warmup} and --decay {self.decay_share} are shares of a stage, and add up to over 1.")

    @property
    def decay_share(self) -> float:
        """The share of each stage in which the rate of `--schedule wsd` falls."""
        return DECAY if self.decay is None else self.decay
