"""The flags of `longshard eval`, and their help."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..errors import one_message
from ..flags import (
    DATA_HELP,
    DATA_PANEL,
    MODEL_PANEL,
    TIMEOUT,
    ChatTemplateFlag,
    ChatTemplateKwargsFlag,
    ConfigFlag,
    CpFlag,
    DeviceFlag,
    EpFlag,
    OffloadFlag,
    PrecisionFlag,
    RanksFlag,
    ReplicasFlag,
    TextColumnFlag,
    TimeoutFlag,
    TokenizerFlag,
    option_values,
)
from ..launch.rank import Job, importing
from ..options import LONGEST, StageName
from .options import EvalOptions

EXAMPLE = "Example: longshard eval --model runs/first/model --data held-out.jsonl --seq-len 8192 --cp 2"


def evaluate(
    model: Annotated[str, Option(help="The model's folder or hub name.", metavar="NAME", rich_help_panel=MODEL_PANEL)],
    data: Annotated[list[str], Option(help=DATA_HELP, metavar="SOURCE", rich_help_panel=DATA_PANEL)],
    config: ConfigFlag = None,
    seq_len: Annotated[
        int | None,
        Option(
            min=2,
            max=LONGEST,
            help="The number of tokens in a sequence. A longer document is cut into pieces of this length.",
            show_default="the model's context, but at most 8192",
            rich_help_panel=DATA_PANEL,
        ),
    ] = None,
    stage: Annotated[
        StageName | None,
        Option(
            help="The attention to evaluate with. It is dense in 'base' and 'dense', and top-k in 'sparse' and "
            "'frozen'.",
            show_default="frozen, or base for a model without indexers",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    json: Annotated[Path | None, Option(help="Also write the results to this JSON file.", metavar="FILE")] = None,
    recall: Annotated[bool, Option(help="Also measure the indexers' recall, which takes a second pass.")] = True,
    sequences: Annotated[
        int | None,
        Option(
            min=1, help="Evaluate on a fixed sample of N sequences.", show_default="all", rich_help_panel=DATA_PANEL
        ),
    ] = None,
    tokenizer: TokenizerFlag = None,
    text_column: TextColumnFlag = None,
    chat_template: ChatTemplateFlag = None,
    chat_template_kwargs: ChatTemplateKwargsFlag = None,
    cp: CpFlag = 1,
    ep: EpFlag = 1,
    ranks: RanksFlag = None,
    replicas: ReplicasFlag = 1,
    device: DeviceFlag = None,
    precision: PrecisionFlag = None,
    timeout: TimeoutFlag = TIMEOUT,
    offload: OffloadFlag = False,
) -> None:
    """Measure a model's loss on held-out data, overall and by position in the document, and its indexers' recall."""
    options = EvalOptions(**option_values(locals()))
    with one_message():
        options.check()
        with importing():
            from ..launch.start import launch
            from . import run

        raise typer.Exit(launch(Job(options, run.prepare, run.work)))
