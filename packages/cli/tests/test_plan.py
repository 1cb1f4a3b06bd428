"""`longshard plan`."""

import re

from typer.testing import CliRunner

from longshard.cli import app
from tests.support.stock_models import tiny_model


def plan(words, code=0):
    result = CliRunner().invoke(app, ["plan", *words.split()])
    assert result.exit_code == code, result.output
    return result.output


def test_a_full_size_model_needs_expert_parallelism():
    job = "--model deepseek_v32 --seq-len 131072 --devices 512 --activation-checkpointing"
    assert "It does not fit" in plan(f"{job} --ep 1")
    printed = plan(job)
    assert all(words in printed for words in ("It fits", "FSDP buffers", "gathered keys", "1.000 of the visible pairs"))
    assert min(int(ep) for ep in re.findall(r"--ep (\d+)", printed)) > 1


def test_nothing_fits_and_bad_input(tmp_path):
    tiny_model().config.save_pretrained(tmp_path)
    job = f"--model {tmp_path}/config.json --seq-len 99999 --devices 2"
    assert "No mesh fits. Try --activation-checkpointing, more" in plan(f"{job} --memory 0.01 --lora-rank 2")
    assert "must each divide" in plan(f"{job} --cp 3", code=1)
    assert "names typo" in plan(f"{job} --lora-rank 2 --lora-targets wk,typo", code=1)
    assert "needs --lora-rank" in plan(f"{job} --lora-targets wk", code=1)
