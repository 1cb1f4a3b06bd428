"""The types that have indexers of their own, and that keep their weights and their config."""

from .target import GPU_SERVERS, Target

_KNOWN_TO = {
    "deepseek_v32": (*GPU_SERVERS, "mlx"),
    "glm_moe_dsa": (*GPU_SERVERS, "mlx"),
    "deepseek_v4": GPU_SERVERS,
    "hy_v4": GPU_SERVERS,
}
"""The programs besides transformers that have each type."""


class Native(Target):
    """A model that is its own stock type."""

    def obstacle(self) -> str | None:
        """Refuse a type that the program lacks, and sizes that its kernels do not take."""
        config, sizes = self.config, self.sizes
        if self.program != "transformers" and self.program not in _KNOWN_TO.get(config.model_type, ()):
            return f"the type {config.model_type} is unknown there"
        if self.program == "mlx" and "shared" in getattr(config, "indexer_types", ()):
            return "it needs an indexer in every layer, and some of this model's layers share one"
        if self.program in GPU_SERVERS and sizes.index_dim != 128:
            return f"the kernels need indexer heads of width 128, not {sizes.index_dim}"
        return None
