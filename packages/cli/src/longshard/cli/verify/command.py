"""The entry of `longshard verify`. It checks the flags before it imports torch."""

import typer

from ..flags import with_flags
from ..launch.rank import Job, importing
from .options import VerifyOptions

EXAMPLE = "Example: longshard verify --model path/to/config.json --cp 2"


@with_flags(VerifyOptions)
def verify(_context: typer.Context, options: VerifyOptions) -> None:
    """Compare the losses and every gradient on your mesh with those of transformers in one process."""
    options.check()
    with importing():
        from ..launch.start import launch
        from . import run

    raise typer.Exit(launch(Job(options, run.prepare, run.work)))
