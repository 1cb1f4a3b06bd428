"""The cost of linear attention. Its recurrence spans all of a rank's tokens, also if the layer runs in chunks."""

from typing_extensions import override

from ..job import Job, LayerInfo
from ..layouts import FetchRows, cut_pieces
from .base import AttentionCost, Workspace

_CHUNK = 64
"""The tokens that the accelerators' kernels take at once. They hold a state, and its gradient, for each chunk."""


class LinearCost(AttentionCost):
    """Ranks exchange halos and summaries. On an accelerator, the kernels are those of flash-linear-attention."""

    def __init__(self, job: Job, layer: LayerInfo) -> None:
        super().__init__(job, layer)
        assert job.sizes.linear is not None
        self._linear = job.sizes.linear
        self._pieces = cut_pieces(job.length, job.longest_document, job.cp)
        self._share = self._pieces.continued_tokens / job.tokens
        """The share of the tokens whose values are widened, because their piece continues a document."""
        self._values = self._linear.value_dim + self._share * self._linear.key_dim

    @property
    @override
    def fetch(self) -> FetchRows:
        return FetchRows(self.job.tokens, 0, 0, 0, 0)

    @property
    @override
    def key_values(self) -> int:
        return 0

    @property
    @override
    def spares_second_forward(self) -> bool:
        return False

    @override
    def kernel_queries(self, chunk: int) -> int:
        return self.job.tokens

    @override
    def saved_per_token(self) -> int:
        linear = self._linear
        # A widened piece saves its padded values, and its output for the product with the state.
        widened = 2 * self.itemsize * self._share * (linear.value_dim + linear.key_dim)
        if self.job.on_cpu:
            return round(linear.heads * (widened + 4 * linear.key_dim * self._values / 256))
        # The kernels save the running sums of the decay, and a chunk's triangular matrices.
        own = 4 * linear.key_dim + 2 * self.itemsize * _CHUNK if linear.decays_by_channel else self.itemsize * _CHUNK
        return round(linear.heads * (widened + own))

    @override
    def forward_work(self, queries: int) -> Workspace:
        return Workspace(self.job.tokens * self.saved_per_token() + self._scratch(states=1, keys=1, values=2), 0)

    @override
    def backward_work(self, queries: int) -> Workspace:
        return Workspace(self._scratch(states=2, keys=7 if self._linear.decays_by_channel else 3, values=3), 0)

    @override
    def return_work(self) -> int:
        return 0

    @override
    def sent(self, *, between_machines: bool) -> float:
        job, linear = self.job, self._linear
        elsewhere = 1 - (min(job.cp, job.devices_per_machine) if between_machines else 1) / job.cp
        # A rank sends each of its summaries, and its share of the heads of every state. Backward sends as much.
        states = 4 * linear.heads * linear.key_dim * (2 * linear.value_dim + linear.key_dim) * elsewhere
        halo = self.itemsize * linear.channels * (linear.convolution - 1)
        return self._pieces.cuts / job.cp * (states + halo) * (1 + job.stage.trains_model * (1 + job.checkpointed))

    @override
    def operations(self) -> float:
        key, values = self._linear.key_dim, self._values
        forward = (
            6 * _CHUNK * key + 4 * _CHUNK * values + 6 * key * values + 2 * self._share * key * self._linear.value_dim
        )
        return self._linear.heads * forward * (1 + self.job.stage.trains_model * (2 + self.job.checkpointed))

    def _scratch(self, *, states: int, keys: float, values: float) -> float:
        """Count an accelerator's tensors: so many states for each chunk, and keys and values for each token."""
        key = self._linear.key_dim
        per_head = states * key * self._values / _CHUNK + keys * key + values * self._values
        return 0 if self.job.on_cpu else self.job.tokens * self._linear.heads * self.itemsize * per_head
