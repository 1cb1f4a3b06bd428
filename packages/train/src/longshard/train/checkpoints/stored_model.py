"""A checkpoint as the source of an export. The model stays on the meta device, and its values are streamed."""

from collections import defaultdict
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from typing_extensions import override

from longshard.dtensor import UserError
from longshard.models import build_on_meta
from longshard.models.internal import StoredTensor, WeightFiles, is_adapter, stored_tensors
from longshard.storage import CheckpointReader

from ..lora.adding import add_lora, upcast_trained
from ..weights.pieces import Piece
from ..weights.values import WeightValues
from .fingerprints import base_fingerprints
from .state import MODEL, check_same_model

if TYPE_CHECKING:
    from peft import LoraConfig


class _FileValues(WeightValues):
    """Reads a model's values from its Hugging Face folder."""

    def __init__(self, group: dist.ProcessGroup, model: PreTrainedModel, files: WeightFiles) -> None:
        super().__init__(group, torch.device("cpu"))
        self._files, self._stored = files, defaultdict[tuple[str, int | None], list[StoredTensor]](list)
        for stored in stored_tensors(model, files.entries):
            self._stored[stored.name, stored.expert].append(stored)

    @override
    def read(self, piece: Piece, rows: slice) -> Tensor:
        # The folder may fuse an expert's projections where the export splits them, or the other way round.
        parts = []
        for stored in self._stored[piece.name, piece.expert]:
            shift = piece.first_row - stored.first_row
            if (start := max(0, rows.start + shift)) < (stop := min(stored.shape[0], rows.stop + shift)):
                parts.append(self._files.read(stored.key, slice(start, stop), stored.expert if stored.fused else None))
        return torch.cat(parts).to(piece.tensor.dtype)


class StoredModel(WeightValues):
    """The model of a checkpoint, for `write_model` and `write_adapter`.

    Args:
        group: A group of one rank.
        checkpoint: The open checkpoint.
        config: The config that the model was trained with.
        lora: Its adapter's config, if it has one.
        base: The folder that it was loaded from. Under LoRA, the frozen weights are read from there.
        predicts: Whether the run had the layer for multi-token prediction.

    Attributes:
        model: The model. Only its adapter has values.

    Raises:
        UserError: If the checkpoint is of another model.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        checkpoint: CheckpointReader,
        config: PreTrainedConfig,
        lora: "LoraConfig | None",
        base: WeightFiles | None,
        *,
        predicts: bool = False,
    ) -> None:
        super().__init__(group, torch.device("cpu"))
        self._checkpoint = checkpoint
        self._fingerprints: dict[str, int] = checkpoint.progress.get("base", {})
        # A run in bf16 holds the frozen weights in bf16, and then has no hash of their fp32 values.
        was_bf16 = self._fingerprints and "float32" not in self._fingerprints
        self.model = build_on_meta(config, torch.bfloat16 if was_bf16 else torch.float32, prediction=predicts)
        if lora is not None:
            add_lora(self.model, lora)
            upcast_trained(self.model)
        check_same_model(checkpoint.path, checkpoint.entries, self.model)
        self._base = _FileValues(group, self.model, base) if lora is not None and base else None
        with torch.no_grad():
            for name, parameter in self.model.named_parameters():
                if is_adapter(name):
                    parameter.copy_(checkpoint.read(MODEL + name))

    def check_base(self) -> None:
        """Under LoRA, read all the frozen weights, and raise `UserError` unless the adapter was trained on them."""
        if self._base and self._fingerprints:
            found = base_fingerprints(self.model, self._base)
            if any(found.get(part) != value for part, value in self._fingerprints.items()):
                raise UserError(
                    f"{self._checkpoint.path} holds an adapter for another base model: the weights in "
                    f"{self.model.name_or_path} have changed since. Name an unchanged copy with --model."
                )

    @override
    def read(self, piece: Piece, rows: slice) -> Tensor:
        if self._base and MODEL + piece.name not in self._checkpoint.entries:
            return self._base.read(piece, rows)
        indices = range(piece.first_row + rows.start, piece.first_row + rows.stop)
        if piece.expert is None:
            return self._checkpoint.read(MODEL + piece.name, (indices,))
        return self._checkpoint.read(MODEL + piece.name, (range(piece.expert, piece.expert + 1), indices))[0]
