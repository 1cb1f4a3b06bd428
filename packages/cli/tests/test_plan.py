"""`longshard plan`."""

import re

import pytest
from typer.testing import CliRunner

from longshard.cli import app
from tests.support.hf_models import tiny_model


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


@pytest.fixture(scope="module")
def small_job(tmp_path_factory):
    tiny_model().config.save_pretrained(folder := tmp_path_factory.mktemp("plan"))
    return f"--model {folder}/config.json --seq-len 99999 --devices 2"


def test_if_no_mesh_fits_the_unused_memory_flags_are_suggested(small_job):
    assert "No mesh fits. Try --activation-checkpointing, more" in plan(f"{small_job} --memory 0.01 --lora-rank 2")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cp 3", "must each divide"),
        ("--lora-rank 2 --lora-targets wk,typo", "names typo"),
        ("--lora-targets wk", "needs --lora-rank"),
    ],
)
def test_flags_that_do_not_suit_the_job_are_refused(small_job, flags, message):
    assert message in plan(f"{small_job} {flags}", code=1)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--tflops 0", "--tflops"),
        ("--network-speed -1", "--network-speed"),
        ("--link-speed inf", "--link-speed"),
        ("--host-memory nan", "--host-memory"),
        ("--devices-per-machine 0", "--devices-per-machine"),
        ("--document-len 100", "longer than --seq-len 99"),
    ],
)
def test_a_bad_value_is_refused_by_its_flag(flag, words):
    result = CliRunner().invoke(app, f"plan --model deepseek_v32 --seq-len 99 --devices 2 {flag}".split())
    assert result.exit_code
    assert words in result.output


def test_a_slow_network_keeps_the_experts_within_a_machine():
    job = "--model qwen3_moe --seq-len 65536 --devices 32 --cp 1 --replicas 1 --activation-checkpointing"
    slow, fast = (plan(f"{job} --network-speed {speed}") for speed in (1, 300))
    assert "an estimate, not a measurement" in slow
    assert "Projection for --cp 1 --ep 8 " in slow
    assert step_seconds(slow) > step_seconds(fast)


def test_offloaded_activations_need_the_hosts_memory():
    job = "--model deepseek_v32 --seq-len 262144 --devices 256 --cp 8 --ep 256"
    assert "It does not fit" in plan(f"{job} --activation-checkpointing")
    assert "It fits" in plan(f"{job} --offload-activations --host-memory 2048")
    assert "Try more --host-memory" in plan(f"{job} --offload-activations --host-memory 256")


def step_seconds(printed):
    return float(re.search(r"Estimated time of a step.*?total +([\d.]+)", printed, re.DOTALL)[1])
