"""A compiled layer traces these functions. torch 2.11 gives zero gradients for some forms of a custom backward."""

from types import SimpleNamespace

import pytest
import torch

from longshard.dsa.attention.merging import merge_attention
from longshard.models.attention.normed_rotation import normed_rotation
from longshard.models.layers import hyper_connections
from longshard.models.layers.rms_norm import rms_norm
from tests.support.compare import assert_near

HEADS = (1, 3, 2, 4)
ANGLES = (torch.full((1, 3, 2), 0.6), torch.full((1, 3, 2), 0.8))


def norm(downcasts_last):
    return lambda x, weight: rms_norm(
        SimpleNamespace(weight=weight, variance_epsilon=1e-6), x, downcasts_last=downcasts_last
    )


CASES = {
    "norm": (norm(False), HEADS, (4,)),
    "norm that downcasts last": (norm(True), HEADS, (4,)),
    "normed rotation": (lambda heads: normed_rotation(heads, ANGLES, 1e-6), HEADS),
    "normed linear": (lambda x, weight: hyper_connections._NormedLinear.apply(x, weight, 1e-6), HEADS, (5, 8)),
    "sinkhorn": (lambda matrices: hyper_connections._Sinkhorn.apply(matrices, [-1, -2], 1e-6), (1, 3, 4, 4)),
    "sum of streams": (lambda x, weights: hyper_connections._WeightedSum.apply(x, weights), HEADS, HEADS[:3]),
    "merge": (lambda x, lse, sinks: merge_attention([x, x * x], [lse, -lse], sinks)[0], HEADS, HEADS[:3], (2,)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_gradients_are_the_same_when_compiled(case):
    function, *shapes = CASES[case]
    torch.manual_seed(0)
    inputs = [torch.rand(shape, requires_grad=True) for shape in shapes]
    torch.compiler.reset()
    eager, compiled = function(*inputs), torch.compile(function, backend="aot_eager")(*inputs)
    incoming = torch.randn_like(eager)
    gradients = (torch.autograd.grad(output, inputs, incoming) for output in (compiled, eager))
    for found, expected in zip(*gradients, strict=True):
        assert_near(found, expected, 1e-4)
