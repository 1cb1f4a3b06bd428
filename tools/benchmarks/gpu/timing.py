"""Time work on the accelerator."""

import statistics
import time
from collections.abc import Callable
from importlib.metadata import version

import torch

from longshard.dtensor import get_device_handle
from longshard.dtensor.devices import default_device_type

from .tasks import Settings


def seconds(work: Callable[[], object], settings: Settings) -> float:
    """The median of three or more calls that last a tenth of a second together. The caller has warmed the work up."""
    calls, duration = (1, 0) if settings.is_rehearsal else (3, 0.1)
    began, spans = time.monotonic(), []
    while len(spans) < calls or time.monotonic() - began < duration:
        start = event()
        work()
        (end := event()).synchronize()
        spans.append(start.elapsed_time(end) / 1000)
    return statistics.median(spans)


def event() -> torch.cuda.Event:
    """Mark the present point of the device's work."""
    marker = get_device_handle().Event(enable_timing=True)
    marker.record()
    return marker


def matmul_tflops(settings: Settings) -> float:
    """Measure and record the device's practical limit: a bf16 matmul of 8,192 cubed, on random values."""
    size = 32 if settings.is_rehearsal else 8192
    square = torch.randn(size, size, device=default_device_type(), dtype=torch.bfloat16)
    column = square[:, :1].float()
    expected = square.float() @ column
    error = float(((square @ square)[:, :1] - expected).norm() / expected.norm())
    rate = 2 * size**3 / seconds(lambda: square @ square, settings) / 1e12
    software = {
        "device": get_device_handle().get_device_name(),
        "torch": torch.__version__,
        "triton": version("triton"),
    }
    settings.report.compare("matmul", error, 1e-2, tflops=rate, **software)
    return rate


def record_profile(name: str, work: Callable[[], object], settings: Settings) -> None:
    """With `--profile`, record the kernels that take over 1% of the device's time."""
    if not settings.profile:
        return
    activity = torch.profiler.ProfilerActivity.CPU if settings.is_rehearsal else torch.profiler.ProfilerActivity.CUDA
    with torch.profiler.profile(activities=[activity]) as profile:
        work()
        get_device_handle().synchronize()
    times = {f"{each.count} x {each.key[:60]}": each.device_time_total / 1000 for each in profile.key_averages()}
    slowest = sorted((key for key in times if times[key] > sum(times.values()) / 100), key=times.get, reverse=True)
    settings.report.add(f"profile of {name}", ms={key: round(times[key], 2) for key in slowest})
