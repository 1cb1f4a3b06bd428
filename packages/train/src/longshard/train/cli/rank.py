"""The program that each rank runs."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

from .options import Options

# How a launcher and its ranks talk, in the launcher's temporary folder.
OPTIONS_FILE, STOP_FILE, STOPPED_FILE = "options.json", "stop", "stopped"


def run(options: Options, folder: Path | None = None) -> bool:
    """Returns whether the run reached its end. `folder` is the launcher's, if it started this rank."""
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    # Imported only now: they take seconds, in which a rank must already notice that its launcher is dead.
    import datasets
    import torch.distributed as dist
    import transformers

    from longshard.dtensor import init_mesh

    from .inputs import Inputs
    from .run import Run

    if folder is not None or os.environ.get("LOCAL_RANK", "0") != "0":
        datasets.disable_progress_bars()
        transformers.logging.disable_progress_bar()
    inputs = Inputs.read(options)
    store = None if folder is None else (folder / "ranks").as_uri()
    mesh = init_mesh(dp_replicate=options.replicas, cp=options.cp, init_method=store)

    def stop_requested() -> bool:
        return terminated.is_set() or (folder is not None and (folder / STOP_FILE).exists())

    finished = Run(options, inputs, mesh, stop_requested).complete()
    dist.destroy_process_group()
    return finished


def _die_with(launcher: int) -> None:
    """A launcher that is killed cannot end its ranks, and they would go on writing beside the next command's."""
    while os.getppid() == launcher:
        time.sleep(0.05)
    os._exit(1)


def _main(folder: Path, launcher: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the launcher passes Ctrl-C on; no traceback from each rank
    threading.Thread(target=_die_with, args=(launcher,), daemon=True).start()
    from torch.distributed.elastic.multiprocessing.errors import record

    if not record(run)(Options.from_json((folder / OPTIONS_FILE).read_text()), folder):
        (folder / STOPPED_FILE).touch()


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
