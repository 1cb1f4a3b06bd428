"""Give chat templates one date, in place of the time at which they are rendered.

A template asks for the time with `strftime_now(format)`. transformers passes only plain data to a template, so the
function is replaced by a macro that looks the format up in a table. For a format that is not yet there, the macro
raises an error that names it.
"""

import datetime
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from .messages import Message

_NEEDS = "longshard needs the format "
_MACRO = (
    "{% macro strftime_now(format) %}{{ longshard_dates[format | string] if format | string in longshard_dates "
    "else raise_exception('" + _NEEDS + "' ~ format) }}{% endmacro %}\n"
)


class Clock:
    """A clock that stands at the start of a day."""

    def __init__(self, date: datetime.date) -> None:
        self._date, self._spellings = date, dict[str, str]()

    @property
    def was_read(self) -> bool:
        """Whether a template has asked for the date."""
        return bool(self._spellings)

    def render(
        self,
        tokenizer: PreTrainedTokenizerBase,
        messages: list[Message],
        tools: list[Any] | None,
        options: dict[str, Any],
    ) -> str:
        """Return the text of `tokenizer.apply_chat_template` with these keyword options, on this clock's date."""
        if "strftime_now" in (source := tokenizer.get_chat_template(None, tools)):
            options = options | {"chat_template": _MACRO + source, "longshard_dates": self._spellings}
        while True:
            try:
                return str(tokenizer.apply_chat_template(messages, tools, tokenize=False, **options))
            except TemplateSyntaxError as error:
                if "chat_template" in options:
                    error.lineno -= 1  # the macro's line
                raise
            except TemplateError as error:
                _, needs, pattern = str(error).partition(_NEEDS)
                if not needs or pattern in self._spellings:
                    raise
                self._spellings[pattern] = self._date.strftime(pattern)
