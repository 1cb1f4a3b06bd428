"""`tools/benchmark gpu` seldom meets a GPU, and must work when it does. These tests rehearse it on the CPU."""

import json
import os
import subprocess
import sys
import time

import pytest

pytest.importorskip("triton")

from longshard.kernels.triton.launching import TUNED_FILE
from tests.support.triton_compile import with_query_gradients_race
from tools.benchmarks.gpu import Part, environment
from tools.benchmarks.gpu.report import Report
from tools.benchmarks.gpu.tasks import Runner, Settings, Task
from tools.environment import ROOT

EXPECTED = {
    "race": ["deepseek, sparse backward again", "no rope part, sparse backward again"],
    "job": ["stage sparse", "export, weights", "eval, dense", "lm_loss beside the CPU's"],
    "tests": ["pytest"],
    "kernels": [
        "deepseek, 4 keys, sparse forward, FlashMLA",
        "qwen3, 2 keys, dense backward, flash",
        "qwen3, 6 tokens, speed-up of blocks",
    ],
    "steps": ["deepseek, 6 tokens, frozen, transformers", "qwen3, 6 tokens, base, transformers"],
    "tune": ["trial 1", "top_k LANES=128", "block_backward KEYS=16 D=16 V=16"],
}


def benchmark(*arguments, **variables):
    command = [sys.executable, ROOT / "tools/benchmark", "gpu", *arguments]
    return subprocess.run(command, env=os.environ | variables, text=True, capture_output=True)


@pytest.mark.slow
@pytest.mark.parametrize("parts", [["job"], ["race", "tests", "kernels", "steps", "tune"]], ids=" ".join)
def test_the_rehearsal_passes(parts, tmp_path):
    assert list(EXPECTED) == list(Part)
    table = TUNED_FILE.read_text()
    result = benchmark(*parts, "--rehearse", "--output", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    entries = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    for part in parts:
        assert {entry["name"] for entry in entries if entry["part"] == part} >= {*EXPECTED[part], "the whole part"}
    assert all(entry["rehearsal"] and "unavailable" not in entry for entry in entries)
    assert all("error" in entry for entry in entries if "ms" in entry and entry["part"] != "tune")
    if "tune" in parts:
        assert json.loads((tmp_path / "hopper.json").read_text()).keys() > json.loads(table).keys()
        assert TUNED_FILE.read_text() == table


def test_a_transformers_that_is_too_old_is_named_before_torch_is_imported(tmp_path):
    (metadata := tmp_path / "transformers-4.0.0.dist-info/METADATA").parent.mkdir()
    metadata.write_text("Name: transformers\nVersion: 4.0.0\n")
    (tmp_path / "torch.py").write_text("raise SystemExit('torch has been imported')")
    result = benchmark("steps", "--rehearse", "--output", tmp_path / "results", PYTHONPATH=str(tmp_path))
    assert result.returncode == 1
    assert "longshard needs transformers" in result.stderr
    assert "and this is 4.0.0" in result.stderr


def test_it_says_so_if_there_is_no_gpu(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert environment.problems(["torch"], with_gpu=True) == [
        "nvidia-smi finds no GPU. Pass --rehearse to run on the CPU."
    ]


def fail(settings, how):
    settings.report.add(f"before it {how}")
    {"raises": lambda: 1 / 0, "crashes": lambda: os._exit(3), "hangs": lambda: time.sleep(600)}[how]()


def test_it_keeps_the_results_and_goes_on_after_an_error_a_crash_and_a_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    report = Report(tmp_path / "results.jsonl", "kernels", True)
    runner = Runner(Settings(report, tmp_path, True, False), 600)
    for how in ("raises", "crashes"):
        runner.run([Task(f"{__name__}:fail", (how,), on_device=False)], is_last=False)
    runner._seconds = time.monotonic() - runner._began + 5
    runner.run([Task(f"{__name__}:fail", ("hangs",), on_device=False)], is_last=True)
    assert runner.finish() == ["fail raises", "fail crashes", "fail hangs"]
    failures = [entry.get("failure", "").strip().splitlines()[-1:] for entry in report.entries()]
    assert failures[1:6:2] == [
        ["ZeroDivisionError: division by zero"],
        ["its process ended with the code 3"],
        ["it ran out of time"],
    ]


_TUNER = """
import json
from unittest import mock
from tests.support.triton_compile import SIZES, layer, races, recording
from tools.benchmarks.gpu.tune import Trial
with recording(90) as launches:
    trial, size = Trial(5, {}), SIZES["glm"]._replace(latent=128, rope=0)
    case = mock.Mock(prepare=lambda _: lambda: layer(size, size.topk, False))
    try:
        trial.error(case)
    except RuntimeError as error:
        print(error)
print(json.dumps([trial.refused, [each.name for each in launches if races(each.compile())]]))
"""


@pytest.mark.slow
def test_the_tuner_launches_no_candidate_that_races(tmp_path):
    printed = subprocess.check_output(
        [sys.executable, "-c", _TUNER], env=with_query_gradients_race(tmp_path), text=True
    )
    refused, launched = json.loads(printed.splitlines()[-1])
    assert (refused, launched) == ({"sparse_query_gradient GROUP=64 D=128 R=0": "has a race"}, [])
