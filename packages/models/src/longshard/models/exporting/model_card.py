"""An export's model card, and the source's licence. Neither replaces a file that the user wrote or edited."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import snapshot_download
from transformers import PreTrainedConfig

from longshard.storage import QuantizationCost, short_digest

from ..attention.indexer import has_added_indexers
from ..causal_lm import has_causal_lm
from ..configs.yarn import yarn_of
from ..registry import spec_of
from .config import BASE_CONFIG, is_multimodal_folder
from .sources import hub_name

_CARD, _SECOND_CARD = "README.md", "README.longshard.md"
_LICENCES = ("LICEN*", "licen*", "COPYING*", "NOTICE*", "Notice*", "USE_POLICY*")
_INHERITED = ("license", "language", "pipeline_tag", "extra_gated")
"""The prefixes of the header's keys that still hold after training. Others, such as benchmark results, do not."""
_HEADER = re.compile(r"\A\s*---\r?\n(.*?\n)??---[ \t]*(?:\r?\n|\Z)", re.DOTALL)
SOURCE_HEADING = "\n## The source model's card\n\n"
_SEAL = "\n<!-- longshard replaces this card only while it is unedited: "
_TRAINED_IN = {
    "base": "all weights but those of any indexers, with dense attention",
    "dense": "only the indexers, to imitate dense attention",
    "sparse": "the model and its indexers, with top-k attention",
    "frozen": "the model but not its indexers, with top-k attention",
}


def write_model_card(
    config: PreTrainedConfig,
    staging: Path,
    folder: Path,
    source: Path | None,
    *,
    stage: str | None = None,
    lora_rank: int | None = None,
    adapter: bool = False,
    cost: QuantizationCost | None = None,
) -> None:
    """Write a card that says what was trained and how to load it, followed by the source's card.

    The card names no local folder. If `README.md` is the user's, it is written as `README.longshard.md`.

    Args:
        config: The model's config.
        staging: Where to write.
        folder: The export's folder, to which the files in `staging` will move.
        source: The folder of the model that training began with.
        stage: The last stage, if it is known.
        lora_rank: The adapter's rank, if the model has one.
        adapter: Whether the export is that adapter, and not a model.
        cost: What quantizing the export has cost, if it is quantized.
    """
    base = hub_name(source) if source else None
    if source and base:
        with suppress(OSError):  # without a connection, the cache has what was loaded
            patterns = [_CARD, *_LICENCES]
            snapshot_download(base, revision=source.name, cache_dir=source.parents[2], allow_patterns=patterns)
    header, earlier = read_card(source / _CARD) if source else ({}, "")
    header |= {"tags": ["longshard"]} | ({"base_model": base} if base else {})
    facts = _facts(config, base, stage, lora_rank, adapter) + ([str(cost)] if cost else [])
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n",
        f"# {'A LoRA adapter for a' if adapter else 'A'} `{config.model_type}` model, trained with longshard\n",
        "".join(f"- {fact}\n" for fact in facts),
        _how_to_load(config, adapter, (staging / BASE_CONFIG).exists(), is_multimodal_folder(source)),
    ]
    text = "\n".join(sections) + (SOURCE_HEADING + earlier if earlier else "")
    if name := next((name for name in (_CARD, _SECOND_CARD) if _may_replace(folder / name)), None):
        (staging / name).write_bytes(_sealed(text).encode())
    for file in (file for pattern in _LICENCES for file in source.glob(pattern)) if source else ():
        if file.is_file():
            _keep_licence(file, staging, folder)


def _facts(
    config: PreTrainedConfig, base: str | None, stage: str | None, lora_rank: int | None, adapter: bool
) -> list[str]:
    sizes = spec_of(config).sizes(config)
    facts = [f"Training began with `{base}`."] if base else []
    if stage:
        facts.append(f"The last stage was `{stage}`, which trains {_TRAINED_IN[stage]}.")
    if lora_rank:
        merged = "" if adapter else ", which is merged into the weights"
        facts.append(f"Training used a LoRA adapter of rank {lora_rank}{merged}.")
    if sizes.topk:
        origin = "that `longshard convert` added" if has_added_indexers(config) else "of the model"
        keys = f"{sizes.topk:,} keys" + (f", in {sizes.unit}," if sizes.unit else "")
        facts.append(f"Attention is sparse: the indexers {origin} select the top {keys} for each query.")
    else:
        facts.append("Attention is dense.")
    through = f", through YaRN with a factor of {yarn[0]:g} from {yarn[1]:,}" if (yarn := yarn_of(config)) else ""
    return [*facts, f"The config allows {sizes.max_positions:,} positions{through}."]


def _how_to_load(config: PreTrainedConfig, adapter: bool, has_base_config: bool, is_multimodal: bool) -> str:
    needs_longshard = spec_of(config).stores_indexers_apart and has_added_indexers(config)
    if needs_longshard or not (is_multimodal or has_causal_lm(config)):
        load, imports = "from_pretrained", ["from longshard.models import from_pretrained"]
    else:
        auto = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
        load, imports = f"{auto}.from_pretrained", [f"from transformers import {auto}"]
    names, code = "`FOLDER` is this folder, or its name on the hub.", [f'model = {load}("FOLDER")']
    if adapter:
        names += " `BASE` is the model that training began with."
        imports.append("from peft import PeftModel")
        code = [f'base = {load}("BASE")', 'model = PeftModel.from_pretrained(base, "FOLDER")']
    if has_base_config:
        imports.append("from transformers import AutoConfig")
        code[:1] = [
            f'config = AutoConfig.from_pretrained("FOLDER", subfolder="{BASE_CONFIG}")',
            f'base = {load}("BASE", config=config)',
        ]
    text = "\n".join(["## Loading", "", names, "", "```python", *sorted(imports), "", *code, "```", ""])
    if needs_longshard:
        is_servable = spec_of(config).sizes(config).unit
        remedy = " For a folder that they run sparsely, see `longshard export --serving`." if is_servable else ""
        return (
            f"{text}\n**Other programs run this model with dense attention.** transformers, vLLM, SGLang and mlx-lm "
            "load it without an error, but do not read the subfolder `indexer/` that holds a converted model's "
            f"indexers. Past {config.index_topk:,} tokens, their results differ from those of top-k attention."
            f"{remedy}\n"
        )
    if has_added_indexers(config) and config.model_type == "deepseek_v32":
        return f"{text}\nIn vLLM, pass `--tokenizer-mode hf`, or it uses DeepSeek-V3.2's chat format for this type.\n"
    return text


def read_card(file: Path) -> tuple[dict[str, Any], str]:
    """Return what a card passes on: some of its header, and its text without the part that an export has added."""
    text = _read(file).removeprefix("\ufeff")
    header: object = None
    if match := _HEADER.match(text):
        with suppress(yaml.YAMLError, ValueError):
            header = yaml.safe_load(match[1] or "{}")
    if not (match and isinstance(header, dict)):
        return {}, text.strip() and f"{text.strip()}\n"
    inherited = {key: value for key, value in header.items() if str(key).startswith(_INHERITED)}
    body = _unsealed(text).partition(SOURCE_HEADING)[2] if _is_unedited(text) else _unsealed(text[match.end() :])
    return inherited, body.strip() and f"{body.strip()}\n"


def _keep_licence(file: Path, staging: Path, folder: Path) -> None:
    """Copy a licence file. If the export's folder has another under its name, it goes beside that."""
    for name in (file.name, f"{file.name}.source"):
        if not os.path.lexists(folder / name):
            shutil.copyfile(file, staging / name)
            return
        if _read(folder / name) == _read(file):
            return


def _may_replace(file: Path) -> bool:
    return not os.path.lexists(file) or (not file.is_symlink() and _is_unedited(_read(file)))


def _read(file: Path) -> str:
    """Read a regular file. A card is not worth losing an export for, so anything else counts as empty."""
    with suppress(OSError):
        if file.is_file():
            return file.read_bytes().decode(errors="replace")
    return ""


def _is_unedited(card: str) -> bool:
    return card == _sealed(_unsealed(card))


def _sealed(text: str) -> str:
    return f"{text}{_SEAL}{short_digest(text.encode())} -->\n"


def _unsealed(card: str) -> str:
    return re.sub(f"{re.escape(_SEAL)}[0-9a-f]+ -->\n", "", card)
