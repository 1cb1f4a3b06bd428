"""longshard's main job through its commands: convert a dense model, warm it up, train, resume, export and evaluate.

The model has two layers of Qwen3-8B's widths and random weights, and the text is Python's manual, as bytes. Each
function is one task, and so a new process, as a user's command would be.
"""

import json
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from longshard.cli import app
from longshard.data import byte_tokenizer
from longshard.dtensor.devices import default_device_type

from ...python_manual import write_manual
from .models import check_backends, config_of
from .tasks import Settings
from .timing import matmul_tflops

_LOSS_TOLERANCE = 1e-2


class _Sizes(NamedTuple):
    seq_len: int
    topk: int
    dense_steps: int
    steps: int
    more_steps: int
    lr: float
    dense_lr: float

    @classmethod
    def of(cls, settings: Settings) -> "_Sizes":
        # At 32K tokens, the start of a long document is masked and its end is gathered. Among 12 tokens, one
        # key that rounding selects otherwise moves the indexer loss by percents, so the rehearsal takes small steps.
        # Its warm-up takes the smallest: orthogonalizing so few tokens' gradient magnifies its rounding errors.
        return cls(12, 4, 1, 2, 1, 1e-3, 1e-5) if settings.is_rehearsal else cls(32768, 2048, 4, 12, 4, 1e-4, 4e-3)


def convert(settings: Settings) -> None:
    folder, tokenizer = settings.scratch, byte_tokenizer()
    write_manual(folder / "manual")
    config = config_of("qwen3", tiny=settings.is_rehearsal, with_indexers=False)
    config.update({"eos_token_id": tokenizer.eos_token_id})
    torch.manual_seed(0)
    with torch.device(default_device_type()):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.cpu().save_pretrained(folder / "dense")
    tokenizer.save_pretrained(folder / "dense")
    _longshard(settings, "convert", model=folder / "dense", output=folder / "converted", topk=_Sizes.of(settings).topk)


def train(settings: Settings) -> None:
    _train(settings, "run", _Sizes.of(settings).steps)
    check_backends("train, backends", settings.report)


def resume(settings: Settings) -> None:
    """Go on from the last checkpoint, and record the whole run's losses and rates."""
    sizes, before = _Sizes.of(settings), _metrics(settings.scratch / "run")
    _train(settings, "run", sizes.steps + sizes.more_steps)
    after, limit = _metrics(settings.scratch / "run"), matmul_tflops(settings)
    is_resumed = after[: len(before)] == before and len(after) == sizes.steps + sizes.more_steps
    settings.report.add("resume, steps", failure=None if is_resumed else "it did not go on", steps=len(after))
    for stage, learns in (("dense", "indexer_loss"), ("sparse", "lm_loss")):
        steps = [step for step in after if step["stage"] == stage]
        rates = {key: statistics.median(step[key] for step in steps) for key in ("tokens_per_second", "tflops")}
        settings.report.add(
            f"stage {stage}",
            **{learns: [round(step[learns], 4) for step in steps]},
            **rates,
            of_matmul=rates["tflops"] / limit,
            gib=steps[-1]["peak_memory_gib"],
        )


def export(settings: Settings) -> None:
    run, exported = settings.scratch / "run", settings.scratch / "exported"
    _longshard(settings, "export", run=run, output=exported)
    own, again = (
        {name: tensor for file in folder.rglob("*.safetensors") for name, tensor in load_file(file).items()}
        for folder in (run / "model", exported)
    )
    is_equal = own.keys() == again.keys() and all(torch.equal(tensor, again[name]) for name, tensor in own.items())
    settings.report.add("export, weights", failure=None if is_equal else "they are not the run's", tensors=len(again))


def evaluate(settings: Settings) -> None:
    """Evaluate one held-out sequence, and compare its loss with that of transformers' dense attention."""
    folder, report = settings.scratch / "exported", settings.report
    dense, sparse = _evaluate(settings, folder, "base"), _evaluate(settings, folder, "frozen")
    check_backends("eval, backends", report)
    before, after = (_stock_loss(settings, each) for each in (settings.scratch / "dense", folder))
    report.compare("eval, dense", abs(dense["lm_loss"] / after - 1), _LOSS_TOLERANCE, lm_loss=dense["lm_loss"])
    report.add("held-out loss", failure=None if after < before else "it has not fallen", before=before, after=after)
    report.add("eval, top-k", lm_loss=sparse["lm_loss"], recall=sparse["recall"]["indexer"])


def follow_the_cpu(settings: Settings) -> None:
    """In a rehearsal, train and evaluate on the CPU's own backend too, and compare all losses."""
    sizes, folder = _Sizes.of(settings), settings.scratch
    theirs = json.loads((folder / "frozen.json").read_text())
    _train(settings, "on-cpu", sizes.steps + sizes.more_steps)
    pairs = list(zip(_metrics(folder / "run"), _metrics(folder / "on-cpu"), strict=True))
    for key, tolerance in (("lm_loss", _LOSS_TOLERANCE), ("indexer_loss", 0.1), ("grad_norm", 0.1)):
        error = max(abs(device[key] / cpu[key] - 1) for device, cpu in pairs)
        settings.report.compare(f"{key} beside the CPU's", error, tolerance)
    error = abs(theirs["lm_loss"] / _evaluate(settings, folder / "on-cpu/model", "frozen")["lm_loss"] - 1)
    settings.report.compare("held-out loss beside the CPU's", error, _LOSS_TOLERANCE)


def _train(settings: Settings, name: str, steps: int) -> None:
    sizes, folder = _Sizes.of(settings), settings.scratch
    paths = {"model": folder / "converted", "data": folder / "manual/train.jsonl", "output": folder / name}
    schedule = {"dense_steps": sizes.dense_steps, "steps": steps, "schedule": "constant", "warmup": 0}
    schedule |= {"lr": sizes.lr, "dense_lr": sizes.dense_lr}
    flags = paths | schedule | {"seq_len": sizes.seq_len, "ranks": 1, "precision": "bf16", "keep": 1}
    _longshard(settings, "train", "--activation-checkpointing", **flags)


def _evaluate(settings: Settings, model: Path, stage: str) -> Any:
    data, results = settings.scratch / "one-sequence.jsonl", settings.scratch / f"{stage}.json"
    data.write_text(json.dumps({"input_ids": _held_out_ids(settings)}))
    flags = {"seq_len": _Sizes.of(settings).seq_len, "stage": stage, "ranks": 1, "precision": "bf16"}
    _longshard(settings, "eval", model=model, data=data, json=results, **flags)
    return json.loads(results.read_text())


@torch.no_grad()
def _stock_loss(settings: Settings, folder: Path) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(default_device_type())
    ids = torch.tensor([_held_out_ids(settings)], device=model.device)
    return float(model(ids, labels=ids, use_cache=False).loss)


def _held_out_ids(settings: Settings) -> list[int]:
    text = json.loads((settings.scratch / "manual/held-out.jsonl").read_text().splitlines()[0])["text"]
    return AutoTokenizer.from_pretrained(settings.scratch / "converted")(text).input_ids[: _Sizes.of(settings).seq_len]


def _metrics(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def _longshard(settings: Settings, command: str, *switches: str, **flags: object) -> None:
    """Run a command in this process, which is how it runs a single rank."""
    words = [command, *switches, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
    print("longshard", *words, flush=True)
    began = time.monotonic()
    try:
        app(words, prog_name="longshard")
    except SystemExit as end:
        if end.code:
            raise RuntimeError(f"longshard {command} has ended with the code {end.code}.") from end
    settings.report.add(f"longshard {command}", seconds=time.monotonic() - began)
