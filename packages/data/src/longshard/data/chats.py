"""Chats as tokens, with the loss on what the assistant would generate.

Few templates mark the assistant's text, so it is found as at inference: an answer is what the template adds to the
prompt that asks for it. Many templates rewrite earlier turns, say to drop their reasoning. The chat then goes on in a
new document, so that every answer is trained once, behind the very prompt that it would have.

Rendering the chat up to each answer would take quadratic time. So a long chat's answers are rendered in excerpts, and
what they add is joined. Only where that differs from the real text is the chat rendered up to the answers between.
"""

import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from .clock import Clock
from .dialects import Chat
from .errors import DataError
from .messages import Message
from .templates import THINKING, Template, Tools

_ESCAPE = "\ufdd0\ufdef\ufdd1"
"""Noncharacters. Put inside a message's spelling of a control token, they keep the tokenizer from seeing it."""
_FEWEST_FOR_EXCERPTS = 8
"""For a chat with no more answers than this, rendering excerpts would save no time."""

Labelled = tuple[NDArray[np.int32], NDArray[np.bool_]]
"""A document's tokens, and which of them count in the loss."""


class _Turn(NamedTuple):
    """The text that an answer and the messages before it add to a document."""

    text: str
    start: int
    """Where in `text` the answer starts."""
    begins_document: bool = False


class ChatEncoder:
    """Renders and tokenizes chats. Its errors are clauses, which the caller puts after the row's name.

    Args:
        tokenizer: A fast tokenizer with a chat template.
        variables: The template's variables, unless a row sets them.
        notes: Counts what is left out.
        clock: Gives the template its date.
        legacy: As for `Corpus`.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        variables: dict[str, Any],
        notes: Counter[str],
        clock: Clock,
        *,
        legacy: bool,
    ) -> None:
        if not tokenizer.chat_template:
            raise DataError(
                f"it is a chat, and {tokenizer.name_or_path or 'the tokenizer'} has no chat template. Give "
                "--chat-template the Jinja file that your server will use. If the model ships a Python script instead, "
                "as DeepSeek-V3.2 and DeepSeek-V4 do in their folder 'encoding', you can also render the chats with "
                "that, and give input_ids and labels."
            )
        if not tokenizer.is_fast:
            raise DataError("it is a chat, which needs a tokenizer with a tokenizer.json.")
        self._tokenizer, self._variables, self._notes = tokenizer, variables, notes
        self._clock, self._legacy = clock, legacy
        self._templates = dict[str, Template]()
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special}
        # DeepSeek's role markers are not flagged as special.
        marks = {token.content for token in added if token.content.strip()}
        self._special_tokens = any_of(special.difference(THINKING))
        self._control_tokens = any_of(special | {mark for mark in marks if mark in str(tokenizer.chat_template)})
        self._endings = tuple(special.difference(THINKING))

    def encode(self, chat: Chat) -> Iterator[Labelled]:
        """Yield the chat as one document, or as several if the template rewrites earlier turns."""
        template = self._template(self._variables | chat.variables)
        messages = [
            _escaped(
                template.adapt(message),
                self._special_tokens if message["role"] == "assistant" else self._control_tokens,
            )
            for message in chat.messages
        ]
        tools = _escaped(template.adapt_tools(chat.tools), self._control_tokens)
        excerpts = _Excerpts(messages)
        answers = excerpts.answers
        self._notes["messages after a chat's last answer are left out"] += len(messages) - 1 - answers[-1]
        template.check_tools(messages[: answers[0] + 1], tools)
        for n, answer in enumerate(answers):
            first = answers[n - 1] + 1 if n else 0
            template.check_messages(excerpts.before(n), messages[first : answer + 1], first, tools)

        texts, spans, length = list[str](), list[tuple[int, int]](), 0
        for n, turn in enumerate(self._turns(template, excerpts, tools)):
            if turn.begins_document and texts:
                yield self._tokenize("".join(texts), spans)
                texts, spans, length = [], [], 0
            self._note_rewritten(messages[answers[n - 1] + 1 if n else 0 : answers[n] + 1], turn.text)
            texts.append(turn.text)
            spans.append((length + turn.start, length := length + len(turn.text)))
        yield self._tokenize("".join(texts), spans)

    def _template(self, variables: dict[str, Any]) -> Template:
        if (key := repr(variables)) not in self._templates:
            if len(self._templates) >= 64:  # a variable may differ in every row
                self._templates.clear()
            self._templates[key] = Template(self._tokenizer, variables, self._clock, legacy=self._legacy)
        for name in variables:
            if name not in str(self._tokenizer.chat_template):
                self._notes[f"chats set {name!r}, which the chat template does not read"] += 1
        return self._templates[key]

    def _turns(self, template: Template, excerpts: "_Excerpts", tools: Tools) -> Iterator[_Turn]:
        """Yield a turn for each answer to train."""
        messages, answers = excerpts.messages, excerpts.answers

        def exact(n: int) -> _Turn:
            return self._through_answer(template, messages[: answers[n] + 1], excerpts.next_role(n), tools)

        def guess(n: int) -> _Turn | None:
            before = excerpts.before(n)
            excerpt = before + messages[answers[n - 1] + 1 : answers[n] + 1]
            known = self._ended(template, template.render(before, tools), 0, excerpts.next_role(n - 1))
            turn = _continuing(known, self._through_answer(template, excerpt, excerpts.next_role(n), tools))
            return None if turn.begins_document else turn

        def between(low: int, known: str, high: int, whole: _Turn) -> Iterator[_Turn]:
            """Yield the turns after `low` and through `high`, given the real text through each of the two."""
            turns = [turn for turn in guesses[low + 1 : high + 1] if turn]
            if high == low + 1:
                yield _continuing(known, whole)
            elif len(turns) == high - low and known + "".join(turn.text for turn in turns) == whole.text:
                yield from turns
            else:
                halfway = exact(middle := (low + high) // 2)
                yield from between(low, known, middle, halfway)
                yield from between(middle, halfway.text, high, whole)

        yield (first := exact(0))
        if last := len(answers) - 1:
            guesses = [guess(n) if n and last >= _FEWEST_FOR_EXCERPTS else None for n in range(last + 1)]
            yield from between(0, first.text, last, exact(last))

    def _through_answer(self, template: Template, messages: list[Message], next_role: str, tools: Tools) -> _Turn:
        """Return the text of messages that end with an answer, up to the token that ends it."""
        text, start = template.answered(messages, tools)
        return _Turn(self._ended(template, text, start, next_role), start, begins_document=True)

    def _ended(self, template: Template, text: str, start: int, next_role: str) -> str:
        """Append the end of turn to the answer at `text[start:]`. GLM has none, and stops on the next role's marker."""
        text = template.without_next_header(text, self._special_tokens)
        if text[start:].rstrip().endswith(self._endings):
            return text.rstrip()
        after = template.after_answer(next_role)
        marker = self._special_tokens.match(after, len(after) - len(after.lstrip()))
        return text + (after[: marker.end()] if marker else str(self._tokenizer.eos_token or ""))

    def _note_rewritten(self, messages: list[Message], text: str) -> None:
        for message in messages:
            if message["content"].rpartition(THINKING[1])[2].strip() not in text:
                self._notes["messages are respelled by the chat template"] += 1

    def _tokenize(self, text: str, spans: list[tuple[int, int]]) -> Labelled:
        text.encode()  # JSON can spell half a surrogate pair, which the tokenizer reports as a wrong type
        if _ESCAPE in text:
            encoding = self._unescaping_tokenizer.encode(text, add_special_tokens=False)
        else:
            encoding = self._tokenizer(text, add_special_tokens=False, split_special_tokens=False, verbose=False)[0]
        # A token belongs to the answer that holds its last character.
        ends = np.array([end for _, end in encoding.offsets])
        return np.array(encoding.ids, np.int32), np.searchsorted(np.ravel(spans), ends) % 2 == 1

    @cached_property
    def _unescaping_tokenizer(self) -> Tokenizer:
        """A tokenizer that removes the escapes, after it has looked for control tokens and before it reads the rest."""
        state = json.loads(self._tokenizer.backend_tokenizer.to_str())
        unescape = {"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}
        state["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, [unescape, state["normalizer"]]))}
        state["truncation"] = state["padding"] = None
        for token in state["added_tokens"]:
            token["normalized"] &= not self._control_tokens.fullmatch(token["content"])
        return Tokenizer.from_str(json.dumps(state))


class _Excerpts:
    """A chat's answers to train, and for each a short chat that should render it as the whole chat does."""

    def __init__(self, messages: list[Message]) -> None:
        self.messages = messages
        self._assistant = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        self.answers = [number for number in self._assistant if messages[number].get("weight", 1)]
        """The answers' indices. An answer of weight 0 is only part of the next one's prompt."""
        if not self.answers or self.answers[0] == 0:
            raise DataError(
                "a chat needs a prompt, and after it a message with the role 'assistant' and no weight of 0."
            )
        # Templates treat the first turns and the last in ways of their own. Reasoning in the first is long dropped.
        opening = messages[: self._assistant[:3][-1]]
        self._opening = [{key: m[key] for key in m if key != "reasoning_content"} for m in opening]

    def before(self, n: int) -> list[Message]:
        """Return the chat through answer `n - 1`, without its middle."""
        if n == 0:
            return []
        stop, rank = self.answers[n - 1] + 1, bisect_left(self._assistant, self.answers[n - 1])
        return self.messages[:stop] if rank <= 3 else self._opening + self.messages[self._assistant[rank - 1] : stop]

    def next_role(self, n: int) -> str:
        """Return the role that speaks after answer `n`, or would."""
        if following := self.messages[self.answers[n] + 1 : self.answers[n] + 2]:
            return str(following[0]["role"])
        return "tool" if "tool_calls" in self.messages[-1] else "user"


def _continuing(known: str, whole: _Turn) -> _Turn:
    """Return what `whole` adds to the text before it, or all of it if it has rewritten that."""
    if not whole.text.startswith(known):
        return whole
    return _Turn(whole.text[len(known) :], max(0, whole.start - len(known)))


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of the tokens, the longest first."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _escaped(value: object, tokens: re.Pattern[str]) -> Any:
    """Return `value` with an escape inside each of `tokens` that its strings spell."""
    if isinstance(value, str):
        return tokens.sub(lambda match: match[0][0] + _ESCAPE + match[0][1:], value)
    if isinstance(value, dict):
        return {_escaped(key, tokens): _escaped(item, tokens) for key, item in value.items()}
    return [_escaped(item, tokens) for item in value] if isinstance(value, list) else value
