"""`Target`, which says how one kind of sparse model is written for one program."""

from transformers import PreTrainedConfig

from ..registry import spec_of

PROGRAMS = {"transformers": "transformers", "vllm": "vLLM", "sglang": "SGLang", "mlx": "mlx-lm"}
"""Each program's name as an argument, and in prose. The limits here are those of vLLM 0.36, SGLang 1.0 and mlx-lm 0.32."""

GPU_SERVERS = ("vllm", "sglang")


class Target:
    """The stock model that a program runs in place of a trained one."""

    def __init__(self, config: PreTrainedConfig, program: str) -> None:
        self.config, self.program = config, program
        self.spec = spec_of(config)
        self.sizes = self.spec.sizes(config)

    def obstacle(self) -> str | None:
        """Say why the program would run the model wrongly or not at all, as a clause. `None` means that it runs."""
        raise NotImplementedError
