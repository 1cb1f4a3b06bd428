"""The flags of `longshard eval`, and their help."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..config_file import COMMA_SEPARATED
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

_RETRIEVAL = "Retrieval"


def evaluate(
    model: Annotated[str, Option(help="The model's folder or hub name.", metavar="NAME", rich_help_panel=MODEL_PANEL)],
    data: Annotated[
        list[str] | None,
        Option(
            help=DATA_HELP,
            metavar="SOURCE",
            show_default="with --retrieval, the source code of Python's standard library",
            rich_help_panel=DATA_PANEL,
        ),
    ] = None,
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
    topk: Annotated[
        str | None,
        Option(
            help="The number of keys that each query attends to. With several, such as 128,512, each is evaluated.",
            metavar=f"NUMBER{COMMA_SEPARATED}",
            show_default="the model's",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    window: Annotated[
        bool,
        Option(
            "--window",
            help="Attend to a sliding window of top-k keys instead of the indexers' keys, as a baseline.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = False,
    retrieval: Annotated[
        bool,
        Option(
            "--retrieval",
            help="Plant facts in the text and ask for them, with dense attention, top-k attention and a window. This "
            "replaces the loss on the text.",
            rich_help_panel=_RETRIEVAL,
        ),
    ] = False,
    lengths: Annotated[
        str | None,
        Option(
            help="The lengths of the contexts, in tokens.",
            metavar=f"NUMBER{COMMA_SEPARATED}",
            show_default="--seq-len, and its half and its quarter if they are at least 512",
            rich_help_panel=_RETRIEVAL,
        ),
    ] = None,
    samples: Annotated[
        int | None,
        Option(
            min=1,
            help="The number of documents for each length and task. One of each task has up to 48 questions in all.",
            show_default="1",
            rich_help_panel=_RETRIEVAL,
        ),
    ] = None,
    chat: Annotated[
        bool | None,
        Option(
            help="Put the text in a user's turn, and the answers in the assistant's.",
            show_default="if the tokenizer has a chat template",
            rich_help_panel=_RETRIEVAL,
        ),
    ] = None,
    plot: Annotated[
        Path | None,
        Option(help="Draw the results in this .png, .svg or .pdf file.", metavar="FILE", rich_help_panel=_RETRIEVAL),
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
    """Measure a model's loss on held-out data and its indexers' recall, or how well it finds facts in its context."""
    options = EvalOptions(**option_values(locals()))
    with one_message():
        options.check()
        with importing():
            from ..launch.start import launch
            from . import run

        raise typer.Exit(launch(Job(options, run.prepare, run.work)))
