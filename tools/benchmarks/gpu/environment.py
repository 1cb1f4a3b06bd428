"""Check an environment from its metadata alone, which takes a fraction of a second."""

import subprocess
import tomllib
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, distributions, requires, version
from shutil import which

from packaging.requirements import Requirement

from ...environment import ROOT


def problems(names: list[str], *, with_gpu: bool) -> list[str]:
    """List what is missing or has a version that longshard does not support, given the distributions in use."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    own, declared = map(Requirement, project["dependencies"]), map(Requirement, [*extras["cuda"], *extras["dev"]])
    wanted = [each for each in own if each.name in names or "longshard" in names]
    wanted += [each for each in declared if each.name in names]
    found = [problem for requirement in wanted for problem in _unmet(requirement, "longshard")]
    if not found and any(each.name == "transformers" for each in wanted):  # it would refuse to be imported
        theirs = map(Requirement, requires("transformers") or [])
        found += [problem for requirement in theirs for problem in _unmet(requirement, "transformers")]
    return list(dict.fromkeys([*found, *(_without_gpu() if with_gpu else [])]))


def _unmet(requirement: Requirement, owner: str) -> Iterator[str]:
    if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
        return
    wanted = f"{owner} needs {requirement.name}{requirement.specifier}"
    try:
        if not requirement.specifier.contains(found := version(requirement.name), prereleases=True):
            yield f"{wanted}, and this is {found}."
    except PackageNotFoundError:
        yield f"{wanted}, which is not installed."


def _without_gpu() -> Iterator[str]:
    if not which("nvidia-smi") or subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True).returncode:
        yield "nvidia-smi finds no GPU. Pass --rehearse to run on the CPU."
    elif any(each.version.endswith("+cpu") for each in distributions(name="torch")):
        yield "This build of torch has no CUDA."
