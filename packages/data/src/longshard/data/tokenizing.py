"""Read the tokenizer and the template's variables that the flags name, and check that they suit the model."""

import json
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils.hub import has_file

from .byte_level import byte_tokenizer
from .errors import DataError
from .kimi import KimiTokenizer, is_kimi


def read_tokenizer(name: str) -> PreTrainedTokenizerBase:
    """Return the tokenizer of a folder or a hub name, or of `bytes`. Raises `DataError` if there is none."""
    if name == "bytes":
        return byte_tokenizer()
    advice = f"{name} has no tokenizer that can be read. Name one with --tokenizer: a folder, a hub name or 'bytes'."
    try:
        kind = KimiTokenizer if is_kimi(get_tokenizer_config(name)) else AutoTokenizer
        tokenizer: PreTrainedTokenizerBase = kind.from_pretrained(name, trust_remote_code=False)
    except (ValueError, OSError) as error:
        raise DataError(f"{advice}\n{error}") from error
    # Without its files, a tokenizer may load all the same, and turn every text into nothing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise DataError(advice)
    return tokenizer


def check_extends(tokenizer: PreTrainedTokenizerBase, name: str, model: str) -> None:
    """Refuse a tokenizer that gives other ids than the model's own, if the model has one."""
    try:
        own = read_tokenizer(model).get_vocab()
    except DataError as error:
        # Another folder may hold the model's tokenizer in a form that can be read. The bytes never do.
        if name == "bytes" and has_file(model, "tokenizer_config.json"):
            raise DataError(
                f"--tokenizer bytes would replace the model's own in the export. That one cannot be read "
                f"({error.__cause__ or 'it has no tokens'}). Name a folder that holds it as a tokenizer.json, or if it "
                "is wrong, delete its files."
            ) from error
        return
    given = tokenizer.get_vocab()
    if changed := sorted((token for token in own if given.get(token) != own[token]), key=own.__getitem__):
        raise DataError(
            f"--tokenizer {name} does not extend the model's own: {len(changed):,} tokens, such as {changed[0]!r}, "
            "are missing or have other ids. Leave the flag out, or if the model's tokenizer is wrong, delete its files."
        )


def template_variables(given: str | None, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """Parse `--chat-template-kwargs`. Raises `DataError` for a name that the template does not read."""
    try:
        variables = dict(**json.loads(given or "{}"))
    except (ValueError, TypeError) as error:
        raise DataError(
            f'--chat-template-kwargs must be a JSON object such as {{"thinking": true}}, not {given}.'
        ) from error
    if unread := [name for name in variables if name not in str(tokenizer.chat_template)]:
        raise DataError(f"--chat-template-kwargs sets {unread[0]!r}, which the chat template does not read.")
    return variables
