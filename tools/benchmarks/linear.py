"""The gated delta rule on a CPU, beside transformers' own functions."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers.models.glm5_next.modeling_glm5_next import chunk_kimi_delta_attention
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from longshard import kernels
from tests.support.compare import relative_error
from tests.support.delta_inputs import delta_inputs

from .measure import check, measure


def delta_rule(
    tokens: int = 4096, key_heads: int = 2, heads: int = 6, width: int = 128, by_channel: bool = False, repeats: int = 3
) -> None:
    """Forward and backward of the gated delta rule on one thread in fp32, for one document.

    The defaults are an eighth of Qwen3.5-27B's heads. With --by-channel, each channel has its own decay, as in Kimi's
    and GLM's models. Every case normalizes the query and the key. Each time is the best of REPEATS.
    """
    torch.set_num_threads(1)
    sizes = {"key_heads": key_heads, "heads": heads, "width": width, "value_width": width}
    inputs = [each.requires_grad_() for each in delta_inputs(1, tokens, by_channel=by_channel, **sizes).values()]
    stock = chunk_kimi_delta_attention if by_channel else torch_chunk_gated_delta_rule

    def theirs(query: Tensor, key: Tensor, *others: Tensor) -> Tensor:
        query, key = (each.repeat_interleave(heads // key_heads, 2) for each in (query, key))
        return stock(query, key, *others, use_qk_l2norm_in_kernel=True)[0]

    def ours(backend: str, query: Tensor, key: Tensor, *others: Tensor) -> Tensor:
        query, key = normalize(query, dim=3) * width**-0.5, normalize(key, dim=3)
        return kernels.delta_rule(query, key, *others, backend=backend)[0]

    def step(function: Callable[..., Tensor]) -> list[Tensor]:
        output = function(*inputs)
        return [output.detach(), *torch.autograd.grad(output, inputs, inputs[2].detach())]

    cases = {"transformers": theirs, "torch": partial(ours, "torch"), "numba": partial(ours, "numba")}
    expected, *results = map(step, cases.values())
    error = max(relative_error(*pair) for found in results for pair in zip(found, expected, strict=True))
    check("the outputs and gradients differ from transformers' by", error, 1e-4)
    # In turns, so that all meet the same disturbances.
    rounds = [[measure(partial(step, function)).seconds for function in cases.values()] for _ in range(repeats)]
    seconds = [min(times) for times in zip(*rounds, strict=True)]
    print(f"{'':14}seconds  times as fast")
    for name, time in zip(cases, seconds, strict=True):
        print(f"{name:14}{time:7.3f}{seconds[0] / time:15.1f}")
