"""The flags of `longshard export`, and their help."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..errors import fail, one_message
from ..flags import EXPORT_DTYPE_HELP, STOCHASTIC_HELP, ConfigFlag
from ..launch.rank import ending_on_sigterm, importing
from ..options import ExportDtype
from ..paths import expand_home
from .options import ExportOptions, Program, check_without_run

EXAMPLE = "Example: longshard export --run runs/first --step 200 --output models/step-200"

_SERVING = "For another program"
_SOURCES = "If files have moved, or the run has not recorded them"


def export(
    *,
    run: Annotated[
        Path | None, Option(help="The --output of a longshard train. It may be unfinished, or still going.")
    ] = None,
    output: Annotated[Path, Option(help="The folder to write. It must be new or empty.")],
    config: ConfigFlag = None,
    step: Annotated[int | None, Option(min=0, help="The checkpoint's step.", show_default="the latest")] = None,
    dtype: Annotated[
        ExportDtype | None,
        Option(help=EXPORT_DTYPE_HELP, show_default="the run's --export-dtype; with --serving, bf16"),
    ] = None,
    stochastic_rounding: Annotated[bool, Option("--stochastic-rounding", help=STOCHASTIC_HELP)] = False,
    merge: Annotated[
        bool, Option("--merge", help="For a run with LoRA, write the merged model instead of the adapter.")
    ] = False,
    serving: Annotated[
        Program | None,
        Option(help="Write a folder that this program runs sparsely. LoRA is merged.", rich_help_panel=_SERVING),
    ] = None,
    check: Annotated[
        bool,
        Option(help="Check that folder beyond top-k on the CPU, and store reference logits.", rich_help_panel=_SERVING),
    ] = True,
    model: Annotated[
        str | None,
        Option(
            help="The model that the run began with. With --serving and no --run, the model to export.",
            show_default="the run's",
            rich_help_panel=_SOURCES,
        ),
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
    """Write one of a run's checkpoints as a Hugging Face model, as a LoRA adapter, or for a server."""
    with one_message():
        if serving is None and not check:
            fail("--no-check needs --serving. Leave it out.")
        if run is None:
            if not (serving and model):
                fail("Name a run with --run. To export a finished model for a server, give --model and --serving.")
            of_runs: dict[str, object] = {"--step": step, "--merge": merge or None, "--tokenizer": tokenizer}
            of_runs |= {"--chat-template": chat_template, "--stop-at-end-of-turn": stop_at_end_of_turn}
            of_runs["--stochastic-rounding"] = stochastic_rounding or None
            check_without_run(expand_home(model), output.expanduser(), of_runs)
            with importing():
                from .run import export_model

            with ending_on_sigterm():
                export_model(
                    expand_home(model), output.expanduser(), serving, dtype or ExportDtype.BF16, check, typer.echo
                )
            return
        options = ExportOptions.resolve(
            run.expanduser(),
            output.expanduser(),
            step=step,
            dtype=dtype,
            stochastic_rounding=stochastic_rounding,
            merge=merge,
            serving=serving,
            check=check,
            model=model,
            tokenizer=tokenizer,
            chat_template=chat_template,
            stop_at_end_of_turn=stop_at_end_of_turn,
        )
        with importing():
            from .run import export_checkpoint

        with ending_on_sigterm():  # so that the unfinished folder is deleted
            export_checkpoint(options, typer.echo)
