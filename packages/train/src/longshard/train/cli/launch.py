"""Start a run's ranks, or join those of an outer torchrun."""

import logging
import os
import signal
import socket
import tempfile
from pathlib import Path

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from longshard.dtensor import get_device_handle

from . import rank
from .inputs import Inputs
from .options import Options
from .output import Output


def launch(options: Options) -> bool:
    """Returns whether the run reached its end."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return rank.run(options)
    ranks = _count_ranks(options)
    # A local run listens on loopback only: its ranks meet through files, not through torch's TCP store.
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    if ranks == 1:
        return rank.run(options)
    # Bad input is one message here, instead of one from every rank. The ranks find the tokens in the cache.
    Output(options, Inputs.read(options), ranks // options.cp)
    with tempfile.TemporaryDirectory(prefix="longshard-") as folder:
        return _run_ranks(options, ranks, Path(folder))


def _count_ranks(options: Options) -> int:
    devices = get_device_handle()
    on_cpu = devices.__name__ == "torch.cpu"
    needed = options.cp * options.replicas
    ranks: int = options.ranks or (needed if on_cpu else devices.device_count())
    if ranks % needed:
        raise ValueError(f"--cp times --replicas is {needed}, which does not divide the {ranks} rank(s).")
    if not on_cpu and ranks > devices.device_count():
        raise ValueError(f"--ranks {ranks} needs as many accelerators, and there are {devices.device_count()}.")
    return ranks


def _run_ranks(options: Options, ranks: int, folder: Path) -> bool:
    (folder / rank.OPTIONS_FILE).write_text(options.to_json())
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // ranks)))
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    # Not left to torchrun, which gives the ranks 30 seconds: a step and a save may take longer.
    signal.signal(signal.SIGTERM, lambda *_: (folder / rank.STOP_FILE).touch())
    # Not those that `nohup` or a shell's `&` has turned off.
    heard = [s.name for s in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT) if signal.getsignal(s) != signal.SIG_IGN]
    arguments = [
        *("--nproc-per-node", str(ranks), "--local-addr", "127.0.0.1", "--log-dir", str(folder)),
        *("--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file", "--rdzv-endpoint", str(folder / "launcher")),
        *("--signals-to-handle", ",".join(heard)),
        *("--module", rank.__name__, str(folder), str(os.getpid())),
    ]
    try:
        torchrun.run(torchrun.parse_args(arguments))
    except ChildFailedError as error:
        number, failure = error.get_first_failure()
        reason = failure.message["message"] if isinstance(failure.message, dict) else f"exit code {failure.exitcode}"
        raise ValueError(f"Rank {number} failed: {reason}") from None
    except SignalException:
        raise KeyboardInterrupt from None
    return not (folder / rank.STOPPED_FILE).exists()
