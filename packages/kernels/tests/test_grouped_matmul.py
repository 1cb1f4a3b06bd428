"""Each way to run a grouped matmul, against a linear for each group."""

import pytest
import torch

from longshard.kernels import cpu_matmuls, grouped_matmul
from longshard.kernels.grouped_matmul import Groups, grouped_linear
from tests.support import npu_stand_in
from tests.support.compare import assert_near


@pytest.mark.parametrize("sizes", [[8, 0, 16, 8], [5]], ids=str)
@pytest.mark.parametrize("way", ["loop", "sizes unknown", "upcast", "cuda", "ascend"])
def test_the_output_and_the_gradients_equal_those_of_a_linear_for_each_group(way, sizes, monkeypatch):
    monkeypatch.setattr(cpu_matmuls, "_native_dtypes", lambda: (way != "upcast",) * 2)
    monkeypatch.setattr(grouped_matmul, "_has_cuda_kernel", lambda *_: way == "cuda")
    monkeypatch.setattr(grouped_matmul, "has_ascend_kernel", lambda _: way == "ascend")
    if way == "ascend":
        npu_stand_in.install()
    inputs = [torch.randn(shape).bfloat16().requires_grad_() for shape in [(sum(sizes), 16), (len(sizes), 24, 16)]]
    rows, weight = (each.float() for each in inputs)
    expected = torch.cat([part @ matrix.T for part, matrix in zip(rows.split(sizes), weight, strict=True)])
    d_output = torch.randn_like(expected).bfloat16()
    wanted = torch.autograd.grad(expected, inputs, d_output.float())

    groups = Groups(torch.tensor(sizes).cumsum(0).int(), None if way == "sizes unknown" else sizes)
    assert_near(grouped_linear(*inputs, groups), expected, 4e-3)
    for backward_only in (False, True):
        found = torch.autograd.grad(grouped_linear(*inputs, groups, backward_only=backward_only), inputs, d_output)
        for ours, theirs in zip(found, wanted, strict=True):
            assert_near(ours, theirs, 4e-3)
