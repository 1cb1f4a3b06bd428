"""Everything that a run reads before it starts."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from longshard.data import (
    Corpus,
    CutSequences,
    DataError,
    MixedSequences,
    SequenceStream,
    Sources,
    WholeSequences,
    builtin_sources,
    find_sources,
    without,
)
from longshard.dtensor import UserError
from longshard.models import build_on_meta, spec_of
from longshard.models.internal import check_weights, choose_quantization, stored_tensors, yarn_of
from longshard.storage import short_digest

from ..inputs import ModelInputs, read_corpus, read_model
from ..lora import check_lora, lora_config
from ..options import ExportDtype, Packing
from .options import SEQ_LEN, TrainOptions
from .schedule import stage_steps
from .untrained_tokens import untrained_tokens


@dataclass(frozen=True)
class Inputs:
    """A run's model, its training data and its held-out data."""

    model: ModelInputs
    seq_len: int
    """`--seq-len`, or its default for this model."""
    corpora: dict[str, Corpus]
    """The training data, by the name that the log gives it: one corpus, or one for each of `--data-weights`."""
    sequences: SequenceStream
    held_out: SequenceStream | None
    held_digest: str | None
    untrained_tokens: list[int]
    """Under LoRA on chats, the ids of the template's tokens that the model has never learned."""
    notes: list[str]
    """Lines for the user on how much data there is, and what is left out of it."""
    date: datetime.date | None
    """The date that chat templates write. `None` for a run that was stored without one, and is read as it was then."""

    @property
    def digest(self) -> str:
        """Identifies the training tokens, and which source each belongs to."""
        digests = [corpus.digest for corpus in self.corpora.values()]
        return short_digest(" ".join(digests).encode()) if len(digests) > 1 else digests[0][:16]

    @property
    def has_prompts(self) -> bool:
        """Whether any training document has tokens without labels, as a chat does."""
        return any(corpus.prompted.any() for corpus in self.corpora.values())

    @classmethod
    def read(cls, options: TrainOptions, date: datetime.date | None, revisions: Mapping[str, str]) -> Self:
        """Read and check the model, the tokenizer and the data. Raises `UserError` or `DataError` on bad input.

        `revisions` are the commits to take from the hub, by the names of their models.
        """
        named = _named_sources(options)
        held = find_sources(options.eval_data or [], options.output, held_out=True)
        found = {label: _without_held_out(label, sources, held) for label, sources in named.items()}
        stages, context = [stage for stage, _ in stage_steps(options)], options.extend_context
        model = read_model(
            options.model,
            options.tokenizer,
            options.chat_template,
            options.seq_len,
            options.ep,
            stages,
            context=context,
            original_context=options.original_context,
            revisions=revisions,
            legacy=date is None,
        )
        if options.routing_bias_rate and spec_of(model.config).routing_bias is None:
            raise UserError(f"A {model.config.model_type} model has no routing bias. Leave out --routing-bias-rate.")
        if lora := lora_config(options.lora_rank, options.lora_alpha, options.lora_targets):
            check_lora(lora, model.config, stages)

        seq_len = options.seq_len or min(SEQ_LEN, model.sizes.max_positions)
        options = replace(options, seq_len=seq_len)
        needs_labels = any(stage.trains_model for stage in stages)
        read = partial(
            read_corpus, options=options, model=model, needs_labels=needs_labels, date=date, legacy=date is None
        )
        pack = CutSequences if options.packing is Packing.CUT else WholeSequences
        held_corpus, held_notes = read("--eval-data", held) if held.sources else (None, [])
        corpora, parts, notes = {}, [], _context_notes(options, model)
        for number, (label, sources) in enumerate(found.items()):
            if moved := len(named[label].sources) - len(sources.sources):
                notes.append(f"{label}: {moved} of its files are held out.")
            try:
                corpora[label], corpus_notes = read(label, sources, held_out=held_corpus)
                # With one seed for all, sources of equal size, such as translations, would be shuffled alike.
                parts.append(pack(corpora[label], seq_len, (options.seed + number) % 2**32))
            except DataError as error:
                if len(found) == 1:
                    raise
                raise DataError(f"{label}: {error}") from error
            notes += corpus_notes
        sequences = MixedSequences(parts, options.source_weights) if parts[1:] else parts[0]
        # It is packed alike under any --seed, so that runs can be compared.
        held_out = pack(held_corpus, seq_len, 0) if held_corpus else None
        held_digest = held_corpus.digest[:16] if held_corpus else None
        inputs = cls(model, seq_len, corpora, sequences, held_out, held_digest, [], notes + held_notes, date)
        return replace(inputs, untrained_tokens=untrained_tokens(model)) if lora and inputs.has_prompts else inputs


def _context_notes(options: TrainOptions, model: ModelInputs) -> list[str]:
    """Return a line on what `--extend-context` has chosen, if it was given."""
    if not (options.extend_context and (yarn := yarn_of(model.config))):
        return []
    advice = "" if options.original_context else " If the model's card counts otherwise, pass --original-context."
    return [f"--extend-context: YaRN has a factor of {yarn[0]:g}, counted from {yarn[1]:,} positions.{advice}"]


def _named_sources(options: TrainOptions) -> dict[str, Sources]:
    """Resolve `--data`, as one set of sources or as one for each weight, by the name that the log gives it."""
    if not options.data:
        return {"--data": Sources(builtin_sources(), [])}
    if len(options.source_weights) < 2:
        return {"--data": find_sources(options.data, options.output)}
    named = dict[str, Sources]()
    for name in options.data:
        found = find_sources([name], options.output)
        for label, earlier in named.items():
            if len(own := without(found.sources, earlier.sources)) < len(found.sources):
                raise UserError(
                    f"{without(found.sources, own)[0]} is in both {label} and --data {name}, so it would have two "
                    "weights. With --data-weights, name each file once."
                )
        named[f"--data {name}"] = found
    return named


def _without_held_out(label: str, named: Sources, held: Sources) -> Sources:
    if not (sources := without(named.sources, held.sources)):
        raise UserError(f"All of {label} is in --eval-data too, which leaves nothing to train on.")
    return Sources(sources, without(named.left_out, held.sources), named.repeated)


def check_model_suits(options: TrainOptions, model: ModelInputs) -> None:
    """Refuse now what would fail only once the ranks have started, or in the export at the end."""
    if not (options.prediction_loss_weight or options.export_dtype is ExportDtype.FP8):
        return
    built = build_on_meta(model.config, prediction=options.prediction_loss_weight > 0)
    if model.weights:
        check_weights(built, model.weights)
    if options.export_dtype is ExportDtype.FP8:
        stored = stored_tensors(built, model.weights.entries if model.weights else ())
        names = {each.key: each.name for each in stored}
        choose_quantization("fp8", built, {each.key: each.shape for each in stored}, names, model.weights)
