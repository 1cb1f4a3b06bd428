"""A small tokenizer in the files of Kimi-K2's release."""

import base64
import json

MERGES = [b"it", b"'s", b"it's", b"tI", b"12", b"34", "a猫".encode()[:2]]
"""The tokens 256 to 262. They follow the bytes."""
MARKS = {263: "[BOS]", 264: "[EOS]", 265: "<|im_end|>", 266: "<|im_user|>", 267: "<|im_assistant|>", 290: "<think>"}
FILES = ("tiktoken.model", "tokenization_kimi.py", "tokenizer_config.json", "chat_template.jinja")


def save_kimi_tokenizer(folder):
    ranked = enumerate([bytes([byte]) for byte in range(256)] + MERGES)
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {n: {"content": mark, "special": mark != "<think>"} for n, mark in MARKS.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    contents = [
        "".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in ranked),
        "raise SystemExit('The remote code has run.')\n",
        json.dumps(config),
        "{% for m in messages %}<|im_{{ m.role }}|>{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_assistant|>{% endif %}",
    ]
    for name, content in zip(FILES, contents, strict=True):
        (folder / name).write_text(content)
    return folder
