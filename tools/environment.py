"""The virtual environment that the tools run in. It needs only Python to set itself up."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_FOLDER = ROOT / ".venv"
TORCH = "torch==2.13.0"
_TRITON = "triton==3.7.1; sys_platform == 'linux'"
"""The Triton that comes with that torch on a GPU. A CPU build names none, so pip would take the newest."""


def prepare(extra: str = "dev") -> dict[str, str]:
    """Install the project with one of its extras, unless that is done. Returns the variables that activate it."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"longshard needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    pins = [TORCH, _TRITON]
    stamp, wanted = _FOLDER / f"installed-{extra}", f"{ROOT}\n{pins}\n{(ROOT / 'pyproject.toml').read_text()}"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing into {_FOLDER} ...", flush=True)
        venv.create(_FOLDER, with_pip=True, symlinks=True)
        pip = [_FOLDER / "bin" / "python", "-m", "pip", "install", "--quiet", *pins, "--editable", f"{ROOT}[{extra}]"]
        if subprocess.run(pip).returncode:
            sys.exit("The installation failed; pip's message is above.")
        stamp.write_text(wanted)
    return {**os.environ, "VIRTUAL_ENV": str(_FOLDER), "PATH": f"{_FOLDER / 'bin'}{os.pathsep}{os.environ['PATH']}"}
