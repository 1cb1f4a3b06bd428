"""How a command ends when something is wrong."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer


def fail(message: str) -> NoReturn:
    """Print the message and exit with code 1. The checks of flags use this, because `UserError` needs torch."""
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(1) from None


@contextmanager
def one_message() -> Iterator[None]:
    """End the command with a message if the block meets bad input or a bad disk. Other errors keep their traceback."""
    try:
        yield
    except (ValueError, OSError) as error:
        if not _is_for_users(error):
            raise
        fail(str(error))


def describe(error: Exception) -> str:
    """Return an error's message, for another process to print. An error that is a bug also gets its traceback."""
    if _is_for_users(error):
        return str(error) or type(error).__name__
    return f"{type(error).__name__}: {error}\n\n{''.join(traceback.format_exception(error)).rstrip()}"


def _is_for_users(error: Exception) -> bool:
    if isinstance(error, OSError):
        return True
    # These are imported late, because they import torch.
    from longshard.data import DataError
    from longshard.dtensor import UserError

    return isinstance(error, UserError | DataError)
