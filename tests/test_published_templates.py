"""The published chat templates of the supported models, in the copies that TRL ships."""

import datetime
import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest

from longshard.data import Corpus, byte_tokenizer
from tests.support.chats import chat
from tests.support.corpora import documents_of, write_rows
from tests.support.datasets_cache import own_datasets_cache  # noqa: F401

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
SUPPORTED = r"(deepseek|glm|llama|mistral|smollm2|tinyllama|qwen2|qwen3(?!_\d))(?!.*(training|_vl))"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if re.match(SUPPORTED, file.stem))
REASONING = r"deepseek_r1|deepseekv3(_v[256])?$|deepseekv4|glm|mistral_(large|medium)|qwen3(_v2|_thinking.*)?$"
DATE = datetime.date(2024, 7, 1)


def answers_and_prompts(folder, name, messages, **variables):
    """Each trained answer, with the text before it and the prompt that transformers renders for it on `DATE`."""
    template, tokenizer = (FOLDER / f"{name}.jinja").read_text(), byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(re.findall(r"<\|\w+\|>|<.end\Sof\Ssentence.>|\[/?INST\]", template), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = template
    rows = write_rows(folder / "chats.jsonl", [{"messages": messages}])
    corpus, found = Corpus([rows], None, tokenizer, chat_template_kwargs=variables, date=DATE), []
    for ids, labels in documents_of(corpus):
        before = ""
        for trained, run in groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != -100):
            text = tokenizer.decode([token for token, _ in run])
            found += [(text, before)] if trained else []
            before += text
    tokenizer.chat_template = re.sub(r'strftime_now\((".*?")\)', lambda call: DATE.strftime(call[1]), template)
    prompts = [
        tokenizer.apply_chat_template(messages[:n], add_generation_prompt=True, tokenize=False, **variables)
        for n, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
    return [(*pair, prompt) for pair, prompt in zip(found, prompts, strict=True)]


@pytest.mark.parametrize("name", NAMES)
def test_each_answer_follows_its_prompt_and_ends_with_one_token(tmp_path, name):
    system = [] if name == "mistral_v3" else [{"role": "system", "content": "Be brief."}]  # it has no such role
    variables = {"enable_thinking": False} if name in ("glm4_7", "glm5") else {}
    for answer, before, prompt in answers_and_prompts(
        tmp_path, name, system + chat("a", "Low.", "b", "Low."), **variables
    ):
        assert before == prompt
        assert re.fullmatch(r"\s*((<think>)?\s*</think>\s*)?Low\.<[^<>]+>", answer)


@pytest.mark.parametrize("name", [name for name in NAMES if re.match(REASONING, name)])
def test_reasoning_is_trained_behind_the_prompt_that_asks_for_it(tmp_path, name):
    messages = chat("a", "High.", "b", "High.")
    for answer in messages[1::2]:
        answer["reasoning_content"] = "Full moon."
    variables = {"thinking": True} if name in ("deepseekv3_v5", "deepseekv3_v6") else {}
    for answer, before, prompt in answers_and_prompts(tmp_path, name, messages, **variables):
        assert before == prompt
        assert re.search(
            r"(<think>|\[THINK\])\s*Full moon\.\s*(</think>|\[/THINK\])\s*High\.<[^<>]+>$", before + answer
        )
