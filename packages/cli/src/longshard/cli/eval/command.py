"""The entry of `longshard eval`. It checks the flags before it imports torch."""

import typer

from ..flags import with_flags
from ..launch.rank import Job, importing
from .options import EvalOptions

EXAMPLE = "Example: longshard eval --model runs/first/model --data held-out.jsonl --seq-len 8192 --cp 2"


@with_flags(EvalOptions)
def evaluate(_context: typer.Context, options: EvalOptions) -> None:
    """Measure a model's loss on held-out data and its indexers' recall, or how well it finds facts in its context."""
    options.check()
    with importing():
        from ..launch.start import launch
        from . import run

    raise typer.Exit(launch(Job(options, run.prepare, run.work)))
