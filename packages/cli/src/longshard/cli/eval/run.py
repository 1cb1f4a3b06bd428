"""What `longshard eval` does on each rank."""

import copy
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from rich.console import Console
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from longshard.data import Sources, WholeSequences, builtin_sources, find_sources
from longshard.data.retrieval import Probe
from longshard.dtensor import mesh_device
from longshard.fully_shard import CPUOffloadPolicy
from longshard.models import Sizes, read_config, spec_of
from longshard.models.internal import check_length, longest_document, set_topk
from longshard.train import Attention, load_pretrained
from longshard.train.internal import RecallSums, recall_sums
from longshard.train.stages import Stage

from ..batches import micro_batches
from ..inputs import read_corpus, read_model
from ..launch.rank import Launcher
from ..notices import saying_what_compiles
from ..placement import join_mesh, precision_policy
from .files import write_results
from .options import EvalOptions
from .results import Totals, show
from .retrieval import evaluate_retrieval, read_probes

_LONGEST_DEFAULT = 8192


class Inputs(NamedTuple):
    """What an evaluation reads before its ranks join the mesh, with the flags' defaults filled in."""

    sizes: Sizes
    stage: Stage
    seq_len: int
    documents: WholeSequences | list[Probe]
    """The packed data, or with `--retrieval` the probes."""
    topks: list[int]
    """The values of `--topk`, or else the model's own. It is empty for a model without indexers."""
    notes: list[str]
    revision: str | None
    """The commit of a hub model, whose tokenizer has been read."""


def prepare(options: EvalOptions, _ranks: int | None) -> Inputs:
    """Read and check the model and the data."""
    found = find_sources(options.data, held_out=True) if options.data else Sources(builtin_sources(), [])
    config = read_config(options.model)
    sizes = spec_of(config).sizes(config)
    for topk in options.topks if sizes.topk else ():
        set_topk(copy.copy(config), topk)  # it refuses one that is no whole number of blocks
    stage = Stage(options.stage or (Stage.FROZEN if sizes.topk or options.topk or options.window else Stage.BASE))
    longest = max(options.context_lengths, default=0)
    seq_len = options.seq_len or longest or min(longest_document(config), _LONGEST_DEFAULT)
    stages = [stage, *([Stage.FROZEN] if options.topk else [])]
    model = read_model(options.model, options.tokenizer, options.chat_template, seq_len, options.ep, stages)
    corpus, notes = read_corpus("--data", found, options, model, needs_labels=not options.retrieval)
    if options.retrieval:
        check_length(config, seq_len)
    documents = (
        read_probes(options, corpus, model, seq_len) if options.retrieval else WholeSequences(corpus, seq_len, 0)
    )
    topks = options.topks or ([sizes.topk] if sizes.topk else [])
    return Inputs(sizes, stage, seq_len, documents, topks, notes, model.revisions.get(options.model))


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
    with saying_what_compiles(console.print):
        if isinstance(inputs.documents, list):
            evaluate_retrieval(options, model, mesh, inputs.documents, inputs.topks, console)
        else:
            topks: list[int | None] = [*inputs.topks] or [None]
            sweep = [_evaluate_loss(options, inputs, model, mesh, topk, console) for topk in topks]
            if options.json and dist.get_rank() == 0:
                write_results(options.json, sweep[0] | ({"sweep": sweep} if sweep[1:] else {}))
    dist.destroy_process_group()
    return 0


def _evaluate_loss(
    options: EvalOptions, inputs: Inputs, model: PreTrainedModel, mesh: DeviceMesh, topk: int | None, console: Console
) -> dict[str, Any]:
    """Measure the loss and the recall at one top-k, and show them."""
    sequences = inputs.documents
    assert isinstance(sequences, WholeSequences)
    if topk:
        set_topk(model.config, topk)
    sparse = Attention.WINDOW if options.window else Attention.TOPK
    attention = sparse if inputs.stage.attends_sparsely else Attention.DENSE
    numbers, batch_size = range(sequences.per_epoch)[: options.sequences], mesh.size() // options.cp
    totals = Totals(inputs.seq_len)
    with console.status("") as status:
        for first in numbers[::batch_size]:
            status.update(f"Sequence {first + 1:,} of {len(numbers):,}")
            (micro,) = micro_batches(sequences, numbers[first : first + batch_size], batch_size, mesh)
            log_probs = model(**micro, attention=attention).log_probs
            totals.add(micro, log_probs, recall_sums(model, micro) if options.recall else RecallSums())
    results = {"model": options.model, "stage": inputs.stage, "attention": attention, "seq_len": inputs.seq_len}
    results |= {"topk": topk} | totals.results(mesh_device(mesh))
    show(console, results, entries=inputs.sizes.window > 0)
    return results
