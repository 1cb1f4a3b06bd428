"""ruff checks that docstrings exist and are well formed. This checks that the public ones are complete."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

from longshard.dsa import Queries

LAYERS = sorted(path.name for path in (Path(__file__).parents[1] / "packages").iterdir())
MODULES = [f"longshard.{name}" for name in LAYERS if name not in ("cli", "integrations")]
MODULES += ["longshard.integrations.transformers", "longshard.integrations.trl"]


def public_callables(module):
    for name in getattr(module, "__all__", ()):
        member = inspect.unwrap(getattr(module, name))
        if inspect.isfunction(member):
            yield name, member, member.__doc__
        elif inspect.isclass(member) and member.__module__.startswith("longshard."):
            for attribute, value in vars(member).items():
                function = getattr(value, "__func__", value)
                if not inspect.isfunction(function) or getattr(function, "__override__", False):
                    continue
                if function.__name__ == "<lambda>" or function.__module__ == "typing":  # a default; a protocol's stub
                    continue
                if member is not Queries and member.__name__.endswith("Queries"):  # the protocol explains these
                    continue
                if attribute == "__init__" and Path(function.__code__.co_filename).exists():  # not a dataclass's
                    yield name, function, f"{member.__doc__}{function.__doc__}"
                elif not attribute.startswith("_"):
                    yield f"{name}.{attribute}", function, inspect.getdoc(getattr(member, attribute))


def is_explained(name, argument, text):
    is_accessor = name.startswith("ModelSpec.")  # each takes a model, a layer or a name, and one line says which
    return bool(text) if is_accessor else re.search(rf"^\s*\**{argument}:", text, re.MULTILINE)


@pytest.mark.parametrize("module", MODULES)
def test_every_public_argument_is_explained(module):
    missing = [
        f"{name}({argument})"
        for name, function, text in public_callables(importlib.import_module(module))
        for argument in inspect.signature(function).parameters
        if argument not in ("self", "cls") and not is_explained(name, argument, text or "")
    ]
    assert missing == []
