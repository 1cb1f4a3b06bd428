"""One rank of a full-size run on the tests' pretend accelerator, beside what `longshard plan` predicts."""

from typing import Annotated

import typer

from longshard.planning import USABLE, host_memory, peak_memory, traffic

from .measure import check

_GIB = 2**30
_OFFLOAD = {"options": (("offload_activations", True),)}
_LONG = "32K tokens a rank, offloaded"
CASES = {
    "sparse": {},
    "base": {"stage": "base"},
    "dense": {"stage": "dense"},
    "frozen": {"stage": "frozen"},
    "ep=32": {"ep": 32},
    "ep=8": {"ep": 8},
    "dense, ep=8": {"stage": "dense", "ep": 8},
    "LoRA": {"lora": 16},
    "one expert at 4 times the mean": {"popular": 4},
    "documents of 8K": {"documents": 16},
    _LONG: {"tokens": 32768} | _OFFLOAD,
    "GLM-5": {"model": "glm_moe_dsa"},
}
"""How each differs from DeepSeek-V3.2 on 256 ranks with ep=256, cp=8, 16K tokens a rank and checkpointing."""


def cluster(
    layers: Annotated[int, typer.Option(help="Fewer layers, for a quicker run; 0 for all.")] = 0,
    only: Annotated[str, typer.Option(help="Run the cases that have this in their name.")] = "",
) -> None:
    """Simulated memory, bytes and host waits of a step at full size. It computes shapes alone, and measures no time."""
    from tests.support.pretend.full_size import Run, simulate

    errors = []
    for name, changes in CASES.items():
        if only not in name:
            continue
        run = Run(layers=layers, **changes)
        log, job = simulate(run), run.job()
        sent = sum(each.sent for each in log.collectives if not each.on_host)
        errors.append(peak_memory(job).total / log.peak - 1)
        print(
            f"{name}\n  peak {log.peak / _GIB:.1f} GiB, plan {errors[-1]:+.1%}; "
            f"sent {sent / _GIB:.0f} GiB, plan {traffic(job).total / sent - 1:+.1%}\n"
            "  host collectives inside layers {}, host waits in a layer's forward {}, in all of backward {}; "
            "".format(*log.stalls())
            + f"{len(log.pageable)} pageable copies, {log.launches.total():,} launches",
            flush=True,
        )
        if job.offloads_activations:
            planned = host_memory(job).activations / job.devices_per_machine
            print(f"  pinned {log.pinned_peak / _GIB:.1f} GiB, plan {planned / log.pinned_peak - 1:+.1%}")
        if name == _LONG:
            check("its share of 80 GiB is", log.peak / (80 * _GIB), USABLE)
    check("the plan's largest error in a peak is", max(map(abs, errors), default=0), 0.05)
