"""flash-linear-attention's own kernels against the definition: on a GPU, or else in Triton's interpreter."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from filelock import FileLock

RELEASE = "fla-core==0.6.2"


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("triton"), reason="It needs Triton.")
@pytest.mark.parametrize("decay", ["head", "channel"])
def test_results_and_gradients_equal_the_definitions(decay):
    # It gets a folder and a process of its own, because transformers would call it too, and then be no reference.
    folder = Path(sys.prefix, RELEASE)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={folder}"]
            subprocess.run([*pip, RELEASE, "einops"], check=True)
    paths = [str(folder), str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    subprocess.run([sys.executable, "-m", "tests.support.fla_check", decay], env=variables, check=True, timeout=600)
