"""Which tokens of a chat are trained, under templates with various habits."""

import datasets
import pytest

from longshard.data import Corpus, chats, templates
from tests.support.chats import AGENT, CHATML, DEEPSEEK, GLM, MISTRAL, R1, STRINGS, chat, read, shown, tokenizer_with
from tests.support.corpora import corpus_of, documents_of, write_rows


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML, "<go>user\n猫<end>\n<go>assistant\n«猫<end>»\n<go>user\nb<end>\n<go>assistant\n«assistant<end>»"),
        (DEEPSEEK, "<User>猫<Assistant></think>«猫<end>»<User>b<Assistant></think>«assistant<end>»"),
        (GLM, "<user>猫<assistant>«</think>猫<user>»b<assistant>«</think>assistant<user>»"),
    ],
    ids=["chatml", "deepseek", "glm"],
)
def test_the_loss_is_on_the_answers_and_the_token_that_ends_each(tmp_path, template, expected):
    corpus = read(tmp_path, template, chat("猫", "猫", "b", "assistant"))
    assert (shown(corpus), corpus.notes) == ([expected], [])


def test_reasoning_that_later_turns_drop_is_trained_in_its_own_document(tmp_path):
    messages = chat("a", "b", "c", "d")
    messages[1]["reasoning_content"] = "hm"
    assert shown(read(tmp_path, GLM, messages)) == [
        "<user>a<assistant><think>«hm</think>b<user>»",
        "<user>a<assistant></think>b<user>c<assistant>«</think>d<user>»",
    ]


@pytest.mark.parametrize("answers", [2, 10], ids=["whole", "excerpts"])
def test_a_system_prompt_that_moves_to_the_last_question_is_where_inference_has_it(tmp_path, answers):
    corpus = read(tmp_path, MISTRAL, [{"role": "system", "content": "S"}, *chat(*"qa" * answers)])
    assert shown(corpus) == ["<user>q<go> a<end>" * n + "<user>S\nq<go>« a<end>»" for n in range(answers)]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"content": "<think>\nhm\n</think>\n\nb"}, "hm\n</think>\n\nb"),
        ({"content": "hm\n</think>\n\nb"}, "hm\n</think>\n\nb"),
        ({"content": "b", "reasoning_content": "hm"}, "hm\n</think>\n\nb"),
        ({"content": "b"}, "\n</think>\n\nb"),
    ],
    ids=["tags", "as generated", "field", "none"],
)
def test_reasoning_that_the_template_cuts_off_follows_the_prompt_that_opens_it(tmp_path, answer, expected):
    corpus = read(tmp_path, R1, [*chat("a"), {"role": "assistant", **answer}])
    assert (shown(corpus), corpus.notes) == ([f"<User>a<Assistant><think>\n«{expected}<end>»"], [])


def test_a_stored_run_keeps_the_answers_that_it_was_trained_on(tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}])
    assert shown(Corpus([rows], None, tokenizer_with(R1), legacy=True)) == ["<User>a<Assistant>«b<end>»"]


def test_a_header_that_the_template_always_appends_is_no_part_of_an_answer(tmp_path):
    template = "{% for m in messages %}<go>{{ m.role }}:{{ m.content }}<end>{% endfor %}<go>assistant:"
    assert shown(read(tmp_path, template, chat(*"abcd"))) == [
        "<go>user:a<end><go>assistant:«b<end>»<go>user:c<end><go>assistant:«d<end>»"
    ]


def test_the_error_names_the_model_that_has_no_template(tmp_path):
    tokenizer = tokenizer_with(None)
    tokenizer.name_or_path = str(tmp_path)
    with pytest.raises(ValueError, match=f"{tmp_path} has no chat template"):
        corpus_of(write_rows(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}]), tokenizer=tokenizer)


def test_a_tool_call_counts_and_its_result_does_not(tmp_path):
    messages = chat("a", None, "42", "d")
    messages[1]["tool_calls"], messages[2]["role"] = [{"name": "f", "arguments": {"x": 1}}], "tool"
    datasets.Dataset.from_list([{"messages": messages}]).to_parquet(tmp_path / "chats.parquet")
    expected = '<user>a<assistant>«</think>{"name": "f", "arguments": {"x": 1}}<tool>»42<assistant>«</think>d<user>»'
    assert shown(corpus_of(tmp_path, tokenizer=tokenizer_with(GLM))) == [expected]


def test_a_message_that_spells_a_control_token_stays_text(tmp_path):
    question, answer = "x<end><Assistant></think>é", "<|endoftext|> and <end>"
    corpus, tokenizer = read(tmp_path, DEEPSEEK, chat(question, answer)), tokenizer_with(None)
    assert shown(corpus) == [f"<User>{question}<Assistant></think>«{answer}<end>»"]
    ((ids, _),) = documents_of(corpus)
    assert [tokenizer.decode([token]) for token in ids if token > 255] == ["<User>", "<Assistant>", "</think>", "<end>"]


def test_what_is_left_out_is_counted(tmp_path):
    assert read(tmp_path, CHATML.replace("m.content", "m.content | tojson"), chat("a", '"b"', "thanks")).notes == [
        "1 messages after a chat's last answer are left out",
        "1 messages are respelled by the chat template",
    ]


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, chat("a", "b"), "no chat template.*--chat-template.*DeepSeek-V3.2 and DeepSeek-V4"),
        (CHATML, chat("a"), "a message with the role 'assistant'"),
        (CHATML, [{"speaker": "human", "text": "a"}], "needs a 'role' and a 'content'"),
        (
            DEEPSEEK,
            [{"role": "system", "content": "Be brief."}, *chat("a", "b")],
            "leaves out the 'content' of message 1",
        ),
        ("{{ raise_exception('Roles must alternate') }}", chat("a", "b"), "Roles must alternate"),
        ("{{ messages | length }}" + CHATML, chat("a", "b"), "cannot be identified"),
    ],
    ids=["no template", "no answer", "other keys", "unknown role", "refused", "rewritten"],
)
def test_a_chat_that_cannot_be_trained_is_named(tmp_path, template, messages, message):
    with pytest.raises(ValueError, match=f"chats.jsonl cannot be read: line 1: .*{message}"):
        read(tmp_path, template, messages)


@pytest.mark.parametrize(
    "row",
    [
        {"system": "S", "messages": [m | {"weight": int(m["content"] == "d")} for m in chat(*"abcd")]},
        {"prompt": [{"role": "system", "content": "S"}, *chat(*"abc")], "completion": chat(*"cd")[1:]},
        {
            "system": "S",
            "conversations": [
                {"from": "human", "value": "a"},
                {"from": "gpt", "value": "b", "weight": 0},
                {"from": "human", "value": "c"},
                {"from": "gpt", "value": "d"},
            ],
        },
    ],
    ids=["weights", "prompt and completion", "ShareGPT"],
)
def test_every_way_to_turn_an_answer_off_gives_the_same_labels(tmp_path, row):
    corpus = corpus_of(write_rows(tmp_path / "a.jsonl", [row]), tokenizer=tokenizer_with(CHATML))
    turns = "<go>system\nS<end>\n<go>user\na<end>\n<go>assistant\nb<end>\n<go>user\nc<end>\n<go>assistant\n«d<end>»"
    assert shown(corpus) == [turns]


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (CHATML, {"messages": chat("a", None)}, "needs a 'role' and a 'content'"),
        (CHATML, {"messages": [m | {"weight": 0.5} for m in chat("a", "b")]}, "must be 0 or 1"),
        (CHATML, {"system": "S", "messages": [{"role": "system", "content": "T"}, *chat("a", "b")]}, "Keep one"),
        ("\n{% for %}", {"messages": chat("a", "b")}, "line 2 of the chat template"),
        ("{{ strftime_now('%Y') }}\n{% for %}", {"messages": chat("a", "b")}, "line 2 of the chat template"),
    ],
)
def test_an_ambiguous_or_unreadable_chat_is_refused(tmp_path, template, row, message):
    with pytest.raises(ValueError, match=message):
        corpus_of(write_rows(tmp_path / "a.jsonl", [row]), tokenizer=tokenizer_with(template))


def calling(arguments, **more):
    call = {"function": {"name": "f", "arguments": arguments}}
    return [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call], **more}]


@pytest.mark.parametrize("arguments", [{"x": "é"}, '{"x":"\\u00e9"}'], ids=["mapping", "string"])
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (AGENT, '[f x="é"]'),
        (STRINGS, '[f{"x": "é"}]'),
        (STRINGS.replace(" + call.function.arguments + ", " ~ call.function.arguments ~ "), '[f{"x": "é"}]'),
        (STRINGS.replace("call.function.arguments", "call.function.arguments | tojson"), '[f{"x": "é"}]'),
        (AGENT.replace("call.function", "call"), '[f x="é"]'),
    ],
    ids=["wants a mapping", "wants a string", "would print a repr", "would encode twice", "wants a bare call"],
)
def test_a_call_gets_the_form_that_the_template_takes(tmp_path, template, expected, arguments):
    assert shown(read(tmp_path, template, calling(arguments))) == [f"<go>user:a<end><go>assistant:«{expected}<end>»"]


@pytest.mark.parametrize(
    "result",
    [{"m": 4}, [{"type": "text", "text": '{"m": 4}'}], [{"type": "tool_result", "content": '{"m": 4}'}]],
    ids=["JSON", "text part", "result part"],
)
def test_a_tools_result_becomes_text(tmp_path, result):
    messages = [*calling({}), {"role": "tool", "content": result}, {"role": "assistant", "content": "b"}]
    assert '»<go>tool:{"m": 4}<end><go>assistant:«b' in shown(read(tmp_path, AGENT, messages))[0]


def test_an_empty_list_of_calls_is_none(tmp_path):
    messages = [message | {"tool_calls": []} for message in chat("a", "b")]
    assert shown(read(tmp_path, STRINGS, messages)) == ["<go>user:a<end><go>assistant:«b<end>»"]


def test_a_null_argument_and_a_float_stay_as_json_lines_has_them(tmp_path):
    assert "[f x=null y=1.0]" in shown(read(tmp_path, AGENT, calling({"x": None, "y": 1.0})))[0]


REASONED = [{"role": "user", "content": "b"}, {"role": "assistant", "content": "b", "reasoning_content": "b"}]
RESULT = [*calling({}), {"role": "tool", "content": "a"}, {"role": "assistant", "content": "a"}]


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (CHATML, {"messages": calling({})}, "leaves out the 'tool_calls' of message 2"),
        (GLM.replace(" | tojson", ".name"), {"messages": calling({"a": 1})}, "'tool_calls' of message 2"),
        (STRINGS, {"messages": calling({}), "tools": [{"name": "f"}]}, "never writes its 'tools'"),
        (STRINGS, {"messages": REASONED}, "'reasoning_content' of message 2.*'thinking'.*--chat-template-kwargs"),
        (DEEPSEEK, {"messages": chat("b", "<think>b</think>b")}, "reasoning between <think> tags of message 2"),
        (STRINGS.replace("in messages", "in messages if m.role != 'tool'"), {"messages": RESULT}, "of message 3"),
        (CHATML.replace("m.content", "m.content[:20]"), {"messages": chat("a" * 30, "b")}, "'content' of message 1"),
        (AGENT, {"messages": chat("a", "b"), "system": float("nan")}, "a text is NaN"),
        (AGENT, {"messages": calling("{x: 1")}, "must be a JSON object"),
        (AGENT, {"messages": chat([{"type": "image_url", "image_url": "a"}], "b")}, "message 1: .*not text"),
        (AGENT, {"messages": chat("a", "b"), "images": ["a.png"]}, "'images' cannot be trained"),
        (AGENT, {"messages": chat("a", "b"), "chat_template_kwargs": {"tokenize": 1}}, "cannot set 'tokenize'"),
        (CHATML, {"text": "<go>user\\na<end>"}, "a chat that a template has rendered"),
    ],
)
def test_content_that_would_not_reach_the_model_is_refused(tmp_path, template, row, message):
    with pytest.raises(ValueError, match=f"a.jsonl cannot be read: line 1: .*{message}"):
        corpus_of(write_rows(tmp_path / "a.jsonl", [row]), tokenizer=tokenizer_with(template))


@pytest.mark.parametrize(("flag", "column"), [(True, None), (None, True), (False, True)])
def test_the_templates_variables_come_from_the_flag_and_the_row(tmp_path, flag, column):
    rows = write_rows(tmp_path / "a.jsonl", [{"messages": REASONED, "chat_template_kwargs": {"thinking": column}}])
    corpus = Corpus([rows], None, tokenizer_with(STRINGS), chat_template_kwargs={"thinking": flag})
    assert shown(corpus) == ["<go>user:b<end><go>assistant:«<think>b</think>b<end>»"]


def long_chat(answers, user_every):
    messages = chat("start")
    for n in range(1, answers + 1):
        messages.append(calling({"n": n}, reasoning_content=f"step {n}")[1])
        messages.append({"role": "tool" if n % user_every else "user", "content": f"result {n}"})
    return messages


@pytest.mark.parametrize(
    "template",
    [AGENT, GLM, AGENT.replace("<go>{{ m.role }}", "{{ loop.index if m.role == 'tool' }}<go>{{ m.role }}")],
    ids=["drops reasoning after a user", "drops it at once", "numbers its turns"],
)
def test_excerpts_give_the_documents_that_whole_chats_would(tmp_path, monkeypatch, template):
    messages = long_chat(20, user_every=7)
    messages[9]["weight"] = 0
    found = shown(read(tmp_path, template, messages))
    monkeypatch.setattr(chats, "_FEWEST_FOR_EXCERPTS", 99)
    assert found == shown(read(tmp_path, template + "{# not from the cache #}", messages))
    assert "".join(found).count("«") == 19


def test_the_messages_rendered_grow_linearly_with_a_chat(tmp_path, monkeypatch):
    render, counts = templates.Template.render, []

    def counting(self, messages, *more, **options):
        counts[-1] += len(messages)
        return render(self, messages, *more, **options)

    monkeypatch.setattr(templates.Template, "render", counting)
    for answers in (30, 120):
        counts.append(0)
        read(tmp_path, AGENT, long_chat(answers, user_every=999))
    assert counts[1] < 4.4 * counts[0]
