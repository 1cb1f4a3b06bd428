"""The options of `longshard eval`."""

from dataclasses import dataclass
from pathlib import Path

from typing_extensions import override

from ..errors import fail
from ..options import PRESET, RankOptions, StageName, check_template_variables
from ..paths import check_data, check_model, check_tokenizer
from .json_file import refusal


@dataclass(frozen=True)
class EvalOptions(RankOptions):
    """The flags of `longshard eval`, whose help describes them."""

    model: str
    data: list[str]
    seq_len: int | None
    stage: StageName | None
    json: Path | None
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
        if problem := self.json and refusal(self.json):
            fail(problem)

    @override
    def check_machine(self) -> None:
        check_model(self.model)
        check_tokenizer(self.tokenizer, self.chat_template)
        check_data("--data", self.data)
