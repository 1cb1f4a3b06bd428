"""The types that have indexers of their own, and that keep their weights and their config."""

from pathlib import Path

import torch
from transformers import PreTrainedModel
from typing_extensions import override

from longshard.dtensor import UserError
from longshard.storage import model_files

from ..configs.servers import stated_for_servers
from ..exporting import write_config
from ..exporting.json_files import read_json, write_json
from ..files.stored_tensors import StoredTensor, stored_tensors
from ..files.weight_files import WeightFiles
from ..registry import spec_of
from .target import GPU_SERVERS, Target

_KNOWN_TO = {
    "deepseek_v32": (*GPU_SERVERS, "mlx"),
    "glm_moe_dsa": (*GPU_SERVERS, "mlx"),
    "deepseek_v4": GPU_SERVERS,
    "hy_v4": GPU_SERVERS,
}
"""The programs besides transformers that have each type."""


class Native(Target):
    """A model that is its own stock type. All the programs that know it get the same folder."""

    @override
    def obstacle(self) -> str | None:
        config, sizes = self.config, self.sizes
        if self.program != "transformers" and self.program not in _KNOWN_TO.get(config.model_type, ()):
            return f"the type {config.model_type} is unknown there"
        if self.program == "mlx" and "shared" in getattr(config, "indexer_types", ()):
            return "it needs an indexer in every layer, and some of this model's layers share one"
        if self.program in GPU_SERVERS and sizes.index_dim != 128:
            return f"the kernels need indexer heads of width 128, not {sizes.index_dim}"
        return None

    @override
    def layout(self, stock: PreTrainedModel, source: WeightFiles) -> list[StoredTensor]:
        listed, spec = stored_tensors(stock), spec_of(self.config)
        if self.config.tie_word_embeddings and self.config.model_type in _KNOWN_TO:  # not every server ties a head
            head, weight = f"{spec.paths.head}.weight", spec.head(stock).weight
            listed.append(StoredTensor(spec.stored_name(head), head, tuple(weight.shape), weight))
        return listed

    @override
    def carried(self, source: WeightFiles) -> list[str]:
        return [key for key in source.entries if source.is_carried(key)]

    @override
    def write_config(self, stock: PreTrainedModel, source: WeightFiles, folder: Path, dtype: torch.dtype) -> None:
        write_config(stock, folder, source.folder, dtype, bool(self.carried(source)))
        settings = stated_for_servers(read_json(folder / model_files.CONFIG), self.config)
        if (self.program, self.config.model_type) == ("sglang", "deepseek_v4") and "compress_ratios" not in settings:
            raise UserError(
                "SGLang reads only the config.json of DeepSeek-V4's release, and this one is in transformers' "
                "spelling, without compress_ratios. Begin with the release's folder, or export for vLLM."
            )
        write_json(folder / model_files.CONFIG, settings)
