"""The routers' load-balancing loss, for models whose config has a `router_aux_loss_coef`.

transformers computes it from the router logits of all layers and tokens. Those are spread over the ranks, and have no
graph in a checkpointed layer. But the loss depends on them only through two sums over the tokens: how often each expert
is among a token's best, and each expert's probability. So forward adds these up, and backward hands the gradient of the
second sum to every router.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from .block import RouterResults


class RouterLoss:
    """The load-balancing loss of a model whose tokens are spread over ranks.

    Call the model inside `measuring`, add `loss()` to its loss, and call `prepare_backward` before backward.

    Args:
        routers: The routers to balance, which get a hook.
        experts: The number of experts that each chooses from.
        group: The ranks that hold a batch's tokens between them.
    """

    def __init__(self, routers: Sequence[nn.Module], experts: int, group: dist.ProcessGroup) -> None:
        self._experts, self._group = experts, group
        for router in routers:
            router.register_forward_hook(self._visit_router)
        self._sums: Tensor | None = None
        """While measuring, `[2, experts]`: this rank's counts and probabilities."""
        self._tokens = 0
        self._is_real = self._probabilities = self._shares = torch.empty(0)
        self.gradient: Tensor | None = None
        """`[experts]`: the gradient of the loss for each token's probabilities, in the backward that follows."""

    @contextmanager
    def measuring(self, is_real: Tensor) -> Iterator[None]:
        """Add up the routers' statistics during a call of the model, and then over the group.

        Args:
            is_real: A scalar on the model's device: 1, or 0 if this rank holds only a filler, which must not count.
        """
        self._is_real = is_real
        self._sums, self._tokens = self._is_real.new_zeros(2, self._experts, dtype=torch.float32), 0
        try:
            yield
            sums = torch.cat([self._sums.flatten(), self._sums.new_full([1], self._tokens)]) * self._is_real
        finally:
            self._sums = None
        dist.all_reduce(sums, group=self._group)
        counts, probabilities = sums[:-1].chunk(2)
        self._shares = counts / sums[-1].clamp_min(1) ** 2
        self._probabilities = probabilities.requires_grad_(torch.is_grad_enabled())

    def loss(self) -> Tensor:
        """Return the loss of the call that was measured last."""
        return self._experts * (self._shares * self._probabilities).sum()

    def prepare_backward(self, total_loss: Tensor) -> None:
        """Find how `total_loss` depends on the probabilities, before backward reaches the first router.

        Args:
            total_loss: The loss that backward will start from.
        """
        self.gradient = None
        if total_loss.requires_grad and self._probabilities.requires_grad:
            (gradient,) = torch.autograd.grad(total_loss, self._probabilities, retain_graph=True, allow_unused=True)
            self.gradient = None if gradient is None else gradient * self._is_real

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _visit_router(self, _router: nn.Module, _args: object, results: RouterResults) -> RouterResults:
        logits, weights, indices = results
        probabilities = logits.softmax(-1)
        summed = probabilities.float().sum(0)
        if self._sums is not None:
            best = probabilities.detach().topk(indices.shape[-1]).indices.flatten()
            self._sums[0].index_add_(0, best, self._sums.new_ones(len(best)))
            self._sums[1] += summed.detach()
            self._tokens += len(logits)
        return logits, _Attach.apply(self, weights, summed), indices  # type: ignore[no-untyped-call]


class _Context(FunctionCtx):
    router_loss: RouterLoss


class _Attach(torch.autograd.Function):
    """Passes the experts' weights through. Their backward then gives the summed probabilities their gradient too."""

    @staticmethod
    def forward(ctx: _Context, router_loss: RouterLoss, weights: Tensor, _probabilities: Tensor) -> Tensor:
        ctx.router_loss = router_loss
        return weights.detach()

    @staticmethod
    def backward(ctx: _Context, d_weights: Tensor) -> tuple[None, Tensor, Tensor | None]:
        return None, d_weights, ctx.router_loss.gradient
