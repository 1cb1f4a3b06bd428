"""The retrieval test that `eval` and `train` share: score planted facts with each kind of attention, and show them."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple, TypedDict

import torch
import torch.distributed as dist
from rich.table import Column, Table
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from longshard.collectives import gather_objects
from longshard.data import Corpus
from longshard.data.internal import template_variables
from longshard.data.retrieval import Kind, Probe, RetrievalProbes, Task
from longshard.dtensor import UserError, join_dims
from longshard.models.internal import set_topk
from longshard.train import Attention, shard_batch, unshard
from longshard.train.internal import IGNORED_LABEL

from .inputs import ModelInputs


class Contender(NamedTuple):
    """One of the kinds of attention that are compared."""

    attention: Attention
    topk: int | None = None

    def __str__(self) -> str:
        names = {Attention.DENSE: "dense", Attention.TOPK: "top-{}", Attention.WINDOW: "window-{}"}
        return names[self.attention].format(self.topk)


class Answer(TypedDict):
    """One question's result under one kind of attention."""

    attention: str
    length: int
    task: str
    kind: str
    depth: float
    tokens: int
    loss: float
    """The mean over the answer's tokens."""
    exact: bool
    """Whether greedy decoding would give the whole answer."""


def contenders(topks: Iterable[int]) -> list[Contender]:
    """List dense attention, and then for each top-k the indexers and a window."""
    sparse = (Contender(attention, topk) for topk in topks for attention in (Attention.TOPK, Attention.WINDOW))
    return [Contender(Attention.DENSE), *sparse]


def make_probes(
    corpus: Corpus, model: ModelInputs, lengths: Sequence[int], samples: int, *, chat: bool, variables: str | None
) -> list[Probe]:
    """Make `samples` documents for each length and task. `variables` is the value of `--chat-template-kwargs`.

    Raises:
        UserError: If the model lacks a token that the facts need.
        DataError: If a length is too short for a question.
    """
    kwargs = template_variables(variables, model.tokenizer)
    source = RetrievalProbes(corpus, model.tokenizer, chat=chat, chat_template_kwargs=kwargs)
    probes = [source.probe(task, length, sample) for length, task, sample in product(lengths, Task, range(samples))]
    if (largest := max(probe.input_ids.max() for probe in probes)) >= model.sizes.vocabulary:
        raise UserError(
            f"The planted facts need token id {largest}, but the model has only {model.sizes.vocabulary}. "
            "Use the model's own tokenizer."
        )
    return probes


@torch.no_grad()
def score_probes(
    model: PreTrainedModel,
    mesh: DeviceMesh,
    probes: Sequence[Probe],
    compared: Sequence[Contender],
    report: Callable[[str], object] = lambda _status: None,
) -> list[Answer]:
    """Score every answer with every contender. All ranks call this and get the same results.

    The CP groups take the probes in turn. `report` is told which one is under way. The model keeps the last
    contender's top-k.
    """
    cp = mesh["cp"].size()
    group, groups, found = dist.get_rank() // cp, mesh.size() // cp, dict[tuple[int, int], list[Answer]]()
    for first in range(0, len(probes), groups):
        probe = probes[first + group] if first + group < len(probes) else None
        micro = shard_batch(_batch(probe), mesh)
        for column, contender in enumerate(compared):
            report(f"Document {first + 1} of {len(probes)}: {len(probes[first].input_ids):,} tokens, {contender}")
            if contender.topk:
                set_topk(model.config, contender.topk)
            output = model(**micro, attention=contender.attention, output_statistics=True)
            per_token = unshard(torch.stack([-output.log_probs, output.is_top1], 2), micro)[0].cpu()
            if probe:
                found[column, first + group] = _answers(probe, contender, per_token)
    for part in gather_objects(join_dims(mesh).get_group(), found):
        found |= part
    answers = [answer for key in sorted(found) for answer in found[key]]
    if not all(math.isfinite(answer["loss"]) for answer in answers):
        raise UserError("The loss on the planted facts is not finite.")
    return answers


def _batch(probe: Probe | None) -> dict[str, torch.Tensor]:
    input_ids = torch.from_numpy(probe.input_ids) if probe else torch.zeros(0, dtype=torch.int64)
    labels = torch.full_like(input_ids, IGNORED_LABEL)
    for question in probe.questions if probe else ():
        labels[question.answer] = input_ids[question.answer]
    return {"input_ids": input_ids[None], "labels": labels[None]}


def _answers(probe: Probe, contender: Contender, per_token: torch.Tensor) -> list[Answer]:
    """`per_token` is `[length, 2]`: the loss of the next token, and whether that was the most likely one."""
    answers = []
    for kind, depth, positions in probe.questions:
        losses, is_top1 = per_token[positions.start - 1 : positions.stop - 1].T
        answer = Answer(
            attention=str(contender),
            length=len(probe.input_ids),
            task=probe.task,
            kind=kind,
            depth=depth,
            tokens=len(positions),
            loss=float(losses.mean()),
            exact=bool(is_top1.all()),
        )
        answers.append(answer)
    return answers


def summarize(answers: Sequence[Answer], *fields: str) -> list[dict[str, Any]]:
    """Average over the answers that agree in `fields`. Each row has those fields, and a score for each attention."""
    groups = dict[tuple[Any, ...], dict[str, list[Answer]]]()
    for answer in answers:
        values = tuple(dict(answer)[field] for field in fields)
        groups.setdefault(values, {}).setdefault(answer["attention"], []).append(answer)
    rows = []
    for values in sorted(groups, key=lambda values: [_ORDER.get(value, value) for value in values]):
        scores = {attention: _score(group) for attention, group in groups[values].items()}
        questions = len(next(iter(groups[values].values())))
        rows.append(dict(zip(fields, values, strict=True)) | {"questions": questions, "attention": scores})
    return rows


_ORDER: dict[object, int] = {name: number for number, name in enumerate([*Task, *Kind])}


def _score(answers: Sequence[Answer]) -> dict[str, float]:
    loss = fmean([answer["loss"] for answer in answers], [answer["tokens"] for answer in answers])
    return {"loss": loss, "exact_match": fmean(answer["exact"] for answer in answers)}


def retrieval_table(answers: Sequence[Answer], *groupings: tuple[str, ...]) -> Table:
    """Make a table with a section for each grouping of the answers, and a last row for all of them."""
    names = list(dict.fromkeys(answer["attention"] for answer in answers))
    columns = (Column(name.capitalize(), justify="right", no_wrap=True) for name in ("questions", *names))
    table = Table("Retrieval", *columns, caption="The loss on the answers, and the share of exact matches.")
    for fields in (*groupings, ()):
        for row in summarize(answers, *fields):
            label = ", ".join(_LABELS.get(field, "{}").format(row[field]) for field in fields) or "all"
            cells = (f"{score['loss']:.2f} {score['exact_match']:5.0%}" for score in row["attention"].values())
            table.add_row(label, str(row["questions"]), *cells)
        table.add_section()
    return table


_LABELS = {"length": "{:,} tokens", "depth": "depth {:.0%}"}
