"""The flags of `longshard train`, and their help."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from ..config_file import COMMA_SEPARATED, config_file_of
from ..errors import fail, one_message
from ..flags import (
    DATA_HELP,
    DATA_PANEL,
    LORA_PANEL,
    MODEL_PANEL,
    TIMEOUT,
    ChatTemplateFlag,
    ChatTemplateKwargsFlag,
    CheckpointingFlag,
    ConfigFlag,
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
    option_values,
)
from ..launch.rank import Job, importing
from ..options import LONGEST, PRESET, Precision, StageName
from .options import DECAY, EVAL_EVERY, PROJECT, IndexerWarmup, Schedule, TrackerName, TrainOptions
from .record import RECORD

EXAMPLE = "Example: longshard train --output runs/first --cp 2 --steps 60 --base-steps 30 --dense-steps 10"

_STAGES, _OPTIMIZER, _EVALUATION = "Steps and stages", "Optimizer", "Evaluation"
_LOGGING, _SAVING = "Trackers and profiling", "Checkpoints and export"


def _learning_rate(stages: str, default: str) -> Any:
    return Option(min=0, help=f"The peak learning rate of {stages}.", show_default=default, rich_help_panel=_OPTIMIZER)


def _check_config_is_in_place(file: Path | None, output: Path) -> None:
    """Refuse the config of a run that was copied or moved, which would train in the run's former folder."""
    if file and (file.parent / RECORD).exists() and file.parent.resolve() != output.resolve():
        fail(
            f"{file} is in the folder of a run, but its output is another folder, {output}. To go on with the run "
            f"beside the file, pass --output {file.parent}. Otherwise pass the --output that you mean."
        )


def train(
    context: typer.Context,
    output: Annotated[
        Path,
        Option(
            help="The folder for the metrics, the checkpoints and the trained model. If it holds an unfinished run, "
            "the command resumes it.",
            metavar="FOLDER",
        ),
    ],
    config: ConfigFlag = None,
    model: Annotated[
        str,
        Option(
            help=f"The model's folder or hub name, or '{PRESET}' for a small, untrained model.",
            metavar="NAME",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = PRESET,
    tokenizer: TokenizerFlag = None,
    extend_context: Annotated[
        int | None,
        Option(
            min=2,
            max=LONGEST,
            help="Extend the model's context to this many positions with YaRN. The export keeps the setting.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    original_context: Annotated[
        int | None,
        Option(
            min=1,
            max=LONGEST,
            help="The length that --extend-context counts from. Qwen3's makers count from 32768.",
            show_default="what the model's config states",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(
            help=DATA_HELP,
            metavar="SOURCE",
            show_default="the source code of Python's standard library",
            rich_help_panel=DATA_PANEL,
        ),
    ] = None,
    data_weights: Annotated[
        str | None,
        Option(
            help="Each --data's share of the training tokens, such as 3,1. A source that runs out is repeated.",
            metavar=f"NUMBER{COMMA_SEPARATED}",
            show_default="in proportion to their sizes",
            rich_help_panel=DATA_PANEL,
        ),
    ] = None,
    text_column: TextColumnFlag = None,
    chat_template: ChatTemplateFlag = None,
    chat_template_kwargs: ChatTemplateKwargsFlag = None,
    seq_len: Annotated[
        int, Option(min=2, max=LONGEST, help="The number of tokens in a packed sequence.", rich_help_panel=DATA_PANEL)
    ] = 512,
    packing: PackingFlag = None,
    seed: Annotated[
        int,
        Option(
            min=0, max=2**32 - 1, help="The seed of the data's order and of new weights.", rich_help_panel=DATA_PANEL
        ),
    ] = 0,
    steps: Annotated[
        int, Option(min=1, help="The number of optimizer steps, in all stages together.", rich_help_panel=_STAGES)
    ] = 100,
    base_steps: Annotated[
        int,
        Option(
            min=0,
            help="The number of steps in the first stage, 'base'. It trains everything but the indexers, with dense "
            "attention.",
            rich_help_panel=_STAGES,
        ),
    ] = 0,
    dense_steps: Annotated[
        int,
        Option(
            min=0,
            help="The number of steps in the next stage, 'dense'. It trains only the indexers, to imitate dense "
            "attention.",
            rich_help_panel=_STAGES,
        ),
    ] = 0,
    indexer_warmup: Annotated[
        IndexerWarmup | None,
        Option(
            help="How stage 'dense' trains. 'retrieval' plants lookups in the text and orthogonalizes the gradients, "
            "so that the model still finds facts in its context. 'plain' does neither.",
            show_default="retrieval for indexers from convert, or else plain, but a resumed run keeps its own",
            rich_help_panel=_STAGES,
        ),
    ] = None,
    stage: Annotated[
        StageName,
        Option(
            help="The stage of the remaining steps. 'sparse' trains everything with top-k attention, and 'frozen' "
            "everything but the indexers. A model without indexers needs 'base'.",
            rich_help_panel=_STAGES,
        ),
    ] = StageName.SPARSE,
    batch_size: Annotated[
        int | None,
        Option(
            min=1,
            help="The number of sequences in a micro-batch, on all ranks together.",
            show_default="one for each group of --cp ranks",
            rich_help_panel=_STAGES,
        ),
    ] = None,
    accumulate: Annotated[
        int, Option(min=1, help="The number of micro-batches in a step.", rich_help_panel=_STAGES)
    ] = 1,
    base_lr: Annotated[
        float | None, _learning_rate("stage base", "1e-5, with LoRA 1e-4, and for the preset 6e-3")
    ] = None,
    dense_lr: Annotated[
        float | None, _learning_rate("stage dense", "4e-3, in a plain warm-up 1e-3, and for the preset 1e-2")
    ] = None,
    lr: Annotated[
        float | None, _learning_rate("stages sparse and frozen", "1e-5, with LoRA 1e-4, and for the preset 2e-3")
    ] = None,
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
        float, Option(min=0, help="AdamW's weight decay. It applies to matrices only.", rich_help_panel=_OPTIMIZER)
    ] = 0.1,
    clip: Annotated[
        float,
        Option(min=0, help="Clip the gradients to this norm. 0 turns clipping off.", rich_help_panel=_OPTIMIZER),
    ] = 1.0,
    indexer_loss_weight: Annotated[
        float,
        Option(min=0, help="The weight of the indexer loss, relative to the LM loss.", rich_help_panel=_OPTIMIZER),
    ] = 1.0,
    routing_bias_rate: Annotated[
        float,
        Option(
            min=0,
            help="How far each step moves the routers' bias toward an even load of the experts. DeepSeek-V3 used 1e-3.",
            rich_help_panel=_OPTIMIZER,
        ),
    ] = 0.0,
    lora_rank: LoraRankFlag = None,
    lora_alpha: LoraAlphaFlag = None,
    lora_targets: LoraTargetsFlag = None,
    merge: Annotated[
        bool, Option(help="Also export the model with the adapter merged into it.", rich_help_panel=LORA_PANEL)
    ] = False,
    cp: CpFlag = 1,
    ep: EpFlag = 1,
    ranks: RanksFlag = None,
    replicas: ReplicasFlag = 1,
    device: DeviceFlag = None,
    timeout: TimeoutFlag = TIMEOUT,
    precision: PrecisionFlag = None,
    offload: OffloadFlag = False,
    activation_checkpointing: CheckpointingFlag = False,
    offload_activations: OffloadActivationsFlag = False,
    refetch_keys: RefetchFlag = False,
    eval_data: Annotated[
        list[str] | None,
        Option(
            help="Held-out data, named in the same ways as --data. Its documents are never trained on.",
            metavar="SOURCE",
            rich_help_panel=_EVALUATION,
        ),
    ] = None,
    eval_every: Annotated[
        int | None,
        Option(
            min=1,
            help="Evaluate every N steps, and after the last step.",
            show_default=str(EVAL_EVERY),
            rich_help_panel=_EVALUATION,
        ),
    ] = None,
    eval_sequences: Annotated[
        int | None,
        Option(
            min=1, help="Evaluate on a fixed sample of N sequences.", show_default="all", rich_help_panel=_EVALUATION
        ),
    ] = None,
    recall: Annotated[
        bool,
        Option(
            help="Measure the indexers' recall, which is the share of dense attention that their top-k keys get, at "
            "the start and after each stage.",
            rich_help_panel=_EVALUATION,
        ),
    ] = True,
    retrieval: Annotated[
        bool,
        Option(
            help="End a run that has warmed up indexers from convert with a short test of retrieval.",
            rich_help_panel=_EVALUATION,
        ),
    ] = True,
    tracker: Annotated[
        list[TrackerName] | None,
        Option(
            help="Also send the metrics to TensorBoard, Weights & Biases or MLflow. Repeat the flag for several.",
            rich_help_panel=_LOGGING,
        ),
    ] = None,
    tracker_project: Annotated[
        str | None,
        Option(
            help="The project in Weights & Biases, or the experiment in MLflow.",
            metavar="NAME",
            show_default=f"WANDB_PROJECT or MLFLOW_EXPERIMENT_NAME if it is set, or else '{PROJECT}'",
            rich_help_panel=_LOGGING,
        ),
    ] = None,
    tensorboard: Annotated[
        bool, Option(help="This is short for --tracker tensorboard.", rich_help_panel=_LOGGING)
    ] = False,
    profile: Annotated[
        str | None,
        Option(
            help="Write a torch.profiler trace of these steps on each rank to OUTPUT/profile, as in 5 or 5-7,100.",
            metavar=f"STEPS{COMMA_SEPARATED}",
            rich_help_panel=_LOGGING,
        ),
    ] = None,
    save_every: Annotated[
        int,
        Option(
            min=0,
            help="Save a checkpoint every N steps, and after the last step. With 0, the run saves only on SIGTERM.",
            rich_help_panel=_SAVING,
        ),
    ] = 100,
    keep: Annotated[
        int,
        Option(
            min=1,
            help="The number of checkpoints to keep. A run that warms up indexers from convert also saves and keeps "
            "the end of each stage.",
            rich_help_panel=_SAVING,
        ),
    ] = 3,
    new_data: Annotated[
        bool,
        Option(
            "--new-data",
            help="Resume the weights and the optimizer although the data has changed. The new data starts from its "
            "beginning.",
            rich_help_panel=_SAVING,
        ),
    ] = False,
    export_dtype: Annotated[
        Precision, Option(help="The dtype of the exported model's weights.", rich_help_panel=_SAVING)
    ] = Precision.FP32,
) -> None:
    """Train a model on text or chats, with each sequence split over --cp ranks."""
    options = TrainOptions(**option_values(locals()))
    if context.args:
        context.fail(f"{context.args[0]} follows no flag. Repeat --data for each source, and put a glob in quotes.")
    with one_message():
        _check_config_is_in_place(config_file_of(context, "output"), options.output)
        options.check()
        with importing():
            from ..launch.start import launch
            from . import run

        raise typer.Exit(launch(Job(options, run.prepare, run.work)))
