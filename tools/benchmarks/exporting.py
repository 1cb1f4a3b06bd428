"""The memory that `longshard export` needs, beside the size of the model."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from longshard import models
from longshard.cli import app
from longshard.models.files.weight_files import WeightFiles

from .measure import Cost, alone, check, measure

_SHAPE = {"vocab_size": 16384, "hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
_SHAPE |= {"num_hidden_layers": 3, "num_experts": 48, "moe_intermediate_size": 512}
CASES = {"All weights": ([], []), "LoRA, merged": (["--lora-rank", "16", "--merge"], ["--merge"])}
"""The flags of the run and of the export."""


def export_checkpoint() -> None:
    """The time and the peak memory of `longshard export`, on a one-rank checkpoint of a 1 GiB model with experts."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        alone(_save_model, folder)
        (folder / "text.txt").write_text("One step on a few words is enough. " * 4)
        for number, (name, (run_flags, export_flags)) in enumerate(CASES.items()):
            run, output = folder / f"run-{number}", folder / f"export-{number}"
            # With --dense-steps, the checkpoint has all the weights but almost no optimizer state.
            flags = ["--stage", "sparse"] if run_flags else ["--dense-steps", "1"]
            flags += ["--model", str(folder / "sparse"), "--tokenizer", "bytes", "--data", str(folder / "text.txt")]
            flags += ["--output", str(run), "--steps", "1", "--seq-len", "32", "--no-recall", "--device", "cpu"]
            longshard = Path(sys.executable).with_name("longshard")
            subprocess.run([longshard, "train", *flags, *run_flags], check=True, stdout=subprocess.DEVNULL)
            cost = alone(_export, ["export", "--run", str(run), "--output", str(output), *export_flags])
            found, expected = WeightFiles(output), WeightFiles(run / "model")
            gib = sum(file.stat().st_size for file in found.files) / 2**30
            print(f"{name}, {gib:.2f} GiB: {cost.seconds:.0f} s, {cost.gib:.3f} GiB, {cost.gib / gib:.1%} of the model")
            rows = {key: slice(0, entry.shape[0]) for key, entry in expected.entries.items()}
            errors = ((found.read(key, each) - expected.read(key, each)).abs().max() for key, each in rows.items())
            check("the weights differ from those of the run's own export by", float(max(errors)), 0)


def _export(words: list[str]) -> Cost:
    import peft  # noqa: F401  # the imports do not count

    from longshard.cli.export import run  # noqa: F401

    return measure(lambda: app(words, standalone_mode=False))


def _save_model(folder: Path) -> None:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **_SHAPE), dtype=torch.bfloat16)
    model.save_pretrained(folder / "dense")
    models.convert(folder / "dense", folder / "sparse", topk=16)
