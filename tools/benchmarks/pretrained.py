"""The tutorial's job on a real model: its loss and its retrieval with dense, top-k and sliding-window attention."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from ..python_manual import write_manual
from .measure import check

# The tutorial's paths, so that its output and its Python blocks can be taken from a run of this benchmark.
_TEXT, _RUNS = Path("manual"), Path("runs")
_MODEL, _HELD_OUT = _RUNS / "smol/model", _TEXT / "held-out.jsonl"


def pretrained(
    model: str = "HuggingFaceTB/SmolLM2-135M",
    topk: int = 256,
    block_size: Annotated[int, typer.Option(help="0 selects single keys.")] = 16,
    seq_len: int = 1024,
    dense_steps: int = 50,
    sparse_steps: int = 10,
    eval_len: Annotated[list[int], typer.Option(help="Repeat it for more lengths.")] = [1024, 8192],  # noqa: B006
    indexer_warmup: str = "retrieval",
    cp: int = 2,
    keep: Annotated[Path | None, typer.Option(help="A new folder for the models and the results.")] = None,
) -> None:
    """Download a dense model, convert it, train it on Python's manual, and evaluate three kinds of attention."""
    with tempfile.TemporaryDirectory() as temporary:
        if keep:
            keep.mkdir(parents=True)
        folder = (keep or Path(temporary)).resolve()
        source = Path(model).resolve() if Path(model).exists() else model
        write_manual(folder / _TEXT)
        selection = {"topk": topk} | ({"block_size": block_size} if block_size else {})
        _longshard(folder, "convert", model=source, output=_RUNS / "smol-converted", **selection)
        steps = {"indexer_warmup": indexer_warmup, "dense_steps": dense_steps, "steps": dense_steps + sparse_steps}
        data = {"data": _TEXT / "train.jsonl", "seq_len": seq_len, "cp": cp}
        _longshard(folder, "train", model=_RUNS / "smol-converted", output=_RUNS / "smol", **data, **steps)
        for length in eval_len:
            _compare(folder, length, topk, cp)
        files = {"json": _RUNS / "retrieval.json", "plot": _RUNS / "retrieval.png"}
        _longshard(folder, "eval", "--retrieval", model=_MODEL, data=_HELD_OUT, seq_len=max(eval_len), cp=cp, **files)


def _compare(folder: Path, length: int, topk: int, cp: int) -> None:
    """Print a table of the three losses by position. The JSON files replace those of an earlier length."""

    def evaluate(name: str, *switches: str) -> Any:
        file = _RUNS / f"{name}.json"
        _longshard(folder, "eval", *switches, model=_MODEL, data=_HELD_OUT, seq_len=length, cp=cp, json=file)
        return json.loads((folder / file).read_text())

    dense, sparse = evaluate("dense", "--stage=base", "--no-recall"), evaluate("sparse")
    results = [dense, sparse, evaluate("window", "--window", "--no-recall")]
    by_position = list(zip(*(each["loss_by_position"] for each in results), strict=True))
    names = [f"{row['start']:,} to {row['stop'] - 1:,}" for row in dense["loss_by_position"]]
    print(f"| Positions | Tokens | Dense | Top-{topk} | Window of {topk} |\n|---|---|---|---|---|")
    for name, (base, *others) in zip([*names, "All"], [*by_position, results], strict=True):
        above = " | ".join(f"{other['lm_loss'] - base['lm_loss']:+.3f}" for other in others)
        print(f"| {name} | {base['predicted_tokens']:,} | {base['lm_loss']:.3f} | {above} |")
    losses = [row["lm_loss"] for row in by_position[0]]
    check("at the first positions, which see every key, the three losses differ by", max(losses) - min(losses), 1e-3)


def _longshard(folder: Path, command: str, *switches: str, **flags: object) -> None:
    words = [command, *switches, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
    print("longshard", *words, flush=True)
    began = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("longshard"), *words], cwd=folder, check=True)
    print(f"It took {time.perf_counter() - began:.0f} s.", flush=True)
