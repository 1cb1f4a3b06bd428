"""The `longshard` command. It imports torch only once the flags and the paths have been checked."""

from contextlib import suppress
from typing import Annotated

import typer

from .convert import command as convert_command
from .eval import command as eval_command
from .export import command as export_command
from .help import Command, Group
from .plan import command as plan_command
from .train import command as train_command
from .verify import command as verify_command

__all__ = ["app"]

app = typer.Typer(
    cls=Group,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # rich's tables cut the flags' names short on a narrow terminal
    pretty_exceptions_enable=False,
)
"""The command, as a Typer application. Calling it runs the command line in `sys.argv`."""


def _show_version(wanted: bool) -> None:
    if not wanted:
        return
    from importlib.metadata import PackageNotFoundError, version

    own = "of an unknown version"
    for distribution in ("longshard", "longshard-cli"):  # all layers in one distribution, or this layer alone
        with suppress(PackageNotFoundError):
            own = version(distribution)
    typer.echo(f"longshard {own} (torch {version('torch')}, transformers {version('transformers')})")
    raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Train DeepSeek Sparse Attention models on sequences too long for one device."""


app.command(cls=Command, epilog=convert_command.EXAMPLE)(convert_command.convert)
app.command(cls=Command, epilog=train_command.EXAMPLE, context_settings={"allow_extra_args": True})(train_command.train)
app.command("eval", cls=Command, epilog=eval_command.EXAMPLE)(eval_command.evaluate)
app.command(cls=Command, epilog=export_command.EXAMPLE)(export_command.export)
app.command(cls=Command, epilog=plan_command.EXAMPLE)(plan_command.plan)
app.command(cls=Command, epilog=verify_command.EXAMPLE)(verify_command.verify)
