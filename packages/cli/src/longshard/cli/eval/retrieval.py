"""What `longshard eval --retrieval` does on each rank."""

import sys
from typing import Any

import torch.distributed as dist
from rich.console import Console
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from longshard.data import Corpus
from longshard.data.retrieval import Probe
from longshard.dtensor import UserError

from ..inputs import ModelInputs
from ..retrieval import contenders, make_probes, retrieval_table, score_probes, summarize
from .files import write_plot, write_results
from .options import EvalOptions
from .plot import draw

_GROUPINGS = (("length", "task"), ("length", "kind"), ("depth",))


def read_probes(options: EvalOptions, corpus: Corpus, model: ModelInputs, seq_len: int) -> list[Probe]:
    """Make the documents that the flags ask for. The default lengths are `seq_len`, its half and its quarter."""
    has_template = bool(model.tokenizer.chat_template)
    if options.chat and not has_template:
        raise UserError("--chat needs a chat template, and this tokenizer has none. Pass --chat-template.")
    chat = has_template if options.chat is None else options.chat
    lengths = options.context_lengths or [*(each for each in (seq_len // 4, seq_len // 2) if each >= 512), seq_len]
    return make_probes(corpus, model, lengths, options.samples or 1, chat=chat, variables=options.chat_template_kwargs)


def evaluate_retrieval(
    options: EvalOptions,
    model: PreTrainedModel,
    mesh: DeviceMesh,
    probes: list[Probe],
    topks: list[int],
    console: Console,
) -> None:
    """Score the probes, show the table, and write the files."""
    with console.status("") as status:
        answers = score_probes(model, mesh, probes, contenders(topks), status.update)
    table = retrieval_table(answers, *_GROUPINGS)
    # A sweep may be wider than the terminal. Its lines should then run on, and not lose their labels.
    table.width = console.measure(table, options=console.options.update_width(sys.maxsize)).maximum
    console.print(table, crop=False)
    if dist.get_rank() > 0:
        return
    if options.json:
        groups: dict[str, Any] = {f"by_{'_and_'.join(each)}": summarize(answers, *each) for each in _GROUPINGS}
        groups |= {
            "by_length": summarize(answers, "length"),
            "by_length_and_depth": summarize(answers, "length", "depth"),
        }
        write_results(options.json, {"model": options.model, "retrieval": summarize(answers)[0] | groups})
    if options.plot:
        write_plot(options.plot, draw(answers, options.plot.suffix[1:].lower()))
