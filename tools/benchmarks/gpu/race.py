"""Repeat sparse backward, whose results must have the same bits every time. A race would change some of them."""

import torch

from . import cases
from .cases import TOLERANCE, Operands, size_of
from .tasks import Settings


def repeat_backward(settings: Settings) -> None:
    """It takes DeepSeek-V3.2's widths, and then narrower ones without a rope part, which compile to another loop."""
    queries, keys, repeats = (2, 9, 2) if settings.is_rehearsal else (8192, 32768, 20)
    deepseek = size_of("deepseek", tiny=settings.is_rehearsal)
    sizes = {"deepseek": deepseek, "no rope part": deepseek._replace(latent=deepseek.latent // 4, rope=0)}
    for label, size in sizes.items():
        with settings.report.attempt(name := f"{label}, sparse backward"):
            case = next(each for each in cases.sparse(Operands(size, queries, keys)) if each.name == "sparse backward")
            work = case.prepare("triton")
            first = work()
            settings.report.compare(name, case.error(first), TOLERANCE, queries=queries)
            differing = sum(not all(map(torch.equal, first, work())) for _ in range(repeats))
            failure = "the bits differ" if differing else None
            settings.report.add(f"{name} again", failure=failure, repeats=repeats, differing=differing)
