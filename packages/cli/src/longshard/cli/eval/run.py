"""What `longshard eval` does on each rank."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from rich.console import Console

from longshard.data import WholeSequences, find_sources
from longshard.dtensor import mesh_device
from longshard.fully_shard import CPUOffloadPolicy
from longshard.models import Sizes, read_config, spec_of
from longshard.models.lengths import longest_document
from longshard.train import indexer_recall, load_pretrained
from longshard.train.stages import Stage

from ..batches import micro_batches
from ..inputs import read_corpus, read_model
from ..launch.rank import Launcher
from ..notices import saying_what_compiles
from ..placement import join_mesh, precision_policy
from .json_file import write_results
from .options import EvalOptions
from .results import Totals, show

_LONGEST_DEFAULT = 8192


class Inputs(NamedTuple):
    """What an evaluation reads before its ranks join the mesh, with the flags' defaults filled in."""

    sizes: Sizes
    stage: Stage
    seq_len: int
    sequences: WholeSequences
    notes: list[str]
    revision: str | None
    """The commit of a hub model, whose tokenizer has been read."""


def prepare(options: EvalOptions, _ranks: int | None) -> Inputs:
    """Read and check the model and the data."""
    found = find_sources(options.data, held_out=True)
    config = read_config(options.model)
    sizes = spec_of(config).sizes(config)
    stage = Stage(options.stage or (Stage.FROZEN if sizes.topk else Stage.BASE))
    seq_len = options.seq_len or min(longest_document(config), _LONGEST_DEFAULT)
    model = read_model(options.model, options.tokenizer, options.chat_template, seq_len, options.ep, [stage])
    corpus, notes = read_corpus("--data", found, options, model)
    return Inputs(
        sizes, stage, seq_len, WholeSequences(corpus, seq_len, seed=0), notes, model.revisions.get(options.model)
    )


@torch.no_grad()
def work(options: EvalOptions, inputs: Inputs, launcher: Launcher) -> int:
    """Run the evaluation on this rank, and return its exit code."""
    mesh = join_mesh(options, launcher)
    console = Console(quiet=dist.get_rank() != 0, markup=False, highlight=False, soft_wrap=True)
    console.print(*inputs.notes, sep="\n")
    policy = precision_policy(options, mesh)
    model = load_pretrained(
        options.model,
        mesh,
        revision=inputs.revision,
        dtype=policy.param_dtype or torch.float32,
        trainable=False,
        stage=Stage.FROZEN if inputs.stage.attends_sparsely else Stage.BASE,
        mp_policy=policy,
        offload_policy=CPUOffloadPolicy() if options.offload else None,
        ep=options.ep,
    )
    numbers, batch_size = range(inputs.sequences.per_epoch)[: options.sequences], mesh.size() // options.cp
    totals = Totals(inputs.seq_len, inputs.sizes)
    with console.status("") as status, saying_what_compiles(console.print):
        for first in numbers[::batch_size]:
            status.update(f"Sequence {first + 1:,} of {len(numbers):,}")
            (micro,) = micro_batches(inputs.sequences, numbers[first : first + batch_size], batch_size, mesh)
            totals.add(micro, model(**micro).log_probs, indexer_recall(model, micro) if options.recall else None)
    results = {
        "model": options.model,
        "stage": inputs.stage,
        "seq_len": inputs.seq_len,
        "topk": inputs.sizes.topk or None,
    }
    results |= totals.results(mesh_device(mesh))
    show(console, results, sparse=inputs.stage.attends_sparsely, entries=inputs.sizes.window > 0)
    if options.json and dist.get_rank() == 0:
        write_results(options.json, results)
    dist.destroy_process_group()
    return 0
