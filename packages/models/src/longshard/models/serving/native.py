"""The types that have indexers of their own, and that keep their weights and their config."""

from pathlib import Path

import torch
from transformers import PreTrainedModel
from typing_extensions import override

from longshard.storage import model_files

from ..configs.servers import stated_for_servers
from ..exporting import is_multimodal_folder, local_folder, write_config
from ..exporting.json_files import read_json, write_json
from ..files.stored_tensors import StoredTensor, stored_tensors
from ..files.weight_files import WeightFiles
from ..multimodal import Multimodal, TextModelSpec
from ..registry import spec_of
from .target import GPU_SERVERS, Target

_KNOWN_TO = {
    "deepseek_v32": (*GPU_SERVERS, "mlx"),
    "glm_moe_dsa": (*GPU_SERVERS, "mlx"),
    "deepseek_v4": GPU_SERVERS,
    "hy_v4": GPU_SERVERS,
    "hy_v4_vl_text": ("vllm",),
    "qwen4_exp_text": GPU_SERVERS,
    "qwen4_moe_text": ("vllm",),
    "glm5_next_text": GPU_SERVERS,
}
"""The programs besides transformers that have each type."""
_ALONE_IN = {
    "qwen4_exp_text": ("transformers", "vllm"),
    "qwen4_moe_text": ("transformers",),
    "qwen4_text": ("transformers",),
}
"""The programs that run a multimodal model's text model without the other parts."""
_SERVED_POOLS = (512, 2048)


def stock_obstacle(target: Target) -> str | None:
    """Say why the program would not run the target's stock type at these sizes, or outside its multimodal model."""
    program, sizes, stock = target.program, target.sizes, target.stock_config()
    if program in GPU_SERVERS and sizes.index_dim != 128:
        return f"the kernels need indexer heads of width 128, not {sizes.index_dim}"
    if program in GPU_SERVERS and sizes.pool_size and sizes.topk // sizes.pool_size not in _SERVED_POOLS:
        return f"the kernels select 512 or 2,048 pools, not {sizes.topk // sizes.pool_size:,}"
    needs_whole = isinstance(spec_of(stock), TextModelSpec) and program not in _ALONE_IN.get(stock.model_type, ())
    if needs_whole and not is_multimodal_folder(local_folder(target.config.name_or_path)):
        return f"it runs a {stock.model_type} only inside its multimodal model, and this folder has just the text model"
    return None


class Native(Target):
    """A model that is its own stock type. All the programs that know it get the same folder."""

    @override
    def obstacle(self) -> str | None:
        config = self.config
        if self.program != "transformers" and self.program not in _KNOWN_TO.get(config.model_type, ()):
            return f"the type {config.model_type} is unknown there"
        if self.program == "mlx" and "shared" in getattr(config, "indexer_types", ()):
            return "it needs an indexer in every layer, and some of this model's layers share one"
        if obstacle := stock_obstacle(self):
            return obstacle
        needs_release = self.program == "sglang" and config.model_type == "deepseek_v4"
        folder = local_folder(config.name_or_path) if needs_release else None
        if folder and "compress_ratios" not in read_json(folder / model_files.CONFIG):
            return "it reads only the config.json of DeepSeek-V4's release, and this one is without compress_ratios"
        return None

    @override
    def layout(self, stock: PreTrainedModel, multimodal: Multimodal | None) -> list[StoredTensor]:
        listed, spec = stored_tensors(stock, multimodal=multimodal), spec_of(self.config)
        if self.config.tie_word_embeddings and self.config.model_type in _KNOWN_TO:  # not every server ties a head
            head, weight = f"{spec.paths.head}.weight", spec.head(stock).weight
            listed.append(StoredTensor(spec.stored_name(head), head, tuple(weight.shape), weight))
        return listed

    @override
    def carried(self, source: WeightFiles) -> list[str]:
        return [key for key in source.entries if source.is_carried(key)]

    @override
    def write_config(self, stock: PreTrainedModel, source: WeightFiles, folder: Path, dtype: torch.dtype) -> None:
        write_config(
            stock, folder, source.folder, dtype, bool(self.carried(source)), is_multimodal=bool(source.multimodal)
        )
        write_json(file := folder / model_files.CONFIG, stated_for_servers(read_json(file), self.config))
