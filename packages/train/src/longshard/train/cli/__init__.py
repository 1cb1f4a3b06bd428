"""The `longshard` command. It imports nothing slow until there is work to do."""

import typer

from . import plan_command, train_command, verify_command

__all__ = ["app"]

app = typer.Typer(
    help="Train DeepSeek Sparse Attention models on sequences too long for one device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(epilog=train_command.EXAMPLE)(train_command.train)
app.command(epilog=plan_command.EXAMPLE)(plan_command.plan)
app.command(epilog=verify_command.EXAMPLE)(verify_command.verify)
