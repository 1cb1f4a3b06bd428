"""Linear attention on a CPU, beside transformers' own: the gated delta rule, and a model of such layers."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.models.glm5_next.modeling_glm5_next import chunk_kimi_delta_attention
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from longshard import kernels
from tests.support.compare import relative_error
from tests.support.delta_inputs import delta_inputs
from tests.support.hybrid_models import LINEAR, randomized

from .measure import check, distance, measure, on_ranks
from .scaling import memory_growth
from .step import Setup, run_step
from .stock import compare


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


def hybrid(
    tokens: int = 8192, hidden: int = 512, mlp: int = 1024, key_heads: int = 16, heads: int = 16, repeats: int = 1
) -> None:
    """A step of a Qwen3.5 with two linear layers, in fp32: beside transformers, on 2 ranks, and from 4K to 40K tokens.

    The default widths and heads are those of the other benchmarks' model. A rank has one thread, and one document.
    """
    shape = {"hidden_size": hidden, "intermediate_size": mlp}
    shape |= {"linear_num_key_heads": key_heads, "linear_num_value_heads": heads}
    ours = Setup(tokens, "base", later_steps=2, build=partial(_linear_model, shape))
    cases = {"transformers": ours._replace(stage=None, later_steps=1), "longshard": ours}
    expected, found = (step.gradient for step in compare("torch.float32", cases, repeats).values())
    check("the gradients differ from transformers' by", distance(found, expected), 1e-3)

    runs = [[on_ranks(count, run_step, ours)[0] for count in (1, 2)] for _ in range(repeats)]
    one, two = (min(min(step.later_seconds) for step in steps) for steps in zip(*runs, strict=True))
    print(f"{one:.2f} s on 1 rank, and {two:.2f} s on 2: {one / two:.2f}x faster")
    check("the gradients of 2 ranks differ by", distance(runs[0][1].gradient, expected), 1e-3)
    memory_growth(ours._replace(tokens=4096, later_steps=0), 40960)


def _linear_model(shape: dict[str, int], dtype: torch.dtype) -> PreTrainedModel:
    torch.manual_seed(0)
    layers = {"num_hidden_layers": 2, "layer_types": [LINEAR] * 2}
    config = AutoConfig.for_model("qwen3_5_text", vocab_size=256, use_cache=False, **layers, **shape)
    return randomized(AutoModelForCausalLM.from_config(config)).to(dtype)
