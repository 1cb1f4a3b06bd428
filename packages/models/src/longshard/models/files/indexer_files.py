"""The subfolder in which a grouped-query model keeps its indexers. The folder around it stays a plain dense model.

`indexer/config.json` holds the format's version and the settings, and `indexer/model.safetensors` the weights, under
the parameters' full names. In memory the settings are attributes of the model's config, named as DeepSeek's are.
"""

import json
from pathlib import Path

from transformers import PreTrainedConfig

from longshard.dtensor import UserError
from longshard.storage import model_files

from ..attention.indexer import has_added_indexers
from ..transformers_private import optional_hub_file

SETTINGS, WEIGHTS = model_files.INDEXER_SETTINGS, model_files.INDEXER_WEIGHTS

_NAMES = ("index_topk", "index_n_heads", "index_head_dim")
_FORMATS = {1: _NAMES, 2: (*_NAMES, "index_block_size", "index_local_blocks"), 3: (*_NAMES, "index_pool_size")}
"""The settings of each format. A format also fixes the indexer's formula."""
_SELECTED = {1: "tokens", 2: "blocks", 3: "pools"}


def read_settings(name: str | Path, config: PreTrainedConfig) -> None:
    """Put the settings of a model's added indexers on its config. A model without the subfolder has none.

    Args:
        name: The model's folder, its `config.json`, or its name on the hub.
        config: The model's config, which is changed in place.

    Raises:
        UserError: If the settings are missing beside the weights, damaged or of a later format, or if
            the model's own `config.json` contradicts them.
    """
    if (file := _find_settings(name)) is None:
        if hasattr(config, "index_topk") and not all(hasattr(config, key) for key in (*_NAMES, "added_indexers")):
            raise UserError(
                f"index_topk in config.json gives {name} no indexers. Delete it, and run longshard convert."
            )
        return
    try:
        settings = json.loads(file.read_bytes())
        version = settings["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged: it must be a JSON object with a format.") from error
    if version not in list(_FORMATS):
        raise UserError(f"{file} has format {version}, and this release reads formats 1 to 3. Upgrade longshard.")
    names = _FORMATS[version]
    if stray := next((key for key in _FORMATS[2] + _FORMATS[3] if key not in names and hasattr(config, key)), None):
        raise UserError(f"The indexers of {name} select {_SELECTED[version]}. Delete {stray} from its config.json.")
    for key in names:
        if type(settings.get(key)) is not int or settings[key] < 1:
            raise UserError(f"In {file}, {key} must be a positive integer, not {settings.get(key)!r}.")
        if getattr(config, key, settings[key]) != settings[key]:
            raise UserError(f"The {key} in config.json would be ignored. Delete it there, and set it in {file}.")
    config.update({key: settings[key] for key in names} | {"added_indexers": True})


def move_settings(config: PreTrainedConfig, folder: Path) -> None:
    """Take the indexers' settings, if any, off a grouped-query model's `config`, and write them under `folder`."""
    if has_added_indexers(config):
        version = max(number for number, names in _FORMATS.items() if hasattr(config, names[-1]))
        settings = {"format": version} | {key: vars(config).pop(key) for key in _FORMATS[version]}
        del config.added_indexers
        (folder / SETTINGS).parent.mkdir(exist_ok=True)
        (folder / SETTINGS).write_text(json.dumps(settings, indent=2) + "\n")


def _find_settings(name: str | Path) -> Path | None:
    path = Path(name)
    if not path.exists():
        return optional_hub_file(str(name), SETTINGS)
    folder = path if path.is_dir() else path.parent
    if (folder / SETTINGS).exists():
        return folder / SETTINGS
    if (folder / WEIGHTS).exists():
        raise UserError(f"{folder} has {WEIGHTS} but lacks {SETTINGS}. Copy the whole folder.")
    return None
