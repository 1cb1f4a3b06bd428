"""Read `--config`: a YAML file whose keys are the names of a command's flags.

The file is parsed into YAML's nodes, and each value goes to its flag as the text that the user wrote. So YAML's guesses
at types, by which `1e-5` is a string, `010` is 8 and `no` is false, never reach a flag.
"""

import json
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import typer
import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

COMMA_SEPARATED, JSON = ",...", "JSON"
"""A flag whose metavar ends in one of these also takes a YAML list or a YAML mapping, respectively."""

_NULL = "tag:yaml.org,2002:null"
_ORIGINS = f"{__name__}.origins"
_JSON_LITERAL = re.compile(r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[-+]?[0-9]+)?")


class _BadEntryError(Exception):
    """Something is wrong with a node of the file."""

    def __init__(self, node: Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def read_config_files(context: typer.Context, files: list[Path] | None) -> list[Path] | None:
    """Make the files' values the defaults of the command's flags. A later file overrides an earlier one.

    This is the callback of `--config`, which runs before any other flag is processed.

    Raises:
        typer.BadParameter: If a file cannot be read, or holds a key or a value that the command does not take.
    """
    values: dict[str, object] = {}
    for file in files or ():
        try:
            own = _read_values(context, file.expanduser().read_bytes())
        except OSError as error:
            raise typer.BadParameter(f"{file} cannot be read ({error.strerror}).") from error
        except (yaml.YAMLError, RecursionError) as error:
            raise typer.BadParameter(f"{file} is not valid YAML: {_describe(error)}") from error
        except _BadEntryError as error:
            raise typer.BadParameter(f"{file}, {error}") from error
        values |= own
        context.meta.setdefault(_ORIGINS, {}).update(dict.fromkeys(own, file.expanduser()))
    context.default_map = {name: value for name, value in values.items() if value is not None}
    return files


def config_file_of(context: typer.Context, name: str) -> Path | None:
    """Return the `--config` file that a flag's value comes from, or `None` if it comes from none."""
    source = context.get_parameter_source(name)
    return context.meta.get(_ORIGINS, {}).get(name) if source and source.name == "DEFAULT_MAP" else None


def _describe(error: Exception) -> str:
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return str(error).splitlines()[0]
    advice = " Put a value that starts with * in quotes." if "alias" in str(error) else ""
    problem = ", ".join(filter(None, (error.context, error.problem)))
    return f"line {error.problem_mark.line + 1}: {problem}.{advice}"


def _read_values(context: typer.Context, content: bytes) -> dict[str, object]:
    """Return the value of each flag that the file names, or `None` where it asks for the default."""
    root = yaml.compose(content, yaml.SafeLoader)  # from bytes, PyYAML detects a byte order mark
    if root is None or root.tag == _NULL:
        return {}
    if not isinstance(root, MappingNode):
        raise _BadEntryError(root, "the file must have a line for each flag, such as 'seq-len: 4096'.")
    _check_plain(root)
    flags = {
        name.removeprefix("--"): flag
        for flag in context.command.params
        for name in (*flag.opts, *flag.secondary_opts)
        if flag.name != "config"
    }
    values: dict[str, object] = {}
    for key, node in root.value:
        name = key.value.removeprefix("--").replace("_", "-")
        if (flag := flags.get(name)) is None:
            raise _BadEntryError(key, _unknown_key(key.value, name, list(flags), context.command.name))
        if flag.name in values:
            raise _BadEntryError(key, f"{key.value} sets {flag.opts[0]} a second time. Keep one of the two lines.")
        value = values[str(flag.name)] = _flag_value(flag, key.value, node, negated=f"--{name}" in flag.secondary_opts)
        try:
            if value is not None:
                flag.process_value(context, value)
        except typer.BadParameter as error:
            raise _BadEntryError(node, f"{key.value} cannot be {value}. {error.message}") from error
    return values


def _check_plain(node: Node) -> None:
    """Refuse what would be dropped silently: tags such as `!include`, and a key that occurs twice in a mapping."""
    if node.tag.startswith("!") or "python/" in node.tag:
        raise _BadEntryError(node, f"the tag {node.tag} is not supported. If it is text, put it in quotes.")
    if isinstance(node, SequenceNode):
        for item in node.value:
            _check_plain(item)
    if isinstance(node, MappingNode):
        seen = set()
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise _BadEntryError(key, "a key must be a name.")
            if key.value in seen:
                raise _BadEntryError(key, f"{key.value} is set a second time. Keep one of the two lines.")
            seen.add(key.value)
            _check_plain(value)


def _unknown_key(key: str, name: str, names: list[str], command: str | None) -> str:
    if name == "config":
        return "one file cannot include another. Repeat --config on the command line instead."
    # Another trainer's name often contains ours, as `num_train_steps` does, or has it as its initials.
    name, words = name.lower(), name.lower().split("-")
    related = [each for each in names if f"-{each}-" in f"-{name}-" or each == "".join(word[:1] for word in words)]
    nearest = get_close_matches(name, names, 1, 0.75) or related or get_close_matches(name, names, 1, 0)
    return f"{key} is not a flag of longshard {command}. Did you mean {nearest[0]}?"


def _flag_value(flag: Any, key: str, node: Node, *, negated: bool) -> object:
    """Return a node as the command line would give it: text, a list of texts, or a switch's state."""
    if node.tag == _NULL:
        return None
    if flag.is_flag:
        state = yaml.SafeLoader.bool_values.get(node.value.lower()) if isinstance(node, ScalarNode) else None
        if state is None:
            raise _BadEntryError(node, f"{key} is a switch, so it must be true or false.")
        return state != negated
    metavar = flag.metavar or ""
    if isinstance(node, MappingNode) and metavar == JSON:
        return json.dumps(_json_value(node), ensure_ascii=False)
    takes_list = flag.multiple or metavar.endswith(COMMA_SEPARATED)
    items = node.value if isinstance(node, SequenceNode) and takes_list else [node]
    if not all(isinstance(item, ScalarNode) and item.tag != _NULL for item in items):
        wanted = "a value or a list of values" if takes_list else "one value"
        raise _BadEntryError(node, f"{key} takes {wanted}. Put text with brackets, braces or ': ' in quotes.")
    texts = [item.value for item in items]
    return (texts if flag.multiple else ",".join(texts)) if texts else None


def _json_value(node: Node) -> object:
    """Return a node as data. Only what JSON would read as a number, a boolean or null is not text."""
    if isinstance(node, MappingNode):
        return {key.value: _json_value(value) for key, value in node.value}
    if isinstance(node, SequenceNode):
        return list(map(_json_value, node.value))
    if node.tag == _NULL:
        return None
    is_quoted, text = getattr(node, "style", None) is not None, node.value.lower()
    if not is_quoted and text in ("yes", "no", "on", "off"):  # as text, even "no" would count as true in a template
        raise _BadEntryError(node, f"{node.value} may be a switch or text. Write true or false, or put it in quotes.")
    return json.loads(text) if not is_quoted and _JSON_LITERAL.fullmatch(text) else node.value
