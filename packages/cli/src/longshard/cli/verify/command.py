"""The flags of `longshard verify`, and their help."""

import os
from typing import Annotated

import typer
from typer import Option

from ..errors import one_message
from ..flags import (
    TIMEOUT,
    CheckpointingFlag,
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
)
from ..launch.rank import importing
from ..options import PRESET
from .options import VerifyOptions

EXAMPLE = "Example: longshard verify --model path/to/config.json --cp 2"


def verify(
    model: Annotated[
        str,
        Option(
            help=f"A model's folder, hub name or config.json, or '{PRESET}'. A large model is cut to a few layers "
            "and experts, with random weights."
        ),
    ] = PRESET,
    stage: StageFlag = None,
    seq_len: Annotated[
        int | None,
        Option(
            min=2, max=2**16, help="Tokens in the longest document.", show_default="a quarter more than top-k covers"
        ),
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="The seed of the tokens and the random weights.")] = 0,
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
    flags = dict(locals())
    flags["model"] = os.path.expanduser(model)  # noqa: PTH111
    with one_message():
        options = VerifyOptions(**flags)
        with importing():
            from ..launch.start import launch
            from . import run

        raise typer.Exit(launch(options, run.check, run.work))
