"""Each way to upcast a packed weight, against the formats' definitions, and the matmuls that use it."""

from unittest import mock

import pytest
import torch

from longshard.kernels import grouped_matmul, unpacking
from longshard.kernels.fused import unpacking as fused
from longshard.kernels.grouped_matmul import Groups, grouped_linear
from longshard.kernels.packing import Packing
from longshard.kernels.tiled import unpacking as portable

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def random_packed(rows, packing):
    """Return rows with every finite code, and the values that they stand for."""
    codes = torch.randperm(rows * packing.code_bytes).byte().view(rows, -1)
    if packing.bits == 8:
        codes[codes | 128 == 255] = 0
        numbers = codes.view(torch.float8_e4m3fn).float()
    else:
        numbers = torch.cat([E2M1, -E2M1])[torch.stack([codes & 15, codes >> 4], 2).flatten(1).long()]
    exponents = torch.randint(115, 127, (rows, packing.blocks))
    exponents[0, 0] = 0
    factors = 2.0 ** (exponents - 127) * (1 if packing.factor_size == 1 else 1 + torch.rand(exponents.shape))
    values = numbers * factors.repeat_interleave(packing.block, 1)[:, : packing.columns]
    return packing.pack(codes, exponents.byte() if packing.factor_size == 1 else factors), values.to(packing.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("bits", "columns", "block", "factor_size"),
    [(8, 576, 128, 4), (8, 64, 16, 1), (8, 22, 16, 4), (4, 1056, 32, 1), (4, 64, 32, 4)],
)
@pytest.mark.parametrize("backend", ["torch", "numba", "triton"])
def test_every_code_is_upcast_exactly(backend, bits, columns, block, factor_size, dtype):
    packing = Packing(bits=bits, columns=columns, block=block, factor_size=factor_size, dtype=dtype)
    packed, expected = random_packed(19 if backend == "triton" else 700, packing)
    module, device = {"torch": portable, "numba": fused}.get(backend), "cpu"
    if module is None:
        from longshard.kernels.triton import unpacking as module

        device = "cuda" if torch.cuda.is_available() else "cpu"
    module.unpack(packed.to(device), packing, found := torch.empty_like(expected, device=device))
    assert torch.equal(found.cpu(), expected)


def test_a_kernel_that_is_wrong_is_replaced():
    packed, expected = random_packed(
        4, packing := Packing(bits=8, columns=64, block=32, factor_size=4, dtype=torch.float32)
    )
    unpacking._fastest.cache_clear()
    with (
        mock.patch("longshard.kernels.fused.unpack", lambda _packed, _packing, output: output.zero_()),
        pytest.warns(RuntimeWarning, match="numba backend upcasts FP8 wrongly"),
    ):
        assert torch.equal(unpacking.unpacked(packed, packing, torch.float32), expected)
    unpacking._fastest.cache_clear()


@pytest.mark.parametrize("matrices_at_once", [1, 2, 5])
@pytest.mark.parametrize("knows_sizes", [True, False])
def test_a_grouped_matmul_upcasts_a_few_matrices_at_a_time_and_saves_none(monkeypatch, matrices_at_once, knows_sizes):
    sizes, packing = [3, 5, 0, 0, 4], Packing(bits=4, columns=64, block=32, factor_size=1, dtype=torch.float32)
    packed, values = (each.unflatten(0, (5, 8)) for each in random_packed(40, packing))
    groups, rows = Groups(torch.tensor(sizes).cumsum(0).int(), sizes if knows_sizes else None), torch.randn(12, 64)
    monkeypatch.setattr(grouped_matmul, "_matrices_at_once", lambda *_: matrices_at_once)
    d_output, saved = torch.randn(12, 8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.dtype) or each, lambda each: each):
        found = grouped_linear(rows.requires_grad_(), packed, groups, packing=packing)
    expected = grouped_linear(rows, values, groups)
    assert torch.float32 not in saved
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, rows, d_output) for each in (found, expected)))
