"""The tutorial's job on a real model, and its held-out loss with dense, top-k and sliding-window attention."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from longshard import kernels
from longshard.data import Corpus

from ..python_manual import write_manual
from .measure import alone, check

SINKS = 4
"""The window also keeps so many of the first keys. A model that was trained with dense attention fails without them."""
# The tutorial's paths, so that its output and its Python blocks can be taken from a run of this benchmark.
_TEXT, _RUNS = Path("manual"), Path("runs")


def pretrained(
    model: str = "HuggingFaceTB/SmolLM2-135M",
    topk: int = 128,
    seq_len: int = 1024,
    dense_steps: int = 25,
    sparse_steps: int = 10,
    eval_len: Annotated[list[int], typer.Option(help="Repeat it for more lengths.")] = [1024, 8192],  # noqa: B006
    packing: str = "whole",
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
        _longshard(folder, "convert", model=source, output=_RUNS / "smol-converted", topk=topk)
        steps = {"dense_steps": dense_steps, "steps": dense_steps + sparse_steps}
        data = {"data": _TEXT / "train.jsonl", "seq_len": seq_len, "packing": packing, "cp": cp}
        _longshard(folder, "train", model=_RUNS / "smol-converted", output=_RUNS / "smol", **data, **steps)
        for length in eval_len:
            _compare(folder, length, topk, cp)


def _compare(folder: Path, length: int, topk: int, cp: int) -> None:
    """Print a table of the three losses by position. The JSON files replace those of an earlier length."""
    model, data = _RUNS / "smol/model", _TEXT / "held-out.jsonl"

    def evaluate(stage: str, file: Path, *switches: str) -> Any:
        _longshard(folder, "eval", *switches, model=model, data=data, seq_len=length, stage=stage, cp=cp, json=file)
        return json.loads((folder / file).read_text())

    dense, sparse = evaluate("base", _RUNS / "dense.json", "--no-recall"), evaluate("frozen", _RUNS / "sparse.json")
    sums = torch.tensor(alone(_window_losses, folder / model, folder / data, length, topk))
    rows = [
        (f"{a['start']:,} to {a['stop'] - 1:,}", a, b, float(sums[a["start"] : a["stop"]].sum()))
        for a, b in zip(dense["loss_by_position"], sparse["loss_by_position"], strict=True)
    ]
    print(f"| Positions | Tokens | Dense | Top-{topk} | Window of {topk} |\n|---|---|---|---|---|")
    for name, a, b, window in [*rows, ("All", dense, sparse, float(sums.sum()))]:
        count, loss = a["predicted_tokens"], a["lm_loss"]
        print(f"| {name} | {count:,} | {loss:.3f} | {b['lm_loss'] - loss:+.3f} | {window / count - loss:+.3f} |")
    _, first, first_sparse, first_window = rows[0]
    losses = [first["lm_loss"], first_sparse["lm_loss"], first_window / first["predicted_tokens"]]
    check("at the first positions, which see every key, the three losses differ by", max(losses) - min(losses), 1e-3)


@torch.no_grad()
def _window_losses(folder: Path, data: Path, length: int, size: int) -> list[float]:
    """Return the sum of the losses at each position, from transformers' model with attention limited to a window."""

    def attend(_module: object, query: Tensor, key: Tensor, value: Tensor, *_: object, **options: Any) -> Any:
        positions, slots = torch.arange(query.shape[2])[:, None], torch.arange(size)
        keys = torch.where(slots < SINKS, slots, slots + (positions + 1 - size).clamp_min(0))
        indices = keys.masked_fill(keys > positions, -1).int()[None, :, None]
        heads = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return kernels.sparse_attention(*heads, indices, scale=options["scaling"])[0], None

    AttentionInterface.register("window", attend)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="window")
    corpus, sums = Corpus([data], None, AutoTokenizer.from_pretrained(folder)), torch.zeros(length)
    for document, tokens in enumerate(corpus.lengths):
        for start in range(0, tokens, length):
            ids = torch.from_numpy(corpus.read(document, start, start + length)[0])
            with kernels.fast_cpu_products("cpu"):
                logits = model(ids[None], use_cache=False).logits[0]
            sums[: len(ids) - 1] += torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")
    return sums.tolist()


def _longshard(folder: Path, command: str, *switches: str, **flags: object) -> None:
    words = [command, *switches, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
    print("longshard", *words, flush=True)
    began = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("longshard"), *words], cwd=folder, check=True)
    print(f"It took {time.perf_counter() - began:.0f} s.", flush=True)
