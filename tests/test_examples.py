import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.command import torchrun
from tests.support.ranks import on_ranks
from tests.support.stock_models import packed, random_documents, tiny_model

DOCS = Path(__file__).parents[1] / "docs"
EXAMPLES = sorted(DOCS.glob("examples/*.py"))


def printed_losses(*command):
    lines = subprocess.check_output(command, text=True, timeout=200).splitlines()
    return [[float(number) for number in re.findall(r"\d+\.\d+", line)] for line in lines if line.startswith("step")]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_learns_the_same_on_two_ranks_as_on_one(example):
    alone, together = printed_losses(sys.executable, example), printed_losses(*torchrun(2), example)
    assert together == [pytest.approx(losses, rel=1e-3) for losses in alone]
    assert together[-1][0] < together[0][0]


@on_ranks(2)
def test_the_training_loop_of_the_manual(tmp_path):
    if torch.distributed.get_rank() == 0:
        tiny_model().save_pretrained(tmp_path / "in")
    torch.distributed.barrier()
    code = re.findall(r"```python\n(.*?)```", (DOCS / "training.md").read_text(), re.DOTALL)[0]
    batches = [packed(random_documents(lengths)) for lengths in ([20, 7], [15])]
    exec(code, {"path": tmp_path / "in", "output": tmp_path / "out", "batches": batches})
    before, after = (AutoModelForCausalLM.from_pretrained(tmp_path / name)(**batches[1]).loss for name in ("in", "out"))
    assert after < before
