"""The flags of `longshard verify`, and their help."""

from typing import Annotated

import typer
from typer import Option

from ..errors import one_message
from ..flags import (
    DATA_PANEL,
    MODEL_PANEL,
    TIMEOUT,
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
    PrecisionFlag,
    RanksFlag,
    RefetchFlag,
    ReplicasFlag,
    StageFlag,
    TimeoutFlag,
    option_values,
)
from ..launch.rank import Job, importing
from ..options import PRESET
from .options import VerifyOptions

EXAMPLE = "Example: longshard verify --model path/to/config.json --cp 2"


def verify(
    config: ConfigFlag = None,
    model: Annotated[
        str,
        Option(
            help=f"The model's folder, hub name or config.json, or '{PRESET}' for a small built-in model. A large "
            "model is shrunk to a few layers and experts, and gets random weights.",
            metavar="NAME",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = PRESET,
    stage: StageFlag = None,
    seq_len: Annotated[
        int | None,
        Option(
            min=2,
            max=2**16,
            help="The number of tokens in the longest test document.",
            show_default="about a quarter more than the top-k keys cover",
            rich_help_panel=DATA_PANEL,
        ),
    ] = None,
    seed: Annotated[
        int,
        Option(min=0, max=2**32 - 1, help="The seed of the random tokens and weights.", rich_help_panel=DATA_PANEL),
    ] = 0,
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
    lora_rank: LoraRankFlag = None,
    lora_alpha: LoraAlphaFlag = None,
    lora_targets: LoraTargetsFlag = None,
) -> None:
    """Compare the losses and every gradient on your mesh with those of transformers in one process."""
    options = VerifyOptions(**option_values(locals()))
    with one_message():
        options.check()
        with importing():
            from ..launch.start import launch
            from . import run

        raise typer.Exit(launch(Job(options, run.prepare, run.work)))
