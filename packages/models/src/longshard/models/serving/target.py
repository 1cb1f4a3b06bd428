"""`Target`, which says how one kind of sparse model is written for one program."""

from abc import ABC, abstractmethod
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ..files.stored_tensors import StoredTensor
from ..files.weight_files import WeightFiles
from ..multimodal import Multimodal
from ..registry import spec_of
from .weights import Weights

PROGRAMS = {"transformers": "transformers", "vllm": "vLLM", "sglang": "SGLang", "mlx": "mlx-lm"}
"""Each program's name as an argument, and in prose. The targets follow vLLM 0.36, SGLang 1.0 and mlx-lm 0.32."""

GPU_SERVERS = ("vllm", "sglang")


class Target(ABC):
    """The stock model that a program runs in place of a trained one. A new kind is listed in `choice.py`."""

    rewrites = False
    """Whether `rewrite` changes any values. The result is then compared with the trained model before it appears."""

    def __init__(self, config: PreTrainedConfig, program: str) -> None:
        self.config, self.program = config, program
        self.sizes = spec_of(config).sizes(config)

    @abstractmethod
    def obstacle(self) -> str | None:
        """Say why the program would run the model wrongly or not at all, as a clause. `None` means that it runs."""

    def stock_config(self) -> PreTrainedConfig:
        """Return the config with which transformers builds the stock model."""
        return self.config

    def rewrite(self, weights: Weights) -> Weights:
        """Turn the trained model's tensors into the stock model's. It reads only vectors, and the rest on demand."""
        return weights

    @property
    def stream_scale(self) -> float:
        """How many times as large as the trained model's the stock model's residual stream is."""
        return 1.0

    @abstractmethod
    def layout(self, stock: PreTrainedModel, multimodal: Multimodal | None) -> list[StoredTensor]:
        """List the stock model's tensors under the keys that the program reads. `multimodal` is the source's."""

    @abstractmethod
    def carried(self, source: WeightFiles) -> list[str]:
        """List the keys of the parts that are not trained, and are copied: a prediction layer, or a vision model."""

    @abstractmethod
    def write_config(self, stock: PreTrainedModel, source: WeightFiles, folder: Path, dtype: torch.dtype) -> None:
        """Write the `config.json` that the program reads into `folder`."""
