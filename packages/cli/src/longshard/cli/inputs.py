"""Read and check a command's model, tokenizer and data, before any rank waits for another."""

import datetime
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from longshard.data import Corpus, Sources, naming
from longshard.data.internal import check_extends, read_tokenizer, template_variables
from longshard.dtensor import UserError
from longshard.models import Sizes, build_on_meta, extend_context, read_config, require_indexers, spec_of
from longshard.models.internal import WeightFiles, check_length, find_snapshot, preset_config
from longshard.train.internal import check_ep, matching_pieces
from longshard.train.stages import Stage

from .options import PRESET


class _CorpusFlags(Protocol):
    """The flags that decide how `train` and `eval` read their data."""

    @property
    def text_column(self) -> str | None: ...
    @property
    def chat_template_kwargs(self) -> str | None: ...
    @property
    def seq_len(self) -> int | None: ...


class ModelInputs(NamedTuple):
    """What `--model` and the tokenizer's flags point to."""

    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    weights: WeightFiles | None
    """`None` for the preset, which has no stored weights."""
    snapshot: Path | None
    """The folder in the hub's cache that the model is read from, or `None` for a local model."""
    revisions: dict[str, str]
    """The commits of the model and of the tokenizer, by their names, as far as they come from the hub."""

    @property
    def sizes(self) -> Sizes:
        """The model's dimensions."""
        return spec_of(self.config).sizes(self.config)


def choose_stage(name: str | None, config: PreTrainedConfig, model: str) -> Stage:
    """Return the stage of this name. The default is `sparse`, or `base` for a model without indexers.

    Raises:
        UserError: If the stage needs indexers and the model has none. The message gives the `convert` command.
    """
    stage = Stage(name or (Stage.SPARSE if spec_of(config).sizes(config).topk else Stage.BASE))
    if stage is not Stage.BASE:
        require_indexers(config, stage, model)
    return stage


def read_model(
    model: str,
    tokenizer: str | None,
    chat_template: Path | None,
    seq_len: int | None,
    ep: int,
    stages: Sequence[Stage],
    *,
    context: int | None = None,
    original_context: int | None = None,
    revisions: Mapping[str, str] | None = None,
    legacy: bool = False,
) -> ModelInputs:
    """Read what the flags of these names point to. Of the weights, only the headers are read.

    A name on the hub stands for its commit in `revisions`, or else for the newest. With `legacy`, the tokenizer is
    read by its name, under which a run that was stored without a date has cached its tokens.

    Raises:
        UserError: If something cannot be read, or the model cannot run at this length, `ep` or in one of the stages.
    """
    names = [name for name in (model, tokenizer) if name and name not in (PRESET, "bytes")]
    snapshots = {name: found for name in names if (found := find_snapshot(name, (revisions or {}).get(name)))}
    snapshot, tokenizer_name = snapshots.get(model), tokenizer or ("bytes" if model == PRESET else model)
    tokenizer_source = tokenizer_name if legacy else str(snapshots.get(tokenizer_name, tokenizer_name))
    if model == PRESET:
        encoder = read_tokenizer(tokenizer_source)
        config, weights = preset_config(encoder), None
        config = extend_context(config, context, original=original_context) if context else config
    else:
        config = read_config(folder := str(snapshot or model))
        config.name_or_path = model
        config = extend_context(config, context, original=original_context) if context else config
        for stage in stages:  # before any weights are downloaded
            choose_stage(stage, config, model)
        if seq_len and seq_len > (positions := spec_of(config).sizes(config).max_positions):
            raise UserError(
                f"--seq-len {seq_len} is past the model's {positions} positions. "
                "To train on longer sequences, pass --extend-context to longshard train."
            )
        weights = WeightFiles(find_snapshot(model, snapshot.name if snapshot else None, with_weights=True) or model)
        matching_pieces(build_on_meta(config), weights)
        encoder = read_tokenizer(tokenizer_source)
        if tokenizer:
            check_extends(encoder, tokenizer, folder)
    check_ep(ep, spec_of(config).sizes(config).experts)
    if context:  # otherwise the exported tokenizer would truncate at the old length
        encoder.model_max_length = max(encoder.model_max_length, context)
    if chat_template:
        with naming(chat_template):
            encoder.chat_template = chat_template.expanduser().read_text("utf-8-sig")
    return ModelInputs(config, encoder, weights, snapshot, {name: each.name for name, each in snapshots.items()})


def read_corpus(
    flag: str,
    found: Sources,
    options: _CorpusFlags,
    model: ModelInputs,
    *,
    needs_labels: bool = True,
    held_out: Corpus | None = None,
    date: datetime.date | None = None,
    legacy: bool = False,
) -> tuple[Corpus, list[str]]:
    """Tokenize the sources that `flag` names, and leave out the documents of `held_out`.

    `date` and `legacy` are as for `Corpus`.

    Returns:
        The corpus, and lines for the user on how much it holds and what is left out.

    Raises:
        UserError: If a token is unknown to the model, or none has a label although `needs_labels` is set.
        DataError: If a source cannot be read.
    """
    variables = template_variables(options.chat_template_kwargs, model.tokenizer)
    corpus = Corpus(
        found.sources,
        options.text_column,
        model.tokenizer,
        chat_template_kwargs=variables,
        held_out=held_out,
        date=date,
        legacy=legacy,
    )
    if corpus.largest_id >= model.sizes.vocabulary:
        raise UserError(
            f"{flag} gives token id {corpus.largest_id}, but the model has only {model.sizes.vocabulary}. "
            "Use the model's own tokenizer."
        )
    if options.seq_len:
        check_length(model.config, min(options.seq_len, int(corpus.lengths.max(initial=0))))
    if needs_labels and not corpus.labels:
        raise UserError(f"No token of {flag} has a label, so its LM loss would be 0 whatever the model does.")
    size = f"{corpus.lengths.sum():,} tokens, {corpus.labels:,} of them predicted, in {len(corpus.lengths):,} documents"
    return corpus, [f"{flag}: {'; '.join([f'{size} from {found}', *corpus.notes])}.", *found.notes(flag)]
