"""The layout of `--help`: flags grouped by topic, in sentences that wrap to the terminal's width."""

import inspect
import shutil
import textwrap
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from typing import Any, get_args, get_type_hints

from typer.core import TyperCommand, TyperGroup
from typing_extensions import override

_MAX_WIDTH = 120
_NAME_COLUMN = 30
_MIN_WIDTH_FOR_COLUMNS = 80
"""On a narrower terminal, each description starts below its flag."""
_PLACEHOLDERS = {int: "N", float: "NUMBER", Path: "PATH"}


class Command(TyperCommand):
    """A command whose help has a section for each `rich_help_panel` of its flags, in the order of the signature."""

    @override
    def format_help(self, ctx: Any, formatter: Any) -> None:
        types = get_type_hints(inspect.unwrap(self.callback)) if self.callback else {}
        sections: dict[str, list[tuple[str, str]]] = {}
        for flag in self.get_params(ctx):
            row = _flag_usage(flag, types.get(str(flag.name))), _flag_description(flag)
            sections.setdefault(getattr(flag, "rich_help_panel", None) or "Options", []).append(row)
        formatter.write(_page(f"{ctx.command_path} [OPTIONS]", self.help, sections, self.epilog))


class Group(TyperGroup):
    """The top-level command, whose help gives each command's whole summary."""

    @override
    def format_help(self, ctx: Any, formatter: Any) -> None:
        sections = {
            "Commands": [(name, _summary(command.help)) for name, command in self.commands.items()],
            "Options": [(_flag_usage(flag, None), _flag_description(flag)) for flag in self.get_params(ctx)],
        }
        epilog = f"Run '{ctx.command_path} COMMAND --help' to see a command's flags."
        formatter.write(_page(f"{ctx.command_path} COMMAND [OPTIONS]", self.help, sections, epilog))


def _summary(docstring: str | None) -> str:
    return inspect.cleandoc(docstring or "").partition("\n\n")[0]


def _flag_usage(flag: Any, annotation: object) -> str:
    """Return a flag as one types it, such as `--cp N` or `--recall, --no-recall`."""
    if flag.is_flag:
        return ", ".join([*flag.opts, *flag.secondary_opts])
    while arguments := get_args(annotation):  # from `list[T] | None` to `T`
        annotation = arguments[0]
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return f"{flag.opts[0]} {'|'.join(choice.value for choice in annotation)}"
    return f"{flag.opts[0]} {flag.metavar or _PLACEHOLDERS.get(annotation, 'TEXT')}"  # type: ignore[call-overload]


def _flag_description(flag: Any) -> str:
    """Return a flag's help, followed by its default."""
    if flag.required:
        return f"{flag.help} Required."
    default = flag.show_default if isinstance(flag.show_default, str) else flag.default
    if default is None or default is False:
        return str(flag.help)
    return f"{flag.help} Default: {'on' if default is True else default}."


def _page(usage: str, docstring: str | None, sections: dict[str, list[tuple[str, str]]], epilog: str | None) -> str:
    width = max(20, min(shutil.get_terminal_size().columns, _MAX_WIDTH) - 1)
    blocks = [_wrap(text, width) for text in (f"Usage: {usage}", *inspect.cleandoc(docstring or "").split("\n\n"))]
    blocks += [[*_wrap(f"{title}:", width), *_table(rows, width)] for title, rows in sections.items()]
    blocks.append(_wrap(epilog or "", width))
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def _table(rows: Iterable[tuple[str, str]], width: int) -> Iterator[str]:
    rows = list(rows)
    column = min(_NAME_COLUMN, max(len(name) for name, _ in rows) + 4) if width + 1 >= _MIN_WIDTH_FOR_COLUMNS else 6
    for name, description in rows:
        first, *rest = _wrap(description, width, column) or [""]
        if len(name) + 4 <= column:
            yield f"  {name}{first[len(name) + 2 :]}"
        else:
            yield from [*_wrap(name, width, 2), first]
        yield from rest


def _wrap(text: str, width: int, indent: int = 0) -> list[str]:
    """Break lines only at spaces, so that a flag's name stays whole."""
    margin = " " * indent
    return textwrap.wrap(
        text, width, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False, break_long_words=False
    )
