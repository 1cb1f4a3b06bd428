"""Random chats give the same tokens and labels in every dialect and every file format."""

import csv
import gzip
import json
import random

import datasets
import pyarrow
import pyarrow.json
import pyarrow.parquet
import pytest

from tests.support.chats import AGENT, chat, shown, tokenizer_with
from tests.support.corpora import corpus_of, write_rows

# One order of keys for all tools, since an Arrow struct has only one.
TOOLS = {"tide": ("port", "days"), "moon": ("days", "where"), "time": ()}
WORDS = ["a", "猫", 'say "b"', "two\nlines", "<end>", "é,\t.", "42", "[1]", "null"]


def random_chat(generator):
    """Tools' names, a system prompt, and turns of a kind, a text, reasoning, calls and whether it is trained."""

    def text():
        return " ".join(generator.choices(WORDS, k=generator.randint(1, 2)))

    def call():
        name = generator.choice(names)
        values = {"port": text(), "days": generator.choice([1, 2.5]), "where": {generator.choice("xy"): [text()]}}
        return {"name": name, "arguments": {key: values[key] for key in TOOLS[name] if generator.random() < 0.8}}

    def answer(said, calls):
        return ("assistant", said, generator.choice(["", text()]), calls, generator.random() < 0.8)

    names, turns = generator.sample(sorted(TOOLS), generator.randint(1, 3)), []
    for _ in range(generator.randint(1, 2)):
        turns.append(("user", text(), "", [], True))
        for _ in range(generator.randint(0, 2)):
            turns.append(answer("", calls := [call() for _ in range(generator.randint(1, 2))]))
            turns += [("tool", text(), "", [], True) for _ in calls]
        turns.append(answer(text(), []))
    return names, generator.choice(["", text()]), [*turns[:-1], (*turns[-1][:-1], True)]


def schema(name, key="parameters"):
    return {"name": name, key: {"type": "object", "properties": {arg: {"type": "string"} for arg in TOOLS[name]}}}


def filled(**fields):
    return {key: value for key, value in fields.items() if value not in ("", [], None)}


def hugging_face(names, system, turns):
    messages = [{"role": "system", "content": system}] if system else []
    for role, text, thought, calls, trained in turns:
        more = filled(reasoning_content=thought, tool_calls=[{"type": "function", "function": call} for call in calls])
        messages.append({"role": role, "content": text} | more | ({} if trained else {"weight": 0}))
    return {"messages": messages, "tools": [{"type": "function", "function": schema(name)} for name in names]}


def openai(names, system, turns):
    messages = [{"role": "developer", "content": system}] if system else []
    for role, text, thought, calls, trained in turns:
        spelled = [{"id": "1", "function": call | {"arguments": json.dumps(call["arguments"])}} for call in calls]
        more = filled(function_call=spelled[0]["function"]) if len(calls) == 1 else filled(tool_calls=spelled)
        role_name = "function" if role == "tool" else role
        messages.append(
            {"role": role_name, "content": text or None, "train": trained} | filled(reasoning=thought) | more
        )
    return {"messages": messages, "functions": list(map(schema, names))}


def anthropic(names, system, turns):
    messages = []
    for role, text, thought, calls, trained in turns:
        parts = [{"type": "thinking", "thinking": thought}] if thought else []
        parts += [{"type": "text", "text": half} for half in (text[:1], text[1:]) if half]
        parts += [{"type": "tool_use", "name": call["name"], "input": call["arguments"]} for call in calls]
        parts = [{"type": "tool_result", "content": parts}] if role == "tool" else parts
        messages.append({"role": "user" if role == "tool" else role, "content": parts, "loss": trained})
    return {"system": system, "messages": messages, "tools": [schema(name, "input_schema") for name in names]}


def share_gpt(names, system, turns):
    messages = []
    for role, text, thought, calls, trained in turns:
        speaker = "function_call" if calls else {"user": "human", "assistant": "gpt", "tool": "observation"}[role]
        value = (thought and f"<think>\n{thought}\n</think>\n\n") + (
            text or json.dumps(calls if calls[1:] else calls[0])
        )
        messages.append({"from": speaker, "value": value, "weight": int(trained)})
    return {"conversations": messages, "system": system, "tools": json.dumps(list(map(schema, names)))}


def as_strings(rows):
    return [{key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()} for row in rows]


def structs(rows):
    """Arrow's own inference, which pads every struct. The first row fixes the order of the keys."""
    first = ("assistant", "", "", [{"name": "", "arguments": {"port": "", "days": 1, "where": {}}}], True)
    examples = [dialect(list(TOOLS), "", [first]) for dialect in DIALECTS]
    example = next(row for row in examples if row.keys() == rows[0].keys())
    return pyarrow.Table.from_pylist([example, *rows])[1:]


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], dialect="excel" if path.suffix == ".csv" else "excel-tab")
        writer.writeheader()
        writer.writerows(as_strings(rows))


def through_datasets(path, rows):
    """Fields of mixed shapes get Arrow's JSON type."""
    loaded = datasets.Dataset.from_json(str(write_rows(path.with_name("given.jsonl"), rows)))
    loaded.to_parquet(path) if path.suffix else loaded.save_to_disk(path)


DIALECTS = [hugging_face, openai, anthropic, share_gpt]
FORMATS = {
    "lines.jsonl": write_rows,
    "array.json.gz": lambda path, rows: path.write_bytes(gzip.compress(json.dumps(rows).encode())),
    "strings.csv": write_csv,
    "strings.tsv": write_csv,
    "strings.parquet": lambda path, rows: datasets.Dataset.from_list(as_strings(rows)).to_parquet(path),
    "structs.parquet": lambda path, rows: pyarrow.parquet.write_table(structs(rows), path),
    "structs": lambda path, rows: datasets.Dataset(structs(rows)).save_to_disk(path),
    "json-type.parquet": through_datasets,
    "json-type": through_datasets,
}


@pytest.fixture(scope="module")
def chats():
    generator = random.Random(0)
    return [random_chat(generator) for _ in range(12)]


@pytest.fixture(scope="module")
def expected(chats, tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("expected") / "a.jsonl", [hugging_face(*drawn) for drawn in chats])
    documents = shown(corpus_of(rows, tokenizer=tokenizer_with(AGENT)))
    answers = [
        (thought and f"<think>{thought}</think>") + text + "".join(map(spelled_call, calls)) + "<end>"
        for *_, turns in chats
        for role, text, thought, calls, trained in turns
        if role == "assistant" and trained
    ]
    assert [piece.partition("»")[0] for piece in "".join(documents).split("«")[1:]] == answers
    return documents


def spelled_call(call):
    pairs = (f" {key}={json.dumps(value, ensure_ascii=False)}" for key, value in call["arguments"].items())
    return f"[{call['name']}{''.join(pairs)}]"


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_in_every_format_gives_the_same_tokens(tmp_path, chats, expected, dialect, name):
    FORMATS[name](tmp_path / name, [dialect(*drawn) for drawn in chats])
    assert shown(corpus_of(tmp_path / name, tokenizer=tokenizer_with(AGENT))) == expected


def test_json_lines_that_were_written_from_a_table_lose_its_padding(tmp_path):
    calls = [{"name": "tide", "arguments": {"port": "Brest"}}, {"name": "moon", "arguments": {"days": 1}}]
    rows = [
        hugging_face([c["name"]], "", [("user", "a", "", [], True), ("assistant", "", "", [c], True)]) for c in calls
    ]
    plain, padded = write_rows(tmp_path / "a.jsonl", rows), write_rows(tmp_path / "b.jsonl", structs(rows).to_pylist())
    assert '"port": null' in padded.read_text()
    assert len({tuple(shown(corpus_of(path, tokenizer=tokenizer_with(AGENT)))) for path in (plain, padded)}) == 1


def test_a_date_that_arrow_has_parsed_is_refused(tmp_path):
    turns = [("user", "a", "", [], True), ("assistant", "", "", [{"name": "f", "arguments": {"on": "2020-01-01"}}], 1)]
    table = pyarrow.json.read_json(write_rows(tmp_path / "a.jsonl", [hugging_face([], "", turns)]))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="row 1: message 2: 'arguments' holds what JSON cannot"):
        corpus_of(tmp_path / "a.parquet", tokenizer=tokenizer_with(AGENT))


@pytest.mark.parametrize(
    "row",
    [
        {"Instruction": "c", "Input": "d", "Output": "e", "history": [["a", "b"]]},
        {"prompt": json.dumps(chat("a")), "completion": json.dumps(chat("a", "b", "c\nd", "e")[1:])},
        {"conversation": {"role": ["user", "assistant"] * 2, "content": ["a", "b", "c\nd", "e"]}},
        {"text": "", "messages": list(map(json.dumps, chat("a", "b", "c\nd", "e")))},
    ],
    ids=["Alpaca", "prompt and completion as strings", "a list for each field", "a string for each message"],
)
def test_dialects_without_tools_give_the_same_tokens(tmp_path, row):
    corpus = corpus_of(write_rows(tmp_path / "a.jsonl", [row]), tokenizer=tokenizer_with(AGENT))
    assert shown(corpus) == ["<go>user:a<end><go>assistant:«b<end>»<go>user:c\nd<end><go>assistant:«e<end>»"]
