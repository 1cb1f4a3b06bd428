"""The inputs that both forms take, and the rule for which form is faster."""

from typing import Literal, NamedTuple

from torch import Tensor

from ..problems import ForwardResults, allocate_forward_results

Form = Literal["sparse", "dense", "expanded"]
"""`"sparse"` and `"dense"` are absorbed. `"expanded"` is dense too."""
LatentGradients = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]
"""The gradients of the first six fields of a `LatentProblem`."""


class LatentProblem(NamedTuple):
    """The inputs of one call of latent attention. The last four fields are those of a `Problem`."""

    query: Tensor  # [S, N, D]
    query_rope: Tensor  # [S, N, R]
    latent: Tensor  # [T, 1, C]
    key_rope: Tensor  # [T, 1, R]
    key_expansion: Tensor  # [C, N, D]
    value_expansion: Tensor  # [C, N, V]
    indices_or_ranges: Tensor
    scale: float
    with_target: bool = False
    ranges: Tensor | None = None

    def allocate_results(self, form: Form, keeps_output: bool) -> tuple[Tensor, ForwardResults]:
        """Allocate the output, and the results that backward needs.

        Those are the statistics and, if the form is dense or `keeps_output` is set, the kernel's own output. In the
        expanded form, the kernel's output is the operator's, and it is not returned twice.
        """
        rank, value = self.latent.shape[2], self.value_expansion.shape[2]
        width = {"sparse": rank if keeps_output else 0, "dense": rank, "expanded": value}[form]
        target_width = self.indices_or_ranges.shape[1] if self.with_target else 0
        saved = allocate_forward_results(self.query, width, sparse=form == "sparse", target_width=target_width)
        if form == "expanded":
            return saved.output, saved._replace(output=self.query.new_empty(0))
        return self.query.new_empty(*self.query.shape[:2], self.value_expansion.shape[2]), saved

    def allocate_gradients(self) -> LatentGradients:
        """Allocate backward's results, uninitialised."""
        query, query_rope, latent, key_rope, key, value = (tensor.new_empty(tensor.shape) for tensor in self[:6])
        return query, query_rope, latent, key_rope, key, value

    def downcast(self, *gradients: Tensor) -> LatentGradients:
        """Return the six gradients contiguous, and in the inputs' dtype."""
        query, query_rope, latent, key_rope, key, value = (
            gradient.to(self.query.dtype).contiguous() for gradient in gradients
        )
        return query, query_rope, latent, key_rope, key, value


def expansion_is_faster(queries: int, rank: int, rope: int, key: int, value: int) -> bool:
    """Return whether dense attention is faster expanded, given the latent's width `rank` and one head's widths."""
    absorbed, expanded = rank * (2 if value else 1) + rope, key + rope + value
    # A key costs `rank * (key + value)` to expand, and about half of the queries see it. The expanded matmuls are
    # narrower and less efficient, so the saving must be at least a third.
    return 3 * expanded <= 2 * absorbed and queries * (absorbed - expanded) >= 2 * rank * (key + value)
