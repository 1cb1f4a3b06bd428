import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command import torchrun

EXAMPLES = sorted(Path(__file__).parents[1].glob("docs/examples/*.py"))


def printed_losses(*command):
    lines = subprocess.check_output(command, text=True, timeout=200).splitlines()
    return [[float(number) for number in re.findall(r"\d+\.\d+", line)] for line in lines if line.startswith("step")]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_learns_the_same_on_two_ranks_as_on_one(example):
    alone, together = printed_losses(sys.executable, example), printed_losses(*torchrun(2), example)
    assert together == [pytest.approx(losses, rel=1e-3) for losses in alone]
    assert together[-1][0] < together[0][0]
