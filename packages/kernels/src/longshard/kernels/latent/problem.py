"""What both forms take, and which of them is cheaper."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..backend import wide_dtype
from ..custom_ops.attention import Problem, Triple
from ..custom_ops.losses import LossProblem, Results

Gradients = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]
"""For the first six fields of a `LatentProblem`."""


class Kernels(NamedTuple):
    """A backend's plain functions for sparse attention, or for dense."""

    forward: Callable[[Problem], Triple]
    backward: Callable[..., Triple]
    """Takes the problem, the output's gradient, and then what `keep_results` says."""
    loss: Callable[[LossProblem], Results]
    keep_results: bool = True
    """Whether backward takes forward's results. If not, it may be given a tensor to compute the output into again."""


class LatentProblem(NamedTuple):
    query: Tensor  # [S, N, D]
    query_rope: Tensor  # [S, N, R]
    latent: Tensor  # [T, 1, C]
    key_rope: Tensor  # [T, 1, R]
    key_expansion: Tensor  # [C, N, D]
    value_expansion: Tensor  # [C, N, V]
    keys: Tensor
    """The indices, or the ranges."""
    scale: float

    def blank_results(self, keeps_mixed: bool) -> Results:
        """For the output, the two statistics, and the absorbed form's output before its expansion, if that is kept."""
        queries, heads, _ = self.query.shape
        top = self.query.new_zeros(queries, heads, dtype=wide_dtype(self.query))
        mixed = self.query.new_empty(queries if keeps_mixed else 0, heads, self.latent.shape[2])
        return self.query.new_empty(queries, heads, self.value_expansion.shape[2]), top, top.clone(), mixed

    def blank_gradients(self) -> Gradients:
        query, query_rope, latent, key_rope, key, value = (tensor.new_empty(tensor.shape) for tensor in self[:6])
        return query, query_rope, latent, key_rope, key, value

    def rounded(self, *gradients: Tensor) -> Gradients:
        query, query_rope, latent, key_rope, key, value = (
            gradient.to(self.query.dtype).contiguous() for gradient in gradients
        )
        return query, query_rope, latent, key_rope, key, value


def expansion_pays(queries: int, rank: int, rope: int, key: int, value: int) -> bool:
    """Whether dense attention is faster expanded. The sizes are the latent's, and those of one head."""
    absorbed, expanded = rank * (2 if value else 1) + rope, key + rope + value
    # A key costs `rank * (key + value)` to expand, and about half of the queries see it. Its products are narrower,
    # and so slower, which a small saving does not make up for.
    return 3 * expanded <= 2 * absorbed and queries * (absorbed - expanded) >= 2 * rank * (key + value)
