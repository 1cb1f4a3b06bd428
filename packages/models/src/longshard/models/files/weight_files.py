"""The weights of a local or a hub model, and which of them belong to parts that longshard does not build."""

import math
import re
from pathlib import Path

from huggingface_hub import snapshot_download

from longshard.dtensor import UserError
from longshard.storage import TensorFiles

from ..multimodal import TEXT_CONFIG
from ..registry import find_spec, find_text_spec
from ..spec import is_indexer

_COPY = re.compile(r"\.\d+\.(?:(embed_tokens|emb\.tok_emb)|(?:shared_head\.)?head)\.weight$")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


class WeightFiles(TensorFiles):
    """A model's stored tensors. `name` is a folder, or a hub name, whose weights are then downloaded.

    Attributes:
        multimodal: The description of the folder, if it is a multimodal model's, and otherwise `None`.
    """

    def __init__(self, name: str | Path) -> None:
        if Path(name).is_file():
            raise UserError(f"{name} is a file. Name the model's folder.")
        super().__init__(Path(name if Path(name).is_dir() else _download(str(name))))
        # Older checkpoints store RoPE's frequencies, which transformers computes from the config.
        self.entries = {key: entry for key, entry in self.entries.items() if not key.endswith("rotary_emb.inv_freq")}
        model_type = str(self.config.get("model_type"))
        spec = (text_spec := find_text_spec(model_type)) or find_spec(model_type)
        self.multimodal = text_spec.multimodal if text_spec else None
        self._head = f"{spec.paths.head}." if spec else ""
        self._text_config = config = self.config.get(TEXT_CONFIG) or {} if text_spec else self.config
        self._prediction_prefixes = spec.prediction_prefixes if spec else ()
        layers = config.get("num_hidden_layers", math.inf)
        # DeepSeek's architectures have one prediction layer unless the config says otherwise.
        count = config.get("num_nextn_predict_layers", int("kv_lora_rank" in config)) or 0
        self._prediction_layers = {layers + extra for extra in range(count)}
        self._prediction_layers |= {n for key in self.entries if ".eh_proj." in key and (n := _layer_of(key)) >= layers}

    def is_prediction_layer(self, key: str) -> bool:
        """Whether a key belongs to a layer for multi-token prediction, which transformers does not build."""
        if self._prediction_prefixes:
            return key.startswith(self._prediction_prefixes)
        return _layer_of(key) in self._prediction_layers

    def is_carried(self, key: str) -> bool:
        """Whether exports copy a key from here: it is a prediction layer's, or lies outside a multimodal text model."""
        if self.is_prediction_layer(key):
            return True
        if (outer := self.multimodal) is None or is_indexer(key):  # an added indexer's key is the text model's own
            return False
        return not (outer.is_in_decoder(key) or outer.loaded_name(key).startswith(self._head))

    def original_of(self, key: str) -> str | None:
        """For a prediction layer's copy of the embedding or the head, return the original's parameter name."""
        if not (self.is_prediction_layer(key) and (copy := _COPY.search(key))):
            return None
        return "model.embed_tokens.weight" if copy[1] else "lm_head.weight"

    def contradictions(self) -> list[str]:
        """Return an error sentence if `config.json` gives the number of experts twice, with different values."""
        counts = {key: count for key in _EXPERT_COUNTS if (count := self._text_config.get(key)) is not None}
        given = " and ".join(f"{key}={count}" for key, count in counts.items())
        advice = "transformers reads these keys as one number, so delete the stale one."
        return [f"It has {given}. {advice}"] if len(set(counts.values())) > 1 else []


def _download(name: str) -> str:
    # Mistral's repositories hold their weights a second time, in the format of its own library.
    return snapshot_download(name, allow_patterns=["*.safetensors", "*.json"], ignore_patterns=["consolidated*"])


def _layer_of(key: str) -> int:
    layer = re.match(r"model\.(?:language_model\.)?layers\.(\d+)\.", key)
    return int(layer[1]) if layer else -1
