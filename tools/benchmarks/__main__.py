"""The benchmarks. Each prints ratios of cases that it measures itself; memory is read from Linux's /proc."""

import typer

from .blocks import blocks
from .cluster import cluster
from .converting import convert
from .decoding import decoding
from .experts import balance, quantized
from .exporting import export_checkpoint
from .gpu import gpu
from .hosts import hosts
from .keys import keys
from .linear import delta_rule, hybrid
from .link import link
from .megatron import megatron
from .plans import plans
from .preparing import data
from .pretrained import pretrained
from .rates import rates
from .real_step import real_step
from .reinforcement import distill, grpo, replay
from .saving import export, saving
from .scaling import growth, length, million, ranks
from .startup import startup
from .static import races, static
from .stock import compiled, dtypes, stages, stock, threads
from .trainers import trainers
from .v4 import v4
from .weights import weights

app = typer.Typer(no_args_is_help=True, add_completion=False)
for command in (
    stock,
    compiled,
    stages,
    dtypes,
    threads,
    real_step,
    megatron,
    rates,
    blocks,
    delta_rule,
    hybrid,
    ranks,
    link,
    keys,
    length,
    million,
    growth,
    v4,
    plans,
    cluster,
    hosts,
    weights,
    quantized,
    balance,
    export,
    export_checkpoint,
    saving,
    data,
    convert,
    pretrained,
    decoding,
    startup,
    trainers,
    grpo,
    replay,
    distill,
    static,
    races,
    gpu,
):
    app.command()(command)

if __name__ == "__main__":
    app(prog_name="tools/benchmark")
