"""Probe a chat template for the forms of input that it takes, and check that it writes all that it is given."""

import re
from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from .clock import Clock
from .errors import DataError
from .messages import REASONING, Message, as_json, split_thought

LONGEST_CHAT = 2**24
"""The most characters in a chat. It is tokenized at once, which takes far more memory than its text."""
PROBE = "\u27e6longshard\u27e7"
"""Text that no chat holds."""
THINKING = ("<think>", "</think>")

Tools = list[dict[str, Any]]
_QUESTION = {"role": "user", "content": "?"}
_TOOL = {"name": "longshard", "description": "!", "parameters": {"type": "object", "properties": {}, "required": []}}
_RESERVED = {"messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
_RESERVED |= {"tokenize", "return_assistant_tokens_mask", "sanitize_control_tokens"}
_MARK = "longshard{}mark"
_OTHER_REASONING = ("reasoning_details", "reasoning_text", "thinking_blocks", "think", "thought", "thoughts")
_OTHER_CALLS = ("tool_call", "toolCalls", "function_calls", "functionCall", "tool_plan")
_SWITCHES = re.compile(r"\b(?:enable_thinking|thinking_mode|thinking)\b(?=\s*(?:is |%|-%|and |or |else|==|\)))")


class Template:
    """A tokenizer's chat template, with values for its variables. Errors are clauses that follow a row's name."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, variables: dict[str, Any], clock: Clock, *, legacy: bool
    ) -> None:
        if reserved := variables.keys() & _RESERVED:
            raise DataError(f"'chat_template_kwargs' cannot set {min(reserved)!r}. Take it out.")
        self._tokenizer, self._variables, self._source = tokenizer, variables, str(tokenizer.chat_template)
        self._clock, self._legacy = clock, legacy
        self._after_answer = dict[str, str]()
        self._next_header: str | None = None

    def render(self, messages: list[Message], tools: Tools, *, prompt: bool = False) -> str:
        """Return the text of adapted messages and tools. With `prompt`, it asks for an answer."""
        return self._render(list(map(self._with_own_names, messages)), tools, prompt=prompt)

    def _with_own_names(self, message: Message) -> Message:
        """Give a message this template's own names for reasoning and for a tool's role."""
        if message["role"] == "tool":
            return message | {"role": self._tool_role}
        if "reasoning_content" in message and self._reasoning_key:
            return {self._reasoning_key if key == "reasoning_content" else key: item for key, item in message.items()}
        return message

    def _render(self, messages: list[Message], tools: Tools, *, prompt: bool = False) -> str:
        try:
            options = self._variables | {"add_generation_prompt": prompt}
            text = self._clock.render(self._tokenizer, messages, list(tools) or None, options)
        except TemplateSyntaxError as error:
            raise DataError(f"line {error.lineno} of the chat template is not Jinja ({error.message}).") from error
        except (TemplateError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            raise DataError(
                f"the chat template refuses it ({error}). Change the row, or name another with --chat-template."
            ) from error
        if len(text) > LONGEST_CHAT:
            raise DataError(f"the chat has more than {LONGEST_CHAT:,} characters.")
        return text

    def answered(self, messages: list[Message], tools: Tools) -> tuple[str, int]:
        """Return the text of messages that end with an answer, as at inference, and where in it the answer starts."""
        prompt = self.render(messages[:-1], tools, prompt=True)
        if reasoned := self._reasoned_answer(prompt, messages, tools):
            return prompt + reasoned, len(prompt)
        text = self.render(messages, tools)
        if (start := _common_prefix_length(prompt, text)) == len(prompt):
            return text, start
        # The two may diverge within the assistant's header, where a prompt opens the reasoning that an answer lacks.
        before = self.render(messages[:-1], tools)
        if start >= len(before[: _common_prefix_length(prompt, before)].rstrip()):
            return text, start
        # Mistral's templates write the system prompt only until it is answered. A chat without one shows the answer.
        question, alone = self.render([_QUESTION], [], prompt=True), self.render([_QUESTION, messages[-1]], [])
        if not (alone.startswith(question) and text.endswith(answer := alone.removeprefix(question))):
            raise DataError(
                "the chat template rewrites a prompt once it is answered, so the assistant's tokens cannot be "
                "identified. Name another with --chat-template, or give input_ids and labels."
            )
        return prompt + answer, len(prompt)

    def _reasoned_answer(self, prompt: str, messages: list[Message], tools: Tools) -> str | None:
        """Return what the model generates after `prompt`, if that begins with reasoning which the template cuts off.

        DeepSeek's templates are written for inference alone, and so they take even the last answer for an earlier one.
        """
        opener, closer = THINKING
        answer, is_open = dict(messages[-1]), prompt.rstrip().endswith(opener)
        thought, closed, said = answer["content"].rpartition(closer)
        field = answer.pop("reasoning_content", "")
        if not (closed or field or is_open) or not self._cuts_reasoning:
            return None
        # Reasoning in both places is ambiguous, and a prompt that closes the reasoning asks for none.
        if (closed and field) or prompt.rstrip().endswith(closer):
            return None
        if not closed:  # V3.1 has no line breaks around its tags, and R1 has
            thought, said = (field, said) if prompt.endswith(opener) else (f"{opener}\n{field}\n", f"\n\n{said}")
        if is_open and thought.lstrip().startswith(opener):
            thought = thought.lstrip().removeprefix(opener).removeprefix(prompt.rpartition(opener)[2])
        elif not is_open and opener not in thought:
            return None
        _, found, rest = self.render([*messages[:-1], answer | {"content": PROBE + said}], tools).partition(PROBE)
        return thought + closer + rest if found else None

    def after_answer(self, next_role: str) -> str:
        """Return the text that follows an answer, if the next message has this role."""
        if next_role not in self._after_answer:
            turns = [_QUESTION, {"role": "assistant", "content": PROBE}, {"role": next_role, "content": "?"}]
            self._after_answer[next_role] = self.render(turns, []).partition(PROBE)[2]
        return self._after_answer[next_role]

    def without_next_header(self, text: str, special_tokens: re.Pattern[str]) -> str:
        """Cut off the header of a further answer, which Llama 3's first templates write even when not asked to."""
        if self._next_header is None:
            ending = self._try({"content": PROBE}, []).partition(PROBE)[2]
            header = ending[end.end() :] if (end := special_tokens.match(ending)) else ""
            is_header = header.strip() and self._render([_QUESTION], [], prompt=True).endswith(header)
            self._next_header = header if is_header and not self._legacy else ""
        return text.removesuffix(self._next_header)

    def adapt(self, message: Message) -> Message:
        """Return a normalized message in the form that this template takes."""
        if message["role"] == "developer" and "developer" not in self._source:
            return message | {"role": "system"}
        if message["role"] == "assistant" and "reasoning_content" not in message:
            thought, content = split_thought(message["content"])
            if content != message["content"] and self._reasoning_key:
                message = message | {"content": content} | ({"reasoning_content": thought} if thought else {})
        if "tool_calls" in message:
            return message | {"tool_calls": list(map(self._adapt_call, message["tool_calls"]))}
        return message

    def adapt_tools(self, tools: Tools) -> Tools:
        """Return normalized tools in the form that this template takes."""
        return [tool["function"] for tool in tools] if tools and self._takes_bare_tools else tools

    def check_tools(self, messages: list[Message], tools: Tools) -> None:
        """Refuse adapted tools that the template does not write."""
        marked = [_edit_function(tool, name=_MARK.format(number)) for number, tool in enumerate(tools)]
        if tools and self._lost_marks(messages, marked, len(tools)):
            raise DataError(
                "the chat template never writes its 'tools'. Describe them in the system message and take the column "
                "out, or name another template with --chat-template."
            )

    def check_messages(self, before: list[Message], messages: list[Message], first: int, tools: Tools) -> None:
        """Refuse adapted messages of which the template drops anything. The last of them is the answer to train.

        Each field is rendered between two marks, since its own text may well occur elsewhere in the chat.

        Args:
            before: The messages that precede them.
            messages: The messages to check.
            first: The index of the first of them in its chat.
            tools: The adapted tools.
        """
        places = list[tuple[int, str]]()
        for number, message in enumerate(messages, first + 1):
            self._check_other_fields(message, number)

        def marker(number: int) -> Callable[[str, str], str]:
            def mark(text: str, field: str) -> str:
                if not text.strip():
                    return text
                places.extend([(number, field)] * 2)
                return _MARK.format(len(places) - 2) + text + _MARK.format(len(places) - 1)

            return mark

        last = len(messages) - 1
        marked = [_marked(message, marker(n), reasoning=n == last) for n, message in enumerate(messages)]
        if lost := self._lost_marks(before + marked, tools, len(places)):
            number, field = places[lost[0]]
            advice = "Take that out, or name another template with --chat-template."
            if field in ("reasoning_content", "<think>") and (switch := _SWITCHES.search(self._source)):
                advice = f"If {switch[0]!r} turns it on, set that in --chat-template-kwargs or in a column "
                advice += "'chat_template_kwargs'. Otherwise take the reasoning out, or name another --chat-template."
            what = "reasoning between <think> tags" if field == "<think>" else repr(field)
            raise DataError(
                f"the chat template leaves out the {what} of message {first + number + 1}, of the role "
                f"{messages[number]['role']!r}. {advice}"
            )

    def _lost_marks(self, messages: list[Message], tools: Tools, count: int) -> list[int]:
        """Return which of the marks numbered up to `count` would not be trained on, or be in the prompt."""

        def lost(text: str) -> list[int]:
            return sorted(set(range(count)).difference(map(int, re.findall(_MARK.format(r"(\d+)"), text))))

        # Most templates write all in one rendering, which is faster.
        return lost(self.render(messages, tools)) and lost(self.answered(messages, tools)[0])

    def _check_other_fields(self, message: Message, number: int) -> None:
        """Refuse reasoning or calls in a field that the template does not read, unless the usual field has them too."""
        for usual, others in (("reasoning_content", _OTHER_REASONING), ("tool_calls", _OTHER_CALLS)):
            for field in others if message["role"] == "assistant" and usual not in message else ():
                if message.get(field) and not re.search(rf"[.'\"]{field}\b", self._source):
                    raise DataError(
                        f"the chat template leaves out the {field!r} of message {number}. Give it as {usual!r}, or "
                        "take it out."
                    )

    def _try(self, answer: Message, tools: Tools) -> str:
        try:
            return self._render([_QUESTION, {"role": "assistant", "content": "", **answer}], tools)
        except DataError:
            return ""

    @cached_property
    def _reasoning_key(self) -> str | None:
        return next((key for key in REASONING if PROBE in self._try({"content": "!", key: PROBE}, [])), None)

    @cached_property
    def _cuts_reasoning(self) -> bool:
        """Whether the template has no field for reasoning, and drops it from the text of an answer."""
        text = self._try({"content": f"{THINKING[0]}{PROBE}{THINKING[1]}!"}, [])
        return bool(text) and PROBE not in text and not self._reasoning_key and not self._legacy

    @cached_property
    def _tool_role(self) -> str:
        roles = ("tool", "observation", "ipython", "function")
        return next((role for role in roles if PROBE in self._try_result(role)), "tool")

    def _try_result(self, role: str) -> str:
        """Render a tool's result under a role. Any other than `tool` counts only if the template names it."""
        if role != "tool" and not re.search(rf"role\W+{role}\b", self._source):
            return ""
        try:
            return self._render(
                [_QUESTION, {"role": "assistant", "content": "!"}, {"role": role, "content": PROBE}], []
            )
        except DataError:
            return ""

    @cached_property
    def _takes_bare_tools(self) -> bool:
        forms: Tools = [{"type": "function", "function": _TOOL}, _TOOL]
        return ["longshard" in self._try({"content": "!"}, [form]) for form in forms] == [False, True]

    @cached_property
    def _call_forms(self) -> list[tuple[bool, bool]]:
        """The forms of a call that come out right, the best first: whether it is bare, and its arguments a string."""
        # Some templates write calls only beside tools.
        return self._try_calls([]) or self._try_calls(self.adapt_tools([{"type": "function", "function": _TOOL}]))

    def _try_calls(self, tools: Tools) -> list[tuple[bool, bool]]:
        function = {"name": "longshard_name", "arguments": {"longshard_key": "longshard_value"}}
        call, forms = {"id": "123456789", "type": "function", "function": function}, []
        for form in ((False, False), (False, True), (True, False), (True, True)):
            text = self._try({"tool_calls": [_in_form(call, *form)]}, tools)
            # The wrong form may come out as a Python repr, or as JSON that is encoded twice.
            if all(f"longshard_{word}" in text for word in ("name", "key", "value")):
                forms += [] if "{'longshard_key'" in text or '\\"longshard_key' in text else [form]
        return forms

    def _adapt_call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if forms := [form for form in self._call_forms if form[1] or not isinstance(arguments, str)]:
            return _in_form(call, *forms[0])
        if self._call_forms:
            raise DataError(f"the 'arguments' of a call must be a JSON object, unlike {arguments[:80]!r}.")
        return call  # the template writes no calls, which `check_messages` reports


def _common_prefix_length(first: str, second: str) -> int:
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: not first.startswith(second[:length]))


def _in_form(call: dict[str, Any], bare: bool, as_string: bool) -> dict[str, Any]:
    if as_string and not isinstance(arguments := call["function"]["arguments"], str):
        call = _edit_function(call, arguments=as_json(arguments, "arguments"))
    return {key: call[key] for key in call.keys() & {"id"}} | call["function"] if bare else call


def _edit_function(item: dict[str, Any], **changes: object) -> dict[str, Any]:
    """Change fields of a tool or a call, which may be bare."""
    return item | {"function": item["function"] | changes} if "function" in item else item | changes


def _marked(message: Message, mark: Callable[[str, str], str], *, reasoning: bool) -> Message:
    """Mark a message's fields. Templates drop the reasoning of earlier answers at inference too, so it may stay out."""
    thought, tag, content = message["content"].rpartition(THINKING[1])
    if message["role"] == "assistant" and reasoning:
        opening, opens, thought = thought.rpartition(THINKING[0])
        thought = mark(opening, "content") + opens + mark(thought, "<think>")
    elif message["role"] != "assistant":
        thought, tag, content = "", "", message["content"]
    marked = message | {"content": thought + tag + mark(content, "content")}
    if reasoning and "reasoning_content" in message:
        marked["reasoning_content"] = mark(message["reasoning_content"], "reasoning_content")
    for number, call in enumerate(message.get("tool_calls", ())):
        function = call.get("function", call)
        arguments = function["arguments"]
        if isinstance(arguments, str):
            arguments = mark(arguments, "tool_calls") if arguments != "{}" else arguments
        else:
            arguments = {mark(key, "tool_calls"): value for key, value in arguments.items()}
        edited = _edit_function(call, name=(name := mark(function["name"], "tool_calls")), arguments=arguments)
        if str(call.get("id")).startswith(f"functions.{function['name']}:"):  # Kimi-K2 writes the name only there
            edited["id"] = f"functions.{name}:{call['id'].rpartition(':')[2]}"
        marked["tool_calls"] = [*marked["tool_calls"][:number], edited]
    return marked
