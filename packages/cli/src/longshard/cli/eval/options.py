"""The options of `longshard eval`."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option
from typing_extensions import override

from ..config_file import COMMA_SEPARATED
from ..errors import fail
from ..flags import (
    DATA_HELP,
    DATA_PANEL,
    MODEL_PANEL,
    ChatTemplateFlag,
    ChatTemplateKwargsFlag,
    OffloadFlag,
    TextColumnFlag,
    TokenizerFlag,
)
from ..options import LONGEST, PRESET, StageName, check_template_variables
from ..paths import check_data, check_model, check_tokenizer
from ..rank_options import RankOptions
from .files import plot_refusal, refusal

_RETRIEVAL = "Retrieval"


@dataclass(frozen=True, kw_only=True)
class EvalOptions(RankOptions):
    """The flags of `longshard eval`."""

    model: Annotated[str, Option(help="The model's folder or hub name.", metavar="NAME", rich_help_panel=MODEL_PANEL)]
    data: Annotated[
        list[str] | None,
        Option(
            help=DATA_HELP,
            metavar="SOURCE",
            show_default="with --retrieval, the source code of Python's standard library",
            rich_help_panel=DATA_PANEL,
        ),
    ] = None
    seq_len: Annotated[
        int | None,
        Option(
            min=2,
            max=LONGEST,
            help="The number of tokens in a sequence. A longer document is cut into pieces of this length.",
            show_default="the model's context, but at most 8192",
            rich_help_panel=DATA_PANEL,
        ),
    ] = None
    stage: Annotated[
        StageName | None,
        Option(
            help="The attention to evaluate with. It is dense in 'base' and 'dense', and top-k in 'sparse' and "
            "'frozen'.",
            show_default="frozen, or base for a model without indexers",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None
    topk: Annotated[
        str | None,
        Option(
            help="The number of keys that each query attends to. With several, such as 128,512, each is evaluated.",
            metavar=f"NUMBER{COMMA_SEPARATED}",
            show_default="the model's",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None
    window: Annotated[
        bool,
        Option(
            "--window",
            help="Attend to a sliding window of top-k keys instead of the indexers' keys, as a baseline.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = False
    retrieval: Annotated[
        bool,
        Option(
            "--retrieval",
            help="Plant facts in the text and ask for them, with dense attention, top-k attention and a window. This "
            "replaces the loss on the text.",
            rich_help_panel=_RETRIEVAL,
        ),
    ] = False
    lengths: Annotated[
        str | None,
        Option(
            help="The lengths of the contexts, in tokens.",
            metavar=f"NUMBER{COMMA_SEPARATED}",
            show_default="--seq-len, and its half and its quarter if they are at least 512",
            rich_help_panel=_RETRIEVAL,
        ),
    ] = None
    samples: Annotated[
        int | None,
        Option(
            min=1,
            help="The number of documents for each length and task. One of each task has up to 48 questions in all.",
            show_default="1",
            rich_help_panel=_RETRIEVAL,
        ),
    ] = None
    chat: Annotated[
        bool | None,
        Option(
            help="Put the text in a user's turn, and the answers in the assistant's.",
            show_default="if the tokenizer has a chat template",
            rich_help_panel=_RETRIEVAL,
        ),
    ] = None
    plot: Annotated[
        Path | None,
        Option(help="Draw the results in this .png, .svg or .pdf file.", metavar="FILE", rich_help_panel=_RETRIEVAL),
    ] = None
    json: Annotated[Path | None, Option(help="Also write the results to this JSON file.", metavar="FILE")] = None
    recall: Annotated[bool, Option(help="Also measure the indexers' recall, which takes a second pass.")] = True
    sequences: Annotated[
        int | None,
        Option(
            min=1, help="Evaluate on a fixed sample of N sequences.", show_default="all", rich_help_panel=DATA_PANEL
        ),
    ] = None
    tokenizer: TokenizerFlag = None
    text_column: TextColumnFlag = None
    chat_template: ChatTemplateFlag = None
    chat_template_kwargs: ChatTemplateKwargsFlag = None
    offload: OffloadFlag = False

    @override
    def check_flags(self) -> None:
        check_template_variables(self.chat_template_kwargs)
        if self.model == PRESET:
            fail("The preset has no trained weights to evaluate. Name a run's model, as in --model RUN/model.")
        if problem := (self.json and refusal(self.json)) or (self.plot and plot_refusal(self.plot)):
            fail(problem)
        _numbers("--topk", self.topk)
        if self.retrieval:
            self._check_retrieval_flags()
        else:
            self._check_loss_flags()

    def _check_retrieval_flags(self) -> None:
        if given := _given(stage=self.stage, window=self.window or None, sequences=self.sequences):
            fail(f"--retrieval compares all kinds of attention on documents of its own, so it does not take {given}.")
        if self.context_lengths and self.seq_len:
            fail("Pass either --lengths or --seq-len.")
        if self.plot and self.json and self.plot.resolve() == self.json.resolve():
            fail("--json and --plot must be different files.")

    def _check_loss_flags(self) -> None:
        if given := _given(lengths=self.lengths, samples=self.samples, chat=self.chat, plot=self.plot):
            fail(f"{given} needs --retrieval.")
        if not self.data:
            fail("Pass held-out text as --data. Only --retrieval has text of its own.")
        if self.window and self.stage in (StageName.BASE, StageName.DENSE):
            fail(f"--stage {self.stage} attends densely, so it does not take --window.")

    @override
    def check_machine(self) -> None:
        check_model(self.model)
        check_tokenizer(self.tokenizer, self.chat_template)
        check_data("--data", self.data)
        if self.plot and find_spec("matplotlib") is None:
            fail("--plot needs the extra `plot`, or `pip install matplotlib`.")

    @property
    def topks(self) -> list[int]:
        """The numbers in `--topk`."""
        return _numbers("--topk", self.topk)

    @property
    def context_lengths(self) -> list[int]:
        """The numbers in `--lengths`, shortest first."""
        return sorted(_numbers("--lengths", self.lengths))


def _given(**flags: object) -> str | None:
    return next((f"--{name}" for name, value in flags.items() if value is not None), None)


def _numbers(flag: str, text: str | None) -> list[int]:
    entries = [] if text is None else [entry.strip() for entry in text.split(",")]
    # A leading zero is most likely a thousands separator's, as in 2,048.
    if not all(re.fullmatch(r"[1-9][0-9]{0,9}", entry) and int(entry) <= LONGEST for entry in entries):
        fail(f"{flag} takes positive integers separated by commas, as in 512,2048, not {text!r}.")
    return list(dict.fromkeys(map(int, entries)))
