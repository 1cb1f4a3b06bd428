"""Small chat templates with the habits of the real ones. None marks the assistant's text."""

from itertools import groupby

from tokenizers import AddedToken

from longshard.data import byte_tokenizer
from tests.support.corpora import corpus_of, documents_of, write_rows

# A line break follows the end of a turn.
CHATML = (
    "{% for m in messages %}<go>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<go>assistant\n{% endif %}"
)
# Role markers that are not special tokens, reasoning that is always dropped, and no place for other roles.
DEEPSEEK = (
    "{% for m in messages %}{% if m.role == 'user' %}<User>{{ m.content }}{% elif m.role == 'assistant' %}"
    "<Assistant></think>{{ m.content.split('</think>')[-1] }}<end>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<Assistant></think>{% endif %}"
)
# The same, but the prompt opens the reasoning.
R1 = DEEPSEEK.replace("<Assistant></think>{{", "<Assistant>{{").replace("</think>{% endif", "<think>\n{% endif")
# The system prompt goes before the last question, and only until that is answered.
MISTRAL = (
    "{% for m in messages %}{% if m.role == 'user' %}<user>{% if loop.last and messages[0].role == 'system' %}"
    "{{ messages[0].content }}\n{% endif %}{{ m.content }}<go>{% elif m.role == 'assistant' %} {{ m.content }}<end>"
    "{% endif %}{% endfor %}"
)
# Today's date, unless a variable gives another.
DATED = "{{ date_string or strftime_now('%d %b %Y') }}" + CHATML
# No end of turn, reasoning only in the last turn, and a prompt that opens the reasoning.
GLM = (
    "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}{% endif %}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant><think>{% endif %}"
)
# Writes everything. Arguments must be a mapping, and reasoning is kept since the user's last message.
AGENT = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}{% set last = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<go>{{ m.role }}:{% if m.reasoning_content and loop.index > last.user %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}{% for call in m.tool_calls %}"
    "[{{ call.function.name }}{% for key, value in call.function.arguments.items() %} {{ key }}={{ value | tojson }}"
    "{% endfor %}]{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}<go>assistant:{% endif %}"
)
# Text and arguments must be strings, tools are never read, and a switch shows the reasoning.
STRINGS = (
    "{% for m in messages %}{{ '<go>' + m.role + ':' }}{% if thinking and m.reasoning_content %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{% if m.tool_calls is defined %}{% for call in m.tool_calls %}"
    "{{ m.content + '[' + call.function.name + call.function.arguments + ']' }}{% endfor %}{% else %}"
    "{{ '' + m.content }}{% endif %}<end>{% endfor %}{% if add_generation_prompt %}<go>assistant:{% endif %}"
)


def tokenizer_with(template):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<go>", "<end>", "<user>", "<assistant>", "<tool>"], special_tokens=True)
    tokenizer.add_tokens(
        [AddedToken(mark, normalized=True) for mark in ("<User>", "<Assistant>", "<think>", "</think>")]
    )
    tokenizer.chat_template = template
    return tokenizer


def chat(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def read(folder, template, messages):
    rows = write_rows(folder / "chats.jsonl", [{"messages": messages}])
    return corpus_of(rows, tokenizer=tokenizer_with(template))


def shown(corpus):
    """Each document, with «» around what counts in the loss."""
    decode = tokenizer_with(None).decode
    return [
        "".join(
            ("«{}»" if counts else "{}").format(decode([token for token, _ in run]))
            for counts, run in groupby(zip(*document, strict=True), lambda pair: pair[1] != -100)
        )
        for document in documents_of(corpus)
    ]
