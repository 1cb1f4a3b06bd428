"""The entry of `longshard train`. It checks the flags before it imports torch."""

from pathlib import Path

import typer

from ..config_file import config_file_of
from ..errors import fail
from ..flags import with_flags
from ..launch.rank import Job, importing
from .options import TrainOptions
from .record import RECORD

EXAMPLE = "Example: longshard train --output runs/first --cp 2 --steps 60 --base-steps 30 --dense-steps 10"


def _check_config_is_in_place(file: Path | None, output: Path) -> None:
    """Refuse the config of a run that was copied or moved, which would train in the run's former folder."""
    if file and (file.parent / RECORD).exists() and file.parent.resolve() != output.resolve():
        fail(
            f"{file} is in the folder of a run, but its output is another folder, {output}. To go on with the run "
            f"beside the file, pass --output {file.parent}. Otherwise pass the --output that you mean."
        )


@with_flags(TrainOptions)
def train(context: typer.Context, options: TrainOptions) -> None:
    """Train a model on text or chats, with each sequence split over --cp ranks."""
    if context.args:
        context.fail(f"{context.args[0]} follows no flag. Repeat --data for each source, and put a glob in quotes.")
    _check_config_is_in_place(config_file_of(context, "output"), options.output)
    options.check()
    with importing():
        from ..launch.start import launch
        from . import run

    raise typer.Exit(launch(Job(options, run.prepare, run.work)))
