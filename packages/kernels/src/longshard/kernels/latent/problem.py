"""What both forms take, and which of them is cheaper."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from torch import Tensor

from ..custom_ops.attention import Attended, Backward, Forward, blank_attended
from ..custom_ops.losses import LossProblem, Results

Form = Literal["sparse", "dense", "expanded"]
"""The first two are absorbed."""
Gradients = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]
"""For the first six fields of a `LatentProblem`."""


class Kernels(NamedTuple):
    """A backend's plain functions for sparse attention, or for dense."""

    forward: Forward
    backward: Backward
    loss: Callable[[LossProblem], Results]
    keeps_output: bool = False
    """Whether the sparse latent form keeps forward's output, because this backward does not compute it again."""
    needs_ranges: bool = False
    """Whether the sparse kernels must be given the key ranges beside the indices."""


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
    with_target: bool = False
    ranges: Tensor | None = None
    """Beside the indices, if the backend asked for them."""

    def blank_results(self, form: Form, keeps_output: bool) -> tuple[Tensor, Attended]:
        """The output, and what backward needs: the statistics and, if it is dense or `keeps_output`, the kernel's own.

        In the expanded form that is the output itself, and it is not returned twice.
        """
        rank = self.latent.shape[2]
        width = {"sparse": rank * keeps_output, "dense": rank, "expanded": self.value_expansion.shape[2]}[form]
        target_width = self.keys.shape[1] if self.with_target else 0
        kept = blank_attended(self.query, width, sparse=form == "sparse", target_width=target_width)
        if form == "expanded":
            return kept.output, kept._replace(output=self.query.new_empty(0))
        return self.query.new_empty(*self.query.shape[:2], self.value_expansion.shape[2]), kept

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
