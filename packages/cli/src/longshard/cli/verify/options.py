"""The options of `longshard verify`."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option
from typing_extensions import override

from ..flags import (
    DATA_PANEL,
    MODEL_PANEL,
    StageFlag,
)
from ..options import PRESET
from ..paths import check_model
from ..rank_options import StepOptions


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(StepOptions):
    """The flags of `longshard verify`."""

    model: Annotated[
        str,
        Option(
            help=f"The model's folder, hub name or config.json, or '{PRESET}' for a small built-in model. A large "
            "model is shrunk to a few layers and experts, and gets random weights.",
            metavar="NAME",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = PRESET
    stage: StageFlag = None
    seq_len: Annotated[
        int | None,
        Option(
            min=2,
            max=2**16,
            help="The number of tokens in the longest test document.",
            show_default="about a quarter more than the top-k keys cover",
            rich_help_panel=DATA_PANEL,
        ),
    ] = None
    seed: Annotated[
        int,
        Option(min=0, max=2**32 - 1, help="The seed of the random tokens and weights.", rich_help_panel=DATA_PANEL),
    ] = 0

    @override
    def check_machine(self) -> None:
        super().check_machine()
        if self.model != PRESET:
            check_model(self.model)
