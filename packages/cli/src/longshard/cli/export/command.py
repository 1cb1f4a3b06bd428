"""The flags of `longshard export`, and their help."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..errors import one_message
from ..flags import ConfigFlag
from ..launch.rank import ending_on_sigterm, importing
from ..options import Precision
from .options import ExportOptions

EXAMPLE = "Example: longshard export --run runs/first --step 200 --output models/step-200"

_SOURCES = "If files have moved, or the run has not recorded them"


def export(
    run: Annotated[Path, Option(help="The --output of a longshard train. It may be unfinished, or still going.")],
    output: Annotated[Path, Option(help="The folder to write. It must be new or empty.")],
    config: ConfigFlag = None,
    step: Annotated[int | None, Option(min=0, help="The checkpoint's step.", show_default="the latest")] = None,
    dtype: Annotated[
        Precision | None, Option(help="The dtype of the model's weights.", show_default="the run's --export-dtype")
    ] = None,
    merge: Annotated[
        bool, Option("--merge", help="For a run with LoRA, write the merged model instead of the adapter.")
    ] = False,
    model: Annotated[
        str | None,
        Option(help="The model that the run began with.", show_default="the run's", rich_help_panel=_SOURCES),
    ] = None,
    tokenizer: Annotated[
        str | None,
        Option(help="A folder, a hub name, or 'bytes'.", show_default="the run's", rich_help_panel=_SOURCES),
    ] = None,
    chat_template: Annotated[
        Path | None, Option(help="A Jinja file that renders chats.", show_default="the run's", rich_help_panel=_SOURCES)
    ] = None,
    stop_at_end_of_turn: Annotated[
        bool | None,
        Option(
            help="Make generation stop on the token with which the chat template ends an answer.",
            show_default="if the run trained on chats, or has not recorded that",
            rich_help_panel=_SOURCES,
        ),
    ] = None,
) -> None:
    """Write one of a run's checkpoints as a Hugging Face model, or as a LoRA adapter."""
    with one_message():
        options = ExportOptions.resolve(
            run.expanduser(),
            output.expanduser(),
            step=step,
            dtype=dtype,
            merge=merge,
            model=model,
            tokenizer=tokenizer,
            chat_template=chat_template,
            stop_at_end_of_turn=stop_at_end_of_turn,
        )
        with importing():
            from .run import export_checkpoint

        with ending_on_sigterm():  # so that the unfinished folder is deleted
            export_checkpoint(options, typer.echo)
