"""flash-linear-attention's own kernels against the definition: on a GPU, or else in Triton's interpreter."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.side_packages import fla_folder, importing_from


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("triton"), reason="It needs Triton.")
@pytest.mark.parametrize("decay", ["head", "channel"])
def test_results_and_gradients_equal_the_definitions(decay):
    variables = importing_from(dict(os.environ), fla_folder(), Path(__file__).parents[3])
    subprocess.run([sys.executable, "-m", "tests.support.fla_check", decay], env=variables, check=True, timeout=600)
