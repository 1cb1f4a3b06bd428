"""How a step's time and memory change with the ranks and with the length."""

import math
from pathlib import Path

import numpy as np
import torch

from .measure import Cost, alone, check, distance, on_ranks
from .step import SHAPE, Setup, Step, run_step


def ranks(tokens: int = 32768) -> None:
    """Compare a step in stage sparse on 2 ranks and on 1, for one document and for packed ones."""
    shares = (1, 19, 2, 1, 6, 0.25, 2.75)
    for name, documents in (("one document", ()), ("packed", tuple(int(share * tokens / 32) for share in shares))):
        setup = Setup(tokens, "sparse", documents=documents, later_steps=1)
        runs = [on_ranks(count, run_step, setup) for count in (1, 2)]
        (one, gib), (two, gib_each) = ((steps[0].later_seconds[0], _worst(steps).gib) for steps in runs)
        print(f"{name}: {one:.1f} s and {gib:.2f} GiB on 1 rank, {two:.1f} s and {gib_each:.2f} GiB on 2")
        print(f"{name}: {one / two:.2f}x faster, in {gib_each / gib:.2f} of the memory")
        check("the gradients differ by", distance(runs[1][0].gradient, runs[0][0].gradient), 1e-3)


def growth(short: int = 4096, long: int = 40960) -> None:
    """Measure how the peak memory of a step on one rank grows with the length, in stages sparse and dense."""
    for stage in ("sparse", "dense"):
        memory_growth(Setup(short, stage), long)


def memory_growth(setup: Setup, long: int) -> float:
    """Print a step's cost with its own and with `long` tokens, and return the ratio of the peak memories."""
    short, stage = setup.tokens, setup.stage
    first, second = (alone(run_step, setup._replace(tokens=tokens)).first for tokens in (short, long))
    for tokens, cost in ((short, first), (long, second)):
        print(f"{stage:6} {tokens:7,} tokens {cost.seconds:7.1f} s  {cost.gib:5.2f} GiB")
    print(f"{stage:6} {long / short:.0f}x the tokens take {second.gib / first.gib:.1f}x the memory", flush=True)
    return second.gib / first.gib


def length(longest: int = 262144, longest_stock: int = 4096, plot: Path | None = None) -> None:
    """Measure a checkpointed step in stage sparse, in bf16, on 2 ranks, at each doubling of the length."""
    curves: dict[str, dict[int, Cost]] = {}
    for name, stage, count, first, last in (
        ("transformers, 1 process", None, 1, 1024, longest_stock),
        ("longshard, each of 2 ranks", "sparse", 2, 4096, longest),
    ):
        for tokens in (first << doublings for doublings in range((last // first).bit_length())):
            steps = on_ranks(count, run_step, Setup(tokens, stage, torch.bfloat16, checkpointed=True))
            cost = curves.setdefault(name, {})[tokens] = _worst(steps)
            print(f"{name:27}{tokens:8,} tokens {cost.seconds:7.1f} s {cost.gib:6.2f} GiB", flush=True)
            _check_plausible(steps[0])
    if plot:
        _draw(curves, plot)


def million(tokens: int = 2**20, document: int = 32768, most_gib: float = 24) -> None:
    """Measure a checkpointed step in stage sparse, in bf16, on 2 ranks, for a million tokens of packed documents."""
    whole, rest = divmod(tokens, document)
    setup = Setup(tokens, "sparse", torch.bfloat16, (document,) * whole + (rest,) * bool(rest), checkpointed=True)
    steps = on_ranks(2, run_step, setup)
    print(f"{tokens:,} tokens in documents of {document:,}: {_worst(steps).seconds:.0f} s, loss {steps[0].loss:.3f}")
    for rank, step in enumerate(steps):
        print(f"Rank {rank}: {step.first.gib:.2f} GiB for the step, {step.process_gib:.2f} GiB for the whole process")
    _check_plausible(steps[0])
    check("the two processes' peaks add up to, in GiB,", sum(step.process_gib for step in steps), most_gib)


def _check_plausible(step: Step) -> None:
    if not np.isfinite(step.gradient).all() or not 1 <= step.loss / math.log(SHAPE["vocab_size"]) < 1.2:
        raise SystemExit(f"The gradient is not finite, or the loss {step.loss} is implausible for an untrained model.")


def _worst(steps: list[Step]) -> Cost:
    return Cost(*np.max([step.first for step in steps], 0))


def _draw(curves: dict[str, dict[int, Cost]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3.4), layout="constrained")
    lengths = sorted({tokens for curve in curves.values() for tokens in curve})
    for field, (axes, title) in enumerate(zip(figure.subplots(1, 2), ("Seconds a step", "Peak GiB"), strict=True)):
        for name, curve in curves.items():
            axes.loglog(list(curve), [cost[field] for cost in curve.values()], "o-", label=name)
        axes.set(title=title, xlabel="Tokens")
        axes.minorticks_off()
        axes.set_xticks(lengths, [f"{tokens // 1024}K" for tokens in lengths])
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
