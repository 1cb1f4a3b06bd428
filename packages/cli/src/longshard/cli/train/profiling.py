"""`--profile`: a trace of chosen steps on each rank."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from .options import TrainOptions


@contextmanager
def profiling(options: TrainOptions, step: int, device_type: str, say: Callable[[str], None]) -> Iterator[None]:
    """Enclose a training step, and write this rank's trace of it if `--profile` names it.

    Each step gets a file of its own, so that the profiler never holds more than one step's events in memory.
    """
    if not any(step in steps for steps in options.profiled_steps):
        yield
        return
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device_type == "cuda" else [])]
    with profile(activities=activities) as profiler:
        yield
    file = options.output / "profile" / f"step-{step}.rank-{dist.get_rank()}.pt.trace.json.gz"
    try:
        file.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(file))
    except (OSError, RuntimeError) as error:
        say(f"Warning: {file} could not be written ({error}).")
    else:
        say(f"The traces of step {step} are in {file.parent}")
