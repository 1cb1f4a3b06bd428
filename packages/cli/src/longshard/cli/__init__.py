"""The `longshard` command. It imports nothing slow until there is work to do."""

import shutil

import typer

from .convert import command as convert_command
from .eval import command as eval_command
from .export import command as export_command
from .plan import command as plan_command
from .train import command as train_command
from .verify import command as verify_command

__all__ = ["app"]

app = typer.Typer(
    help="Train DeepSeek Sparse Attention models on sequences too long for one device.",
    no_args_is_help=True,
    add_completion=False,
    # On a narrower terminal, rich's tables cut the flags' names short.
    rich_markup_mode="rich" if shutil.get_terminal_size().columns >= 130 else None,
    pretty_exceptions_enable=False,
)
app.command(epilog=convert_command.EXAMPLE)(convert_command.convert)
app.command(epilog=train_command.EXAMPLE, context_settings={"allow_extra_args": True})(train_command.train)
app.command("eval", epilog=eval_command.EXAMPLE)(eval_command.evaluate)
app.command(epilog=export_command.EXAMPLE)(export_command.export)
app.command(epilog=plan_command.EXAMPLE)(plan_command.plan)
app.command(epilog=verify_command.EXAMPLE)(verify_command.verify)
