"""The achieved TFLOPS, the time left, and `--profile`."""

import gzip
import json
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from longshard.cli.train import throughput
from longshard.cli.train.display import StepMetrics
from longshard.cli.train.throughput import Throughput
from tests.support.command import train_forked
from tests.support.hf_models import tiny_dense_model, tiny_model


def counter(config, ranks=1, **flags):
    usual = {"steps": 10, "base_steps": 0, "dense_steps": 0, "stage": "sparse"}
    lora = dict.fromkeys(("lora_rank", "lora_alpha", "lora_targets"))
    return Throughput(SimpleNamespace(**usual | lora | flags), config, ranks)


def measure(counter, lengths, stage, step=1, seconds=1.0):
    tokens = sum(lengths)
    return counter.measure(StepMetrics(step, stage, 0, 0, 0, 0, tokens, tokens / seconds, 0), lengths)


def flops(config, lengths, stage, **flags):
    return measure(counter(config, stage=stage, **flags), lengths, stage).tflops * 1e12


def test_the_count_is_that_of_torchs_counter_with_causal_attention():
    model, lengths = tiny_dense_model("llama"), [7, 30, 30, 1]
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counted:
        for length in lengths:
            model(torch.zeros(1, length, dtype=torch.long)).logits.sum().backward()
    config, counts = model.config, counted.get_flop_counts()["Global"]
    # Each visible pair of a query and a key takes two matmuls in forward, and five in FlashAttention's backward.
    width = config.num_hidden_layers * config.num_attention_heads * config.head_dim
    attention = sum(7 * 2 * width * length * (length + 1) / 2 for length in lengths)
    assert flops(config, lengths, "base") == pytest.approx(counts[torch.ops.aten.mm] + attention)


def test_sparse_attention_costs_less_than_dense_on_a_long_document():
    config = tiny_model().config
    assert flops(config, [50_000], "frozen") < flops(config, [50_000], "base")


@pytest.mark.parametrize(("stage", "flags"), [("dense", {}), ("sparse", {"lora_rank": 1})], ids=["dense", "lora"])
def test_frozen_weights_cost_no_gradient(stage, flags):
    config = tiny_model().config
    assert flops(config, [4], stage, **flags) < 0.85 * flops(config, [4], "sparse")


def test_the_rate_is_that_of_one_device():
    config = tiny_model().config
    assert measure(counter(config, ranks=4), [9], "sparse", seconds=2).tflops * 8e12 == pytest.approx(
        flops(config, [9], "sparse")
    )


def times_left(monkeypatch, counter, steps):
    """Make steps, each a stage and its seconds, on a clock of the test's own."""
    clock, found = SimpleNamespace(now=0), []
    monkeypatch.setattr(throughput, "time", SimpleNamespace(monotonic=lambda: clock.now))
    for step, (stage, seconds) in enumerate(steps, 1):
        clock.now += seconds
        found.append(measure(counter, [9], stage, step, seconds).seconds_left)
    return found


def test_the_time_left_forgets_the_slow_first_step(monkeypatch):
    steps = [("sparse", seconds) for seconds in (50, 2, 4, 3)]
    assert times_left(monkeypatch, counter(tiny_model().config, steps=4), steps) == [150, 4, 3, 0]


def test_the_time_left_allows_for_a_costlier_stage(monkeypatch):
    config = tiny_model().config
    ratio = flops(config, [9], "sparse") / flops(config, [9], "dense")
    (found,) = times_left(monkeypatch, counter(config, steps=10, dense_steps=3), [("dense", 10)])
    assert found == pytest.approx(10 * (2 + 7 * ratio), abs=0.1)


def test_each_rank_writes_a_trace_of_each_chosen_step(tmp_path, text):
    flags = {"data": text, "cp": 2, "seq_len": 20, "steps": 4, "recall": False, "save_every": 0}
    train_forked(tmp_path / "run", ranks=2, profile="1,3-4", **flags)
    files = sorted((tmp_path / "run/profile").iterdir())
    assert [file.name for file in files] == [f"step-{n}.rank-{r}.pt.trace.json.gz" for n in (1, 3, 4) for r in (0, 1)]
    for file in files:
        names = [event["name"] for event in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]]
        assert names.count("Optimizer.step#AdamW.step") == 1
