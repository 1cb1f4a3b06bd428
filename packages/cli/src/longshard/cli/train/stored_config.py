"""Write OUTPUT/config.yaml: the `--config` file that repeats a run from any working directory."""

import glob
import hashlib
import sys
from collections.abc import Callable
from dataclasses import fields
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from longshard.storage import durable

from ..options import PRESET
from ..paths import HUB_DATA, expand_home
from .options import TrainOptions

_HEADER = """\
# The flags of this run's latest command. To resume the run: longshard train --config THIS_FILE
# null stands for the flag's default. Once you edit this file, longshard never replaces it. Checksum: {}
"""
_REPEATS = "# To repeat the run, add another --output.\n"
_ONLY_RESUMES = """\
# The run was given more steps or new data on its way, so this file alone does not repeat it.
# The flags of its earlier commands are in the files config.old-N.yaml.
"""


def flag_values(options: TrainOptions) -> dict[str, Any]:
    """Return each flag's name and value as plain data, with absolute paths."""
    names = sorted((field.name for field in fields(options)), key=lambda name: name not in TrainOptions.__annotations__)
    # `--new-data` allows one change of the data. Stored, it would let every later change pass unnoticed.
    values = {name: _plain(getattr(options, name)) for name in names if name != "new_data"}
    for name, keyword in (("model", PRESET), ("tokenizer", "bytes")):
        if values[name] not in (None, "", keyword) and Path(values[name]).exists():  # or else it is a hub name
            values[name] = _absolute(values[name])
    for name in ("data", "eval_data"):
        values[name] = [_absolute_source(source) for source in values[name] or ()] or None
    return {name.replace("_", "-"): value for name, value in values.items()}


def store_config(options: TrainOptions, say: Callable[[str], None], *, has_changed: bool = False) -> None:
    """Write the run's flags into its folder. No file is lost, and a failure is only a warning.

    A `config.yaml` that the user has written or edited stays as it is, and the flags go to `config.run-1.yaml`. An
    earlier command's file with other flags is kept as `config.old-N.yaml`. `has_changed` says that the run has
    been given more steps or new data, so that its latest flags alone do not repeat it.
    """
    body = yaml.dump(flag_values(options), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize)
    folder, text = options.output, _with_header((_ONLY_RESUMES if has_changed else _REPEATS) + body)
    try:
        names = (f"config.run-{number}.yaml" if number else "config.yaml" for number in count())
        file = next(path for name in names if _is_free(path := folder / name) or _is_generated(path))
        if file.exists() and (earlier := file.read_text("utf-8")) != text:
            backups = (folder / f"config.old-{number}.yaml" for number in count(1))
            durable.write_text(next(filter(_is_free, backups)), earlier)
        durable.write_text(file, text)
    except OSError as error:
        say(f"Warning: this run's flags could not be written to {folder} ({error}).")
    else:
        if file.name != "config.yaml":
            say(f"{folder / 'config.yaml'} is yours, so this run's flags are in {file}")


class _Dumper(yaml.SafeDumper):
    """Puts text values in quotes, so that no YAML reader takes a column named `1e5` or `no` for something else."""

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        node = super().represent_mapping(tag, mapping, flow_style)
        for key, _ in node.value:
            key.style = None
        return node


_Dumper.add_representer(str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, style='"'))


def _with_header(body: str) -> str:
    return _HEADER.format(hashlib.sha256(body.encode()).hexdigest()[:8]) + body


def _is_free(path: Path) -> bool:
    return not (path.exists() or path.is_symlink())


def _is_generated(file: Path) -> bool:
    """Return whether the file is just as an earlier command wrote it."""
    if file.is_symlink() or not file.is_file():
        return False
    text = file.read_bytes().decode(errors="replace")
    return text == _with_header(text.split("\n", _HEADER.count("\n"))[-1])


def _plain(value: object) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, Path):
        return _absolute(value)
    return str(value) if isinstance(value, str) else value  # an enum's member becomes its text


def _absolute(name: str | Path, *, is_glob: bool = False) -> str:
    """Join a path to the working directory. Links stay unresolved, because a file's name decides how it is read."""
    base, parts = Path.cwd(), list(Path(name).parts)
    while parts[:1] == [".."]:
        base = base.parent
        del parts[0]
    return str(Path(glob.escape(str(base)) if is_glob else base, *parts))


def _absolute_source(source: str) -> str:
    if not source.startswith(HUB_DATA):
        return _absolute(path := expand_home(source), is_glob=not Path(path).exists())
    name, colon, rest = source.removeprefix(HUB_DATA).partition(":")
    return f"{HUB_DATA}{_absolute(path)}{colon}{rest}" if Path(path := expand_home(name)).is_dir() else source
