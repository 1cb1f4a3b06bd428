"""The options of `longshard eval`."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from typing_extensions import override

from ..errors import fail
from ..options import LONGEST, PRESET, RankOptions, StageName, check_template_variables
from ..paths import check_data, check_model, check_tokenizer
from .files import plot_refusal, refusal


@dataclass(frozen=True)
class EvalOptions(RankOptions):
    """The flags of `longshard eval`, whose help describes them."""

    model: str
    data: list[str] | None
    seq_len: int | None
    stage: StageName | None
    topk: str | None
    window: bool
    json: Path | None
    retrieval: bool
    lengths: str | None
    samples: int | None
    chat: bool | None
    plot: Path | None
    recall: bool
    sequences: int | None
    tokenizer: str | None
    chat_template: Path | None
    chat_template_kwargs: str | None
    text_column: str | None
    offload: bool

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
