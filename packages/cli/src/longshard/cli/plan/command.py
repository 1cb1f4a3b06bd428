"""The entry of `longshard plan`. It checks the flags before it imports torch."""

import typer

from ..flags import with_flags
from ..launch.rank import importing
from .options import PlanOptions

EXAMPLE = "Example: longshard plan --model deepseek_v32 --seq-len 131072 --devices 256 --activation-checkpointing"


@with_flags(PlanOptions)
def plan(_context: typer.Context, options: PlanOptions) -> None:
    """Estimate a step's memory, traffic and time, and suggest meshes. This starts no rank and loads no weight."""
    options.check()
    with importing():
        from .report import show_plan

    show_plan(options)
