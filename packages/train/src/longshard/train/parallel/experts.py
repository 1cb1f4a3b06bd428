"""Expert parallelism: each rank holds some of a layer's experts, and tokens travel to them and back."""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from longshard.collectives import incoming_splits, start_exchange
from longshard.models import MoE


def keep_own_experts(moe: MoE, mesh: DeviceMesh) -> int:
    """Drop the other ranks' experts, and return how many are left.

    transformers' module then computes this rank's experts, numbered from 0, with whichever kernel it prefers.
    """
    for name, whole in list(moe.experts.named_parameters()):
        own = whole.detach().chunk(mesh.size())[mesh.get_local_rank()].clone()
        setattr(moe.experts, name, nn.Parameter(own, whole.requires_grad))
    moe.set_expert_count(len(own))
    return len(own)


class ParallelMoE:
    """The `forward` of a mixture of experts. An expert takes any number of tokens, so none is dropped."""

    def __init__(self, moe: MoE, own_experts: int, mesh: DeviceMesh) -> None:
        self._moe = moe
        self._own_experts = own_experts
        self._group = mesh.get_group()

    def __call__(self, hidden_states: Tensor, *router_args: object, **router_kwargs: object) -> Tensor:
        tokens, held, shared_expert = hidden_states.flatten(0, -2), self._own_experts, self._moe.shared
        _, weights, chosen = self._moe.route(hidden_states, *router_args, **router_kwargs)
        # One row for each of a token's experts, in the experts' order, and so in their ranks'.
        experts, order = chosen.flatten().sort(stable=True)
        rows = [_Spread.apply(tokens, order), weights.flatten()[order, None], (experts % held).int()[:, None]]  # type: ignore[no-untyped-call]
        sent, received = self._splits(experts, rows)

        # A shared expert computes half of the tokens during each of the two exchanges.
        first, second = tokens.tensor_split(2)
        dispatch = start_exchange(rows, sent, received, self._group)
        del rows
        shared = [] if shared_expert is None else [shared_expert(first)]
        combine = start_exchange([self._compute(*dispatch.wait())], received, sent, self._group)
        shared += [] if shared_expert is None else [shared_expert(second)]
        routed: Tensor = _Collect.apply(combine.wait()[0], order, len(tokens))  # type: ignore[no-untyped-call]
        output = routed + torch.cat(shared) if shared else routed
        return output.view_as(hidden_states)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _splits(self, experts: Tensor, rows: list[Tensor]) -> tuple[list[int], list[int]]:
        """The host waits for the device here: a collective takes its sizes as numbers."""
        bounds = torch.arange(self._group.size() + 1, device=experts.device) * self._own_experts
        sent = torch.searchsorted(experts, bounds).diff().tolist()
        return sent, incoming_splits(rows, sent, self._group)

    def _compute(self, tokens: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        # transformers' experts raise without tokens, and a rank must not miss their collectives. So pad one row.
        if filled := len(tokens) == 0:
            tokens, weights, experts = (pad(tensor, (0, 0, 0, 1)) for tensor in (tokens, weights, experts))
        output: Tensor = self._moe.experts(tokens, experts.long(), weights)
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
