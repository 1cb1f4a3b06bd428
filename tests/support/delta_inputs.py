"""Inputs for the gated delta rule, and its results with their gradients."""

import torch
from torch.nn.functional import normalize

NAMES = ("query", "key", "value", "log_decay", "beta")


def delta_inputs(*tokens, by_channel, key_heads=2, heads=4, width=12, value_width=20, dtype=torch.float32, rate=0.02):
    """`tokens` is `S` or `B, S`. The decay is slow by default: a state that is soon forgotten would hide faults."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(*tokens, *shape, generator=generator)

    vectors = (
        normalize(draw(key_heads, width), dim=-1),
        normalize(draw(key_heads, width), dim=-1),
        draw(heads, value_width),
    )
    scalars = -rate * (draw(heads, width) if by_channel else draw(heads)).abs(), draw(heads).sigmoid() / 2
    wide = torch.promote_types(dtype, torch.float32)
    return dict(zip(NAMES, [*(each.to(dtype) for each in vectors), *(each.to(wide) for each in scalars)], strict=True))


def noise_like(tensor):
    """Fixed values, which bf16 holds exactly."""
    return torch.arange(tensor.numel()).view(tensor.shape).sin().bfloat16().to(tensor)


def with_gradients(function, inputs):
    """Call `function(**inputs)`, which returns an output and maybe a state. Return those and the gradients, by name."""
    leaves = {name: each.detach().requires_grad_() for name, each in inputs.items()}
    results = {
        name: each for name, each in zip(("output", "state"), function(**leaves), strict=True) if each is not None
    }
    gradients = torch.autograd.grad([*results.values()], [*leaves.values()], [*map(noise_like, results.values())])
    return {name: each.detach() for name, each in (results | dict(zip(leaves, gradients, strict=True))).items()}
