"""What the operators ask of the host."""

import pytest
import torch

from longshard import kernels
from longshard.kernels import tiled
from longshard.kernels.custom_ops import operators, registration
from longshard.kernels.problems import Kernels
from tests.support.dsa_inputs import dsa_layer, latent_inputs, latent_layer, leaves, random_inputs, with_gradients


@pytest.mark.parametrize("topk", [9, None], ids=["sparse", "dense"])
def test_off_a_cpu_the_host_reads_no_value(topk, monkeypatch):
    """Meta tensors hold none, so whatever would wait for an accelerator raises. Here they run the real code."""

    def register(name, compute, _blank):
        return registration.register(f"{name}_on_meta_{topk}", compute, compute)

    for module in ("attention", "latent", "losses", "selection"):
        monkeypatch.setattr(f"longshard.kernels.custom_ops.{module}.register", register)
    sparse = Kernels(tiled.sparse.forward, tiled.sparse.backward, tiled.losses.sparse_loss)
    dense = Kernels(tiled.dense.forward, tiled.dense.backward, tiled.losses.dense_loss)
    backend = operators.CustomOperators("", tiled.selection.select, tiled.selection.softmax_stats, sparse, dense)
    monkeypatch.setitem(kernels.choice._PORTABLE, "torch", backend)
    for layer, tensors in ((dsa_layer, random_inputs(200)), (latent_layer, latent_inputs(200))):
        x = leaves({name: tensor.to("meta") for name, tensor in tensors.items()})
        assert with_gradients(layer(kernels, x, topk=topk), x)["d_key"].shape == x["key"].shape


def test_fast_cpu_products_stay_in_fp32():
    first, second = torch.randn(2, 300, 300).unbind()
    with kernels.fast_cpu_products():
        found = first @ second
    torch.testing.assert_close(found, (first.double() @ second.double()).float(), rtol=0, atol=2e-4)


def test_fast_cpu_products_restore_the_setting_that_they_change(monkeypatch):
    monkeypatch.setattr(kernels.cpu_matmuls, "_stays_exact", lambda: True)  # on any processor
    setting = torch.backends.mkldnn.matmul
    before = setting.fp32_precision
    with kernels.fast_cpu_products():
        assert setting.fp32_precision != before
    assert setting.fp32_precision == before
