"""The flags of `longshard train`, and their help."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..errors import one_message
from ..flags import (
    DATA_HELP,
    INPUT_PANEL,
    LORA_PANEL,
    TIMEOUT,
    ChatTemplateFlag,
    ChatTemplateKwargsFlag,
    CheckpointingFlag,
    CpFlag,
    DeviceFlag,
    EpFlag,
    LoraAlphaFlag,
    LoraRankFlag,
    LoraTargetsFlag,
    OffloadActivationsFlag,
    OffloadFlag,
    PackingFlag,
    PrecisionFlag,
    RanksFlag,
    RefetchFlag,
    ReplicasFlag,
    TextColumnFlag,
    TimeoutFlag,
    TokenizerFlag,
)
from ..launch.rank import importing
from ..options import LONGEST, PRESET, Precision, StageName
from .options import DECAY, EVAL_EVERY, Schedule, TrainOptions

EXAMPLE = "Example: longshard train --output runs/first --cp 2 --steps 60 --base-steps 30 --dense-steps 10"

_STAGES, _OPTIMIZER = "Stages", "Optimizer"
_WATCHING, _SAVING = "Evaluation and logs", "Checkpoints and export"


def _rate(stage: str, default: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = Option(
        min=0, help=f"Peak learning rate of {stage}.", show_default=default, rich_help_panel=_OPTIMIZER
    )
    return option


def train(
    context: typer.Context,
    output: Annotated[
        Path, Option(help="Folder for metrics.jsonl, checkpoints and the model. The same command resumes it.")
    ],
    model: Annotated[
        str,
        Option(
            help=f"A model's folder or hub name, or '{PRESET}' for a small, untrained one.",
            rich_help_panel=INPUT_PANEL,
        ),
    ] = PRESET,
    tokenizer: TokenizerFlag = None,
    chat_template: ChatTemplateFlag = None,
    chat_template_kwargs: ChatTemplateKwargsFlag = None,
    data: Annotated[
        list[str] | None,
        Option(
            help=DATA_HELP,
            show_default="the Python standard library's source",
            rich_help_panel=INPUT_PANEL,
        ),
    ] = None,
    data_weights: Annotated[
        str | None,
        Option(
            help="Each --data's share of the training tokens, such as 3,1. A source that runs out is repeated.",
            show_default="in proportion to their sizes",
            rich_help_panel=INPUT_PANEL,
        ),
    ] = None,
    extend_context: Annotated[
        int | None,
        Option(
            min=2,
            max=LONGEST,
            help="Extend the model's context to this many positions with YaRN. The export keeps the setting.",
            rich_help_panel=INPUT_PANEL,
        ),
    ] = None,
    text_column: TextColumnFlag = None,
    seq_len: Annotated[
        int, Option(min=2, max=LONGEST, help="Tokens in a packed sequence.", rich_help_panel=INPUT_PANEL)
    ] = 512,
    packing: PackingFlag = None,
    batch_size: Annotated[
        int | None,
        Option(
            min=1,
            help="Sequences in a micro-batch, on all ranks together.",
            show_default="one for each CP group",
            rich_help_panel=INPUT_PANEL,
        ),
    ] = None,
    seed: Annotated[
        int,
        Option(
            min=0, max=2**32 - 1, help="The seed of the data order and of new weights.", rich_help_panel=INPUT_PANEL
        ),
    ] = 0,
    steps: Annotated[int, Option(min=1, help="Optimizer steps in all.", rich_help_panel=_STAGES)] = 100,
    base_steps: Annotated[
        int, Option(min=0, help="First steps: dense attention; all but the indexers train.", rich_help_panel=_STAGES)
    ] = 0,
    dense_steps: Annotated[
        int, Option(min=0, help="Next steps: the indexers learn to imitate dense attention.", rich_help_panel=_STAGES)
    ] = 0,
    stage: Annotated[
        StageName,
        Option(
            help="The stage of the remaining steps. With top-k attention, 'sparse' trains everything and 'frozen' "
            "all but the indexers. A model without indexers trains in 'base'.",
            rich_help_panel=_STAGES,
        ),
    ] = StageName.SPARSE,
    recall: Annotated[
        bool, Option(help="Measure the indexers' recall at the start and after each stage.", rich_help_panel=_STAGES)
    ] = True,
    base_lr: Annotated[float | None, _rate("stage base", "1e-5; LoRA 1e-4; preset 6e-3")] = None,
    dense_lr: Annotated[float | None, _rate("stage dense", "1e-3; preset 1e-2")] = None,
    lr: Annotated[float | None, _rate("stages sparse and frozen", "1e-5; LoRA 1e-4; preset 2e-3")] = None,
    warmup: Annotated[
        float,
        Option(
            min=0,
            max=1,
            help="The share of each stage, at its start, in which the learning rate rises.",
            rich_help_panel=_OPTIMIZER,
        ),
    ] = 0.1,
    schedule: Annotated[
        Schedule,
        Option(
            help="Each stage's learning rate after its warm-up. 'cosine' falls to a tenth, 'constant' stays, and "
            "'wsd' (warmup-stable-decay) stays and then falls linearly toward zero.",
            rich_help_panel=_OPTIMIZER,
        ),
    ] = Schedule.COSINE,
    decay: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            help="With --schedule wsd, the share of each stage, at its end, in which the learning rate falls.",
            show_default=str(DECAY),
            rich_help_panel=_OPTIMIZER,
        ),
    ] = None,
    weight_decay: Annotated[
        float, Option(min=0, help="AdamW's weight decay, on matrices only.", rich_help_panel=_OPTIMIZER)
    ] = 0.1,
    clip: Annotated[float, Option(min=0, help="Largest gradient norm; 0 for none.", rich_help_panel=_OPTIMIZER)] = 1.0,
    accumulate: Annotated[int, Option(min=1, help="Micro-batches in a step.", rich_help_panel=_OPTIMIZER)] = 1,
    indexer_loss_weight: Annotated[
        float, Option(min=0, help="The weight of the indexer loss; the LM loss has 1.", rich_help_panel=_OPTIMIZER)
    ] = 1.0,
    routing_bias_rate: Annotated[
        float,
        Option(
            min=0,
            help="How far each step moves the routing bias toward an even load; DeepSeek-V3 took 1e-3.",
            rich_help_panel=_OPTIMIZER,
        ),
    ] = 0.0,
    lora_rank: LoraRankFlag = None,
    lora_alpha: LoraAlphaFlag = None,
    lora_targets: LoraTargetsFlag = None,
    merge: Annotated[
        bool, Option(help="Export the merged model too, beside the adapter.", rich_help_panel=LORA_PANEL)
    ] = False,
    cp: CpFlag = 1,
    ep: EpFlag = 1,
    ranks: RanksFlag = None,
    replicas: ReplicasFlag = 1,
    device: DeviceFlag = None,
    precision: PrecisionFlag = None,
    timeout: TimeoutFlag = TIMEOUT,
    offload: OffloadFlag = False,
    activation_checkpointing: CheckpointingFlag = False,
    offload_activations: OffloadActivationsFlag = False,
    refetch_keys: RefetchFlag = False,
    eval_data: Annotated[
        list[str] | None,
        Option(help="Held-out data, named as in --data and left out of it.", rich_help_panel=_WATCHING),
    ] = None,
    eval_every: Annotated[
        int | None,
        Option(
            min=1,
            help="Steps between evaluations; the last step has one too.",
            show_default=str(EVAL_EVERY),
            rich_help_panel=_WATCHING,
        ),
    ] = None,
    eval_sequences: Annotated[
        int | None,
        Option(min=1, help="Evaluate on a fixed sample of this many.", show_default="all", rich_help_panel=_WATCHING),
    ] = None,
    tensorboard: Annotated[
        bool, Option(help="Write the metrics to OUTPUT/tensorboard too.", rich_help_panel=_WATCHING)
    ] = False,
    new_data: Annotated[
        bool,
        Option(
            "--new-data",
            help="Resume the weights and the optimizer although the tokens have changed. Their order begins afresh.",
            rich_help_panel=_SAVING,
        ),
    ] = False,
    save_every: Annotated[
        int,
        Option(
            min=0,
            help="Steps between checkpoints; the last step saves too. With 0, only SIGTERM does.",
            rich_help_panel=_SAVING,
        ),
    ] = 100,
    keep: Annotated[int, Option(min=1, help="Checkpoints to keep.", rich_help_panel=_SAVING)] = 3,
    export_dtype: Annotated[
        Precision, Option(help="The dtype of the exported model's weights.", rich_help_panel=_SAVING)
    ] = Precision.FP32,
) -> None:
    """Train a model on text or chats, with each sequence split over --cp ranks."""
    flags = {name: value for name, value in locals().items() if name != "context"}
    if context.args:
        context.fail(f"{context.args[0]} follows no flag. Repeat --data for each source, and put a glob in quotes.")
    flags |= {name: os.path.expanduser(flags[name]) for name in ("model", "tokenizer") if flags[name]}  # noqa: PTH111
    flags["output"] = output.expanduser()
    with one_message():
        options = TrainOptions(**flags)
        with importing():
            from ..launch.start import launch
            from . import run

        raise typer.Exit(launch(options, run.check, run.work))
