"""The names of the files in a model's folder."""

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
INDEXER_SETTINGS, INDEXER_WEIGHTS = "indexer/config.json", "indexer/model.safetensors"
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
    *("merges.txt", "tekken.json", "tokenizer.model", "tokenizer.model.v[0-9]", "tiktoken.model", *CHAT_TEMPLATES),
)
"""Patterns for the files that loaders take for a tokenizer's, relative to its folder."""
