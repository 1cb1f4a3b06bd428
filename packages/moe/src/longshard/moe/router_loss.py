"""The routers' load-balancing loss.

transformers computes it from the router logits of all layers and tokens. Those are spread over the ranks, and have no
graph in a checkpointed layer. But the loss depends on them only through two sums over the tokens: how often each expert
is among a token's best, and each expert's probability. So forward adds these up, and backward hands the gradient of the
second sum to every router.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from longshard.collectives.internal import call_after_backward

from .block import RouterResults


class RouterLoss:
    """The load-balancing loss of a model whose tokens are spread over ranks.

    Make every call of the model's layers inside `measuring`, and pass their output through `attach`.

    Args:
        routers: The routers to balance, which get a hook.
        experts: The number of experts that each chooses from.
        group: The ranks that hold a batch's tokens between them.
        per_layer: Whether the loss is the mean of each router's own. transformers adds up all the routers' statistics
            first, so an expert that is idle in one layer costs nothing if that number is busy in another.
    """

    def __init__(
        self, routers: Sequence[nn.Module], experts: int, group: dist.ProcessGroup, *, per_layer: bool = False
    ) -> None:
        self._experts, self._group = experts, group
        self._pools = max(1, len(routers)) if per_layer else 1
        for number, router in enumerate(routers):
            router.register_forward_hook(partial(self._visit_router, number % self._pools))
        self._sums: Tensor | None = None
        """While measuring, `[pools, 2 * experts + 1]`: this rank's counts, probabilities and number of tokens."""
        self._loss = self._slopes = torch.empty(0)
        self.gradient: Tensor | None = None
        """`[pools, experts]`: during backward, the gradient of each token's probabilities."""

    @contextmanager
    def measuring(self, is_real: Tensor) -> Iterator[None]:
        """Add up the routers' statistics during a call of the model, and then over the group.

        Args:
            is_real: A scalar on the model's device: 1, or 0 if this rank holds only a filler, which must not count.
        """
        self._sums = is_real.new_zeros(self._pools, 2 * self._experts + 1, dtype=torch.float32)
        try:
            yield
            sums = self._sums * is_real
        finally:
            self._sums = None
        dist.all_reduce(sums, group=self._group)
        counts, probabilities, tokens = sums.split(self._experts, 1)
        slopes = self._experts * counts / tokens.clamp_min(1) ** 2 / (tokens > 0).sum().clamp_min(1)
        self._loss, self._slopes = (slopes * probabilities).sum(), slopes * is_real

    def attach(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Connect the loss of the call that was measured last to that call's graph.

        Args:
            hidden: The output of the call's last layer.

        Returns:
            The same values, to be used from here on, and the loss. The loss is equal on all ranks. Its gradient is that
            of this rank's tokens, so the ranks' gradients must be added up.
        """
        results: tuple[Tensor, Tensor] = _Finish.apply(self, self._slopes, hidden, self._loss)  # type: ignore[no-untyped-call]
        return results

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _visit_router(self, pool: int, _router: nn.Module, _args: object, results: RouterResults) -> RouterResults:
        logits, weights, indices = results
        probabilities = logits.softmax(-1)
        summed = probabilities.float().sum(0)
        if self._sums is not None:
            best = probabilities.detach().topk(indices.shape[-1]).indices.flatten()
            counts, sums, tokens = self._sums[pool].split(self._experts)
            counts.index_add_(0, best, counts.new_ones(len(best)))
            sums += summed.detach()
            tokens += len(logits)
        return logits, _Attach.apply(self, pool, weights, summed), indices  # type: ignore[no-untyped-call]


class _Context(FunctionCtx):
    router_loss: RouterLoss
    slopes: Tensor
    pool: int


class _Finish(torch.autograd.Function):
    """Backward reaches this before any of the call's routers, and records what they will need."""

    @staticmethod
    def forward(
        ctx: _Context, router_loss: RouterLoss, slopes: Tensor, hidden: Tensor, loss: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.router_loss, ctx.slopes = router_loss, slopes
        return hidden.detach(), loss.detach()

    @staticmethod
    def backward(ctx: _Context, d_hidden: Tensor, d_loss: Tensor) -> tuple[None, None, Tensor, None]:
        ctx.router_loss.gradient = d_loss * ctx.slopes
        call_after_backward(partial(setattr, ctx.router_loss, "gradient", None))
        return None, None, d_hidden, None


class _Attach(torch.autograd.Function):
    """Passes the experts' weights through. Their backward then gives the summed probabilities their gradient too."""

    @staticmethod
    def forward(ctx: _Context, router_loss: RouterLoss, pool: int, weights: Tensor, _probabilities: Tensor) -> Tensor:
        ctx.router_loss, ctx.pool = router_loss, pool
        return weights.detach()

    @staticmethod
    def backward(ctx: _Context, d_weights: Tensor) -> tuple[None, None, Tensor, Tensor | None]:
        gradient = ctx.router_loss.gradient
        return None, None, d_weights, None if gradient is None else gradient[ctx.pool]
