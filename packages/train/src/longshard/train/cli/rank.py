"""The program that each rank runs."""

import sys
from pathlib import Path

import datasets
import torch.distributed as dist
import transformers
from torch.distributed.elastic.multiprocessing.errors import record

from longshard.dtensor import init_mesh

from .inputs import Inputs
from .options import Options
from .output import check_output
from .trainer import Trainer


def run(options: Options, init_method: str | None) -> None:
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    check_output(options.output)
    inputs = Inputs.read(options)
    mesh = init_mesh(cp=options.cp, init_method=init_method)
    Trainer(options, inputs, mesh).run()
    dist.destroy_process_group()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    record(run)(Options.from_json((folder / "options.json").read_text()), (folder / "ranks").as_uri())
