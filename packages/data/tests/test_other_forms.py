"""Less usual spellings of rows, files and templates give what the usual ones do, or are refused."""

import json

import datasets
import pyarrow
import pyarrow.feather
import pytest

from longshard.data import find_sources
from tests.support.chats import AGENT, STRINGS, chat, read, shown, tokenizer_with
from tests.support.corpora import corpus_of, write_rows

CALL = {"name": "f", "arguments": {"x": 1}}
ASKED, ANSWERED = chat("a", "b")
CALLING = {"role": "assistant", "tool_calls": [CALL]}
AGENTIC = [ASKED, CALLING, {"role": "tool", "content": "r"}, ANSWERED | {"reasoning": "why"}]


def documents(path, template=AGENT):
    return shown(corpus_of(path, tokenizer=tokenizer_with(template)))


def parts(*given):
    return {"role": "assistant", "content": list(given)}


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        (AGENT, AGENT.replace("m.reasoning_content", "m.reasoning")),
        (STRINGS, STRINGS.replace("m.tool_calls is defined", "tools and m.tool_calls is defined")),
        (AGENT, AGENT.replace("call.function.name", "call.id[10:-2]")),
        (
            AGENT,
            AGENT.replace("{{ m.content }}", "{{ m.content if m.role != 'tool' }}").replace(
                "{{ m.role }}", "{{ 'tool' if m.role == 'observation' else m.role }}"
            ),
        ),
    ],
    ids=["reasoning", "calls only beside tools", "the name in the id", "observation"],
)
def test_a_template_gets_its_own_spelling(tmp_path, usual, other):
    messages = [ASKED, CALLING | {"tool_calls": [CALL | {"id": "functions.f:0"}]}, *AGENTIC[2:]]
    row = {"messages": messages, "tools": [{"name": "f"}], "chat_template_kwargs": {"thinking": True}}
    rows = write_rows(tmp_path / "a.jsonl", [row])
    assert documents(rows, "{{ tools | tojson }}" + other) == documents(rows, "{{ tools | tojson }}" + usual)


@pytest.mark.parametrize(
    "messages",
    [
        [
            {"from": "prompter", "content": "a"},
            {"from": "function-call", "value": json.dumps(CALL)},
            {"from": "function-response", "value": "r"},
            {"role": "AI", "value": "b", "reasoning": "why", "reasoning_details": [{"text": "why"}]},
        ],
        [
            *AGENTIC[:3],
            parts({"type": "thinking", "text": "", "thinking": "why"}, {"type": "text", "text": "b", "thinking": ""}),
        ],
        [
            ASKED | {"function_call": None},
            {"role": "assistant", "function_call": {"name": "f", "arguments": {"x": 1, "y": None}}},
            *AGENTIC[2:],
        ],
        [
            ASKED | {"content": [{"type": "text", "text": "a", "input": None}]},
            parts({"type": "tool_use", "text": None, "name": "f", "input": {"x": 1, "y": None}}),
            *AGENTIC[2:],
        ],
    ],
    ids=["other names", "parts padded with empty text", "a padded older call", "a padded part"],
)
def test_other_spellings_of_a_chat_give_the_same_tokens(tmp_path, messages):
    assert shown(read(tmp_path, AGENT, messages)) == shown(read(tmp_path, AGENT, AGENTIC))


@pytest.mark.parametrize("switch", [{"masked": True}, {"trainable": False}, {"loss_weight": 0.0}])
def test_other_switches_turn_an_answer_off(tmp_path, switch):
    assert shown(read(tmp_path, AGENT, [ASKED, ANSWERED | switch, ASKED, ANSWERED]))[0].count("«") == 1


def test_tools_are_gathered_from_the_row_and_its_messages(tmp_path):
    schema = {"type": "object"}
    messages = [ASKED | {"functions": json.dumps([{"name": "f"}, {"name": "g", "inputSchema": schema}])}, ANSWERED]
    (text,) = documents(write_rows(tmp_path / "a.jsonl", [{"messages": messages, "tools": [{"name": "f"}]}]))
    assert text.startswith(json.dumps({"name": "f"}) + json.dumps({"name": "g", "parameters": schema}) + "<go>")


@pytest.mark.parametrize("field", ["thought", "reasoning_details", "function_calls"])
def test_reasoning_or_calls_in_a_field_that_nothing_reads_are_refused(tmp_path, field):
    with pytest.raises(ValueError, match=f"leaves out the '{field}' of message 2"):
        read(tmp_path, AGENT, [ASKED, ANSWERED | {field: "x"}])


def test_text_that_is_valid_json_survives_arrows_json_type(tmp_path):
    texts = ['{"a":1}', "1.50", '{\n "a": "x/y"\n}', "[1,2]", [{"type": "text", "text": "c"}]]
    chats = [chat("a", text) for text in texts]
    chats += [[*chat("a", "b"), {"role": "tool", "content": result}, ANSWERED] for result in ({"a": "b c"}, texts[2])]
    rows = write_rows(tmp_path / "a.jsonl", [{"messages": messages} for messages in chats])
    loaded = datasets.Dataset.from_json(str(rows))
    assert isinstance(loaded.features["messages"].feature["content"], datasets.Json)
    loaded.to_parquet(tmp_path / "a.parquet")
    assert documents(tmp_path / "a.parquet") == documents(rows)


def test_messages_that_to_csv_has_printed_are_refused(tmp_path):
    datasets.Dataset.from_list([{"prompt": [ASKED], "completion": [ANSWERED]}]).to_csv(tmp_path / "a.csv")
    with pytest.raises(ValueError, match="row 1: it has messages as Python prints them"):
        documents(tmp_path / "a.csv")


def test_feather_and_a_numbered_csv_are_rows(tmp_path):
    for name in ("a.arrow", "b.feather"):
        pyarrow.feather.write_feather(pyarrow.table({"text": [name]}), tmp_path / name)
    (tmp_path / "c.csv.00").write_text("text\nc\n")
    assert documents(tmp_path) == [f"«{text}<|endoftext|>»" for text in ("a.arrow", "b.feather", "c")]


@pytest.mark.parametrize("name", ["part-00000", "rows.txt"])
def test_json_lines_under_another_name_are_refused(tmp_path, name):
    with pytest.raises(ValueError, match="it holds JSON Lines"):
        documents(write_rows(tmp_path / name, [{"text": "a"}]))


@pytest.mark.parametrize("content", ['text\tid\n"a\t1"\n', 'id\ttext\n1\t"a\n2"\tb\n'])
def test_stray_quotes_in_different_columns_of_a_tsv_are_refused(tmp_path, content):
    (tmp_path / "a.tsv").write_text(content)
    with pytest.raises(ValueError, match=r'a quote \("\) in line 2'):
        documents(tmp_path / "a.tsv")


@pytest.mark.parametrize("names", [("train/a.md", "test/a.md"), ("train.md", "valid.text")])
def test_prose_has_splits_if_all_of_it_is_in_one(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for name, held_out in zip(names, (False, True), strict=True):
        assert find_sources([str(tmp_path)], held_out=held_out).sources == [tmp_path / name]


def test_a_data_set_may_be_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert str(find_sources(["hf:~/rows::train"])) == f"hf:{tmp_path}/rows::train"


def test_a_data_set_without_a_name_is_refused():
    with pytest.raises(ValueError, match="names no data set"):
        find_sources(["hf:"])
