"""Each layer's README shows that layer alone, in code that runs."""

import os
import re
import tomllib
from pathlib import Path

import pytest

from tests.support.ranks import on_ranks
from tests.support.trainers import launched

PACKAGES = Path(__file__).parents[1] / "packages"
CODE = {
    file.parent.name: "".join(re.findall(r"```python\n(.*?)```", file.read_text(), re.DOTALL))
    for file in sorted(PACKAGES.glob("*/README.md"))
}
del CODE["cli"]  # it has commands, which run with the manual's


def layers_needed(layer):
    pins = tomllib.loads((PACKAGES / layer / "pyproject.toml").read_text())["project"]["dependencies"]
    direct = [name.replace("-", "_") for name in re.findall(r"longshard-([\w-]+)==", " ".join(pins))]
    return {layer}.union(*map(layers_needed, direct))


@pytest.mark.parametrize("layer", CODE)
def test_a_readme_imports_its_layer_and_only_what_that_installs(layer):
    imported = set(re.findall(r"longshard(?:\.| import )(\w+)", CODE[layer]))
    assert layer in imported
    assert imported <= layers_needed(layer)


@on_ranks()
def run_code(tmp_path, layer, ranks):
    os.chdir(tmp_path)
    with launched():
        exec(CODE[layer], {"__name__": "__main__"})


@pytest.mark.parametrize("layer", CODE)
def test_a_readmes_code_runs(tmp_path, layer):
    run_code(tmp_path=tmp_path, layer=layer, ranks=2 if "torchrun" in CODE[layer] else 1)
