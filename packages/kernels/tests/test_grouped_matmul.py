"""Each way to run a grouped matmul, against a linear for each group."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from longshard.kernels import cpu_matmuls, grouped_matmul
from longshard.kernels.grouped_matmul import Groups, grouped_linear
from tests.support import npu_stand_in
from tests.support.compare import assert_near


def leaving_empty_groups_unwritten(grouped_mm, left, right, offs):
    output = grouped_mm(left, right, offs=offs)
    if right.ndim == 2:
        output[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
    return output


@pytest.mark.parametrize("sizes", [[8, 0, 16, 8], [0, 3, 131, 1, 0], [5]], ids=str)
@pytest.mark.parametrize("way", ["loop", "sizes unknown", "upcast", "cuda", "cuda, sizes unknown", "ascend"])
def test_the_output_and_the_gradients_equal_those_of_a_linear_for_each_group(way, sizes, monkeypatch):
    monkeypatch.setattr(cpu_matmuls, "_native_dtypes", lambda: (way != "upcast",) * 2)
    device = "cuda" if "cuda" in way and torch.cuda.device_count() else "cpu"
    if device == "cpu":
        monkeypatch.setattr(grouped_matmul, "_has_cuda_kernel", lambda *_: "cuda" in way)
        monkeypatch.setattr(functional, "grouped_mm", partial(leaving_empty_groups_unwritten, functional.grouped_mm))
    monkeypatch.setattr(grouped_matmul, "has_ascend_kernel", lambda _: way == "ascend")
    if way == "ascend":
        npu_stand_in.install()
    shapes = [(sum(sizes), 16), (len(sizes), 24, 16)]
    inputs = [torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in shapes]
    rows, weight = (each.float() for each in inputs)
    expected = torch.cat([part @ matrix.T for part, matrix in zip(rows.split(sizes), weight, strict=True)])
    d_output = torch.randn_like(expected).bfloat16()
    wanted = torch.autograd.grad(expected, inputs, d_output.float())

    groups = Groups(torch.tensor(sizes, device=device).cumsum(0).int(), None if "sizes unknown" in way else sizes)
    assert_near(grouped_linear(*inputs, groups), expected, 4e-3)
    for backward_only in (False, True):
        found = torch.autograd.grad(grouped_linear(*inputs, groups, backward_only=backward_only), inputs, d_output)
        for ours, theirs in zip(found, wanted, strict=True):
            assert_near(ours, theirs, 4e-3)
