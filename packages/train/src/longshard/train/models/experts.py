"""Expert parallelism: each rank holds some of a layer's experts, and tokens travel to them and back."""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from longshard.collectives import incoming_splits, start_exchange

from . import stock


def keep_own_experts(experts: stock.Experts, mesh: DeviceMesh) -> None:
    """The stock module then computes this rank's experts, numbered from 0, with whichever kernel it prefers."""
    for name, whole in list(experts.named_parameters()):
        own = whole.detach().chunk(mesh.size())[mesh.get_local_rank()].clone()
        setattr(experts, name, nn.Parameter(own, whole.requires_grad))
    experts.num_experts //= mesh.size()


class ParallelMoE:
    """In place of a stock MoE's `forward`. An expert takes any number of tokens, so none is dropped."""

    def __init__(self, module: stock.MoE, mesh: DeviceMesh) -> None:
        self._module = module
        self._group = mesh.get_group()

    def __call__(self, hidden_states: Tensor) -> Tensor:
        module, tokens, held = self._module, hidden_states.flatten(0, -2), self._module.experts.num_experts
        _, weights, chosen = module.gate(hidden_states)
        # One row for each of a token's experts, in the experts' order, and so in their ranks'.
        experts, order = chosen.flatten().sort(stable=True)
        rows = [_Spread.apply(tokens, order), weights.flatten()[order, None], (experts % held).int()[:, None]]  # type: ignore[no-untyped-call]
        sent, received = self._splits(experts, rows)

        # The shared expert takes half of the tokens during each of the two journeys.
        first, second = tokens.tensor_split(2)
        there = start_exchange(rows, sent, received, self._group)
        del rows
        shared = [module.shared_experts(first)]
        back = start_exchange([self._compute(*there.wait())], received, sent, self._group)
        shared.append(module.shared_experts(second))
        routed = _Collect.apply(back.wait()[0], order, len(tokens))  # type: ignore[no-untyped-call]
        output: Tensor = routed + torch.cat(shared)
        return output.view_as(hidden_states)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _splits(self, experts: Tensor, rows: list[Tensor]) -> tuple[list[int], list[int]]:
        """The host waits for the device here: a collective takes its sizes as numbers."""
        bounds = torch.arange(self._group.size() + 1, device=experts.device) * self._module.experts.num_experts
        sent = torch.searchsorted(experts, bounds).diff().tolist()
        return sent, incoming_splits(rows, sent, self._group)

    def _compute(self, tokens: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        # The stock experts raise without tokens, and a rank must not miss their collectives. So they get a filler.
        if filled := len(tokens) == 0:
            tokens, weights, experts = (pad(tensor, (0, 0, 0, 1)) for tensor in (tokens, weights, experts))
        output: Tensor = self._module.experts(tokens, experts.long(), weights)
        return output[:0] if filled else output


def _spread(tokens: Tensor, order: Tensor) -> Tensor:
    return tokens.index_select(0, order // (len(order) // len(tokens)))


def _collect(rows: Tensor, order: Tensor, tokens: int) -> Tensor:
    # Not `index_add_`, which on a GPU sums in the rows' dtype, and in no fixed order.
    return torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, -1, rows.shape[1]).sum(1)


class _Context(torch.autograd.function.FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    tokens: int


class _Spread(torch.autograd.Function):
    """Each of these two is the other's backward. Autograd's own would keep the rows, or sum them as `index_add_`."""

    @staticmethod
    def forward(ctx: _Context, tokens: Tensor, order: Tensor) -> Tensor:
        ctx.save_for_backward(order)
        ctx.tokens = len(tokens)
        return _spread(tokens, order)

    @staticmethod
    def backward(ctx: _Context, d_rows: Tensor) -> tuple[Tensor, None]:
        return _collect(d_rows, ctx.saved_tensors[0], ctx.tokens), None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, rows: Tensor, order: Tensor, tokens: int) -> Tensor:
        ctx.save_for_backward(order)
        return _collect(rows, order, tokens)

    @staticmethod
    def backward(ctx: _Context, d_tokens: Tensor) -> tuple[Tensor, None, None]:
        return _spread(d_tokens, ctx.saved_tensors[0]), None, None
