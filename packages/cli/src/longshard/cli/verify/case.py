"""The model and the documents to compare on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedConfig, PreTrainedModel

from longshard.dtensor import UserError
from longshard.fully_shard import load_into_param
from longshard.models import build_on_meta, read_config_as_saved, spec_of
from longshard.models.internal import (
    Document,
    WeightFiles,
    check_weights,
    is_adapter,
    load_reference,
    random_reference,
    shrink_config,
)
from longshard.storage import model_files
from longshard.train.internal import IGNORED_LABEL, check_ep

_LARGE = 8 * 2**30
"""A model is shrunk if the reference would need more bytes than this."""


@dataclass(frozen=True)
class Case:
    """A test case, from which every process builds the same model and the same documents."""

    config: PreTrainedConfig
    length: int
    """The tokens in the longest document."""
    seed: int
    folder: Path | None = None
    """Where the weights are. Without a folder, they are random."""
    is_cut: bool = False
    """Whether the config has been cut down to a few layers and experts."""

    @classmethod
    def named(cls, name: str, length: int | None, seed: int, ep: int = 1) -> Self:
        """Make the case for a folder, a hub name or a config's file. Of a large model, only the config is read."""
        path, config = Path(name), read_config_as_saved(name)
        # transformers runs quantized weights through other code or not at all, so such a model gets random weights.
        quantized = vars(config).pop("quantization_config", None)
        case = cls.of(config, length, seed, ep)
        has_weights = not path.exists() or (path / model_files.SINGLE).exists() or (path / model_files.INDEX).exists()
        if case.is_cut or quantized or not has_weights:
            return case
        files = WeightFiles(name)
        check_weights(build_on_meta(config), files)
        return cls(config, case.length, seed, files.folder)

    @classmethod
    def of(cls, config: PreTrainedConfig, length: int | None, seed: int, ep: int = 1) -> Self:
        """Make the case for a config, with random weights. Raises `UserError` if `length` or `ep` does not suit it."""
        sizes = spec_of(config).sizes(config)
        check_ep(ep, sizes.experts)
        # With too few tokens, the rounding error of a single one can stand out in a gradient.
        covered = sizes.topk * sizes.index_rate
        length = length or covered + max(covered // 4, 256) + 1
        if length < (shortest := covered + (sizes.pool_size or sizes.index_rate)):
            raise UserError(
                f"--seq-len must be at least {shortest}, for a query's keys to number above top-k, {sizes.topk}. "
                "Otherwise the indexer decides nothing."
            )
        # The reference holds the weights, their gradients, and about three square matrices for each head.
        squares = sizes.layers * (sizes.heads + sizes.index_heads) * 3
        is_large = 4 * (2 * build_on_meta(config).num_parameters() + squares * length**2) > _LARGE
        return cls(shrink_config(config, ep) if is_large else config, length, seed, is_cut=is_large)

    def model(self) -> PreTrainedModel:
        """Build the whole model, in fp32 on the host."""
        return load_reference(self.folder) if self.folder else random_reference(self.config, self.seed)

    def fill_adapters(self, model: nn.Module) -> None:
        """Give the adapters random weights, sharded or not. peft starts B at zero, which makes A's gradient zero."""
        generator = torch.Generator().manual_seed(self.seed)
        for name, parameter in model.named_parameters():
            if is_adapter(name):
                values = torch.randn(parameter.shape, generator=generator) * (4 * parameter.shape[1]) ** -0.5
                if isinstance(parameter, DTensor):
                    values = distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)
                load_into_param(parameter, values)

    def documents(self, data_rank: int) -> list[Document]:
        """Return a short, a long and another short document. A quarter of their tokens have no label."""
        generator = torch.Generator().manual_seed(self.seed + data_rank)
        documents = []
        for length in (self.length // 8 + data_rank | 1, self.length, 3):
            tokens = torch.randint(spec_of(self.config).sizes(self.config).vocabulary, (length,), generator=generator)
            unlabelled = torch.rand(length, generator=generator) < 0.25
            documents.append({"input_ids": tokens, "labels": tokens.masked_fill(unlabelled, IGNORED_LABEL)})
        return documents
