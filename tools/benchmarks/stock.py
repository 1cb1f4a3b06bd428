"""Compare longshard's step with transformers', and with itself under other settings."""

import numpy as np
import torch

from .measure import alone, check, distance
from .step import Setup, Step, expected_gradient, run_step


def stock(tokens: int = 4096, repeats: int = 2, bf16: bool = True, onednn: bool = True) -> None:
    """Compare a step in stage frozen with transformers' own, in fp32 and bf16. The cases take turns."""
    expected = alone(expected_gradient, tokens)
    for dtype in (torch.float32, torch.bfloat16) if bf16 else (torch.float32,):
        cases = {"transformers": Setup(tokens, None, dtype, later_steps=2)}
        if onednn and dtype == torch.float32:
            cases["with oneDNN"] = Setup(tokens, None, later_steps=1, fast_matmuls=True)
        steps = compare(str(dtype), cases | {"longshard": Setup(tokens, "frozen", dtype, later_steps=4)}, repeats)
        theirs, ours = (distance(steps[name].gradient, expected) for name in ("transformers", "longshard"))
        limit = 1e-3 if dtype == torch.float32 else 1.5 * theirs
        check("the gradients differ from transformers' in fp32 by", ours, limit)


def compiled(tokens: int = 4096, repeats: int = 2, stage: str = "frozen") -> None:
    """Compare a default step with one under `compile=True`. No time includes the compilation."""
    default = Setup(tokens, stage, later_steps=4)
    cases = {"default": default, "compiled": default._replace(compiled=True)}
    eager, found = compare("torch.float32", cases, repeats).values()
    check("the gradients differ by", distance(found.gradient, eager.gradient), 1e-3)


def stages(tokens: int = 4096, repeats: int = 3) -> None:
    """Compare a step in stage sparse with one in stage frozen."""
    cases = {stage: Setup(tokens, stage, later_steps=5) for stage in ("sparse", "frozen")}
    steps = compare("torch.float32", cases, repeats)
    # The indexers' loss trains nothing else, so the frozen stage's gradients are all among the sparse stage's.
    lost = 1 - np.isin(steps["frozen"].gradient, steps["sparse"].gradient).mean()
    check("the share of gradients that differ is", float(lost), 0)


def dtypes(tokens: int = 4096, repeats: int = 2) -> None:
    """Compare a step in stage sparse in bf16 with one in fp32."""
    cases = {str(dtype): Setup(tokens, "sparse", dtype, later_steps=3) for dtype in (torch.bfloat16, torch.float32)}
    half, full = compare("one thread", cases, repeats).values()
    check("the losses differ by", abs(half.loss / full.loss - 1), 1e-2)


def threads(tokens: int = 8192, count: int = 2, dense: bool = True) -> None:
    """Compare a step on one thread with one on several, in stages sparse and dense."""
    for stage in ("sparse", "dense") if dense else ("sparse",):
        cases = {f"{number} threads": Setup(tokens, stage, later_steps=2, threads=number) for number in (1, count)}
        one, several = compare(stage, cases, 1).values()
        check("the gradients differ by", distance(several.gradient, one.gradient), 1e-3)


def compare(title: str, cases: dict[str, Setup], repeats: int) -> dict[str, Step]:
    """Print each case's cost and its ratios to the last case, and return each case's first run."""
    rounds = [[alone(run_step, setup) for setup in cases.values()] for _ in range(repeats)]
    summaries = [_summary(steps) for steps in zip(*rounds, strict=True)]
    print(f"\n{title:15}{'fastest':>10}{'median':>12}{'first step':>12}{'peak memory':>14}")
    for name, summary in zip(cases, summaries, strict=True):
        print("{:15}{:8.2f} s{:10.2f} s{:10.2f} s{:10.2f} GiB".format(name, *summary))
        if summary is not summaries[-1]:
            print("{:>15}{:8.2f} x{:10.2f} x{:10.2f} x{:10.2f} x".format("ratio", *summary / summaries[-1]))
    return dict(zip(cases, rounds[0], strict=True))


def _summary(steps: tuple[Step, ...]) -> np.ndarray:
    later = [seconds for step in steps for seconds in step.later_seconds]
    return np.array([min(later), np.median(later), *np.median([step.first for step in steps], 0)])
