"""Start a command's ranks, or join those that torchrun has started."""

import os
import sys
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist

from longshard.dtensor import UserError, get_device_handle

from ..options import is_under_torchrun
from ..rank_options import RankOptions
from .loopback import loopback_interface
from .rank import Inputs, Job, Launcher, Options, ending_on_sigterm, hide_progress_bars, use_threads_of_environment
from .rendezvous import fresh_store
from .supervisor import run_ranks
from .watchdog import watchdog


def launch(job: Job[Options, Inputs]) -> int:
    """Run a command's job on every rank.

    Several local ranks are forked from this process once it has read the inputs. So they import and read nothing again,
    and bad input is refused before they start.

    Args:
        job: The job. Its options say how many ranks there are.

    Returns:
        The largest exit code of the ranks, or under torchrun this rank's.

    Raises:
        UserError: If the input is bad, or a rank fails.
    """
    if is_under_torchrun():
        return _join_torchrun(job)
    ranks = _count_ranks(job.options, None)
    # A local run listens on loopback only. Its rendezvous goes through files, not through torch's TCP store.
    loopback = loopback_interface()
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, HCCL_SOCKET_IFNAME=loopback)
    if ranks == 1:
        use_threads_of_environment()
        return job.prepare_and_work(Launcher(job.options))
    with ending_on_sigterm():
        inputs = job.prepare(job.options, ranks)
    print(f"Starting {ranks} ranks...", file=sys.stderr, flush=True)
    return run_ranks(job, inputs, ranks)


def _join_torchrun(job: Job[Options, Inputs]) -> int:
    options = job.options
    if os.environ.get("LOCAL_RANK", "0") != "0":
        hide_progress_bars()
    # A caller that has started the process group also owns the process, which the watchdog would end.
    store = None if dist.is_initialized() else fresh_store(timedelta(seconds=options.timeout))
    with nullcontext() if store is None else watchdog(store, options.timeout):
        _count_ranks(options, int(os.environ["WORLD_SIZE"]))
        return job.prepare_and_work(Launcher(options, store=store))


def _count_ranks(options: RankOptions, running: int | None) -> int:
    """Return the number of ranks. `running` is the number that torchrun has started, if it has.

    Raises:
        UserError: If the device is missing, or the mesh does not fit the ranks.
    """
    if options.device and not (hasattr(torch, options.device) and getattr(torch, options.device).is_available()):
        raise UserError(f"--device {options.device} is not available to this build of torch, on this machine.")
    devices = get_device_handle(options.device and options.device.value)
    on_cpu = devices.__name__ == "torch.cpu"
    ranks: int = running or options.ranks or (options.min_ranks if on_cpu else devices.device_count())
    if problem := options.mesh_problem(ranks):
        raise UserError(problem)
    if not running and not on_cpu and ranks > devices.device_count():
        raise UserError(f"--ranks {ranks} needs as many accelerators, and there are {devices.device_count()}.")
    return ranks
