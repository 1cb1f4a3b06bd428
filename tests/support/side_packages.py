"""Install packages that only one test's process may see."""

import os
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

FLA = "fla-core==0.6.2"


def installed_aside(name: str, *requirements: str) -> Path:
    """Return a folder of this name in the environment. The first call installs these into it, without dependencies."""
    folder = Path(sys.prefix, name)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            print(f"Installing {' and '.join(requirements)} into {folder} ...", flush=True)
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={folder}"]
            subprocess.run([*pip, *requirements], check=True)
    return folder


def fla_folder() -> Path:
    """Return where flash-linear-attention is. In the environment itself, transformers would call it too."""
    return installed_aside(FLA, FLA, "einops")


def importing_from(variables: dict[str, str], *folders: Path) -> dict[str, str]:
    """Return the variables of a process that looks in these folders first."""
    paths = [*map(str, folders), variables.get("PYTHONPATH")]
    return variables | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
