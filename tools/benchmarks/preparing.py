"""What it costs to prepare data, and how full its sequences are."""

import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import datasets
import numpy as np
from transformers import PreTrainedTokenizerBase

from longshard.data import Corpus, WholeSequences, builtin_sources, byte_tokenizer

from .measure import check

_TEMPLATE = (
    "{% for m in messages %}<go>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<go>assistant\n{% endif %}"
)
_BATCH = 2**14


def data(rows: int = 10**6) -> None:
    """Measure the CPU time of tokenizing long chats and short rows, and how well whole documents fill sequences."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    datasets.disable_progress_bars()
    sources = [Path(str(source)).read_text() for source in builtin_sources()]
    tokenizer = byte_tokenizer().train_new_from_iterator(sources, 16384, show_progress=False)
    tokenizer.add_tokens(["<go>", "<end>"], special_tokens=True)
    tokenizer.chat_template = _TEMPLATE
    with tempfile.TemporaryDirectory() as folder:
        datasets.config.HF_DATASETS_CACHE = folder
        _chats(Path(folder), tokenizer)
        _short_rows(Path(folder), tokenizer, [line for text in sources for line in text.splitlines()], rows)
        _packing(Path(folder), tokenizer)


def _seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def _write(path: Path, rows: Iterable[object]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _chats(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    def chat(turns: int, name: int) -> dict[str, object]:
        messages: list[object] = [{"role": "user", "content": f"Survey coast {name}."}]
        for turn in range(turns):
            call = {"function": {"name": "tide", "arguments": {"port": turn}}}
            messages.append({"role": "assistant", "reasoning_content": f"Port {turn} is next.", "tool_calls": [call]})
            messages.append({"role": "tool", "content": f"The water stands at {turn} centimetres."})
        return {"messages": messages}

    def seconds(turns: int, count: int) -> float:
        file = _write(folder / "chats.jsonl", (chat(turns, name) for name in range(count)))
        return _seconds(partial(Corpus, [file], None, tokenizer)) / count

    seconds(2, 1)  # compiles the template
    # Both cases have the same number of turns in all, so that the cost of opening the cache counts alike.
    short, long = seconds(100, 100), seconds(1000, 10)
    print(f"A chat of 100 tool turns: {short:.3f} s. Of 1,000: {long:.2f} s, {long / short:.1f} times that")


def _short_rows(folder: Path, tokenizer: PreTrainedTokenizerBase, lines: list[str], rows: int) -> None:
    lines = [line.strip() for line in lines if line.strip()]
    texts = [lines[number % len(lines)] for number in range(rows)]
    file, batches = _write(folder / "short.jsonl", ({"text": text} for text in texts)), range(0, rows, _BATCH)
    backend, counts = tokenizer.backend_tokenizer, list[int]()
    ours = _seconds(lambda: counts.append(int(Corpus([file], None, tokenizer).lengths.sum())))
    wrapped = _seconds(lambda: [len(tokenizer(texts[start : start + _BATCH])) for start in batches])
    bare = _seconds(
        lambda: counts.extend(sum(map(len, backend.encode_batch(texts[start : start + _BATCH]))) for start in batches)
    )
    print(f"{rows:,} rows of {counts[0] / rows:.0f} tokens: {ours:.1f} s")
    print(f"That is {ours / wrapped:.2f} of transformers' tokenizer, and {ours / bare:.2f} of its Rust backend alone")
    check("apart from each row's end token, the counts of tokens differ by", abs(counts[0] - rows - sum(counts[1:])), 0)


def _packing(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    random = np.random.RandomState(0)
    mixes = {"Uniform": random.randint(1, 1025, 4000), "Log-normal": random.lognormal(5.5, 1.2, 4000).astype(int) + 1}
    cases = {"The standard library": Corpus(builtin_sources(), None, tokenizer)}
    for name, sizes in mixes.items():
        file = _write(folder / "ids.jsonl", ({"input_ids": list(range(size))} for size in sizes))
        cases[name] = Corpus([file], None, tokenizer)
    for name, corpus in cases.items():
        for length in (1024, 8192):
            sequences = WholeSequences(corpus, length, seed=0)
            print(f"{name}, --seq-len {length}: {corpus.lengths.sum() / (sequences.per_epoch * length):.1%} full")
            pieces = len(sequences.batch(range(sequences.per_epoch))["cu_seq_lens_q"]) - 1
            check("the number of needless cuts is", pieces - int((-(-corpus.lengths // length)).sum()), 0)
