"""DeepSeek-V4's real widths on the tuned backends: Triton, in its interpreter if there is no GPU, and Numba."""

import pytest
import torch

from longshard import kernels
from longshard.dsa.attention import windowed
from longshard.kernels import choice
from tests.support.compare import BF16_TOLERANCE, assert_near
from tests.support.windowed_inputs import WindowedLayer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")


@pytest.mark.parametrize("form", ["selected", "listed", "dense"])
@pytest.mark.parametrize("backend", ["numba", "triton"])
def test_every_operator_runs_on_the_backend_and_equals_the_reference(backend, form, monkeypatch):
    pytest.importorskip(backend)
    device = "cuda" if backend == "triton" and torch.cuda.device_count() else "cpu"
    interpreted = backend == "triton" and device == "cpu"
    monkeypatch.setattr(choice, "_CHOICES", {})
    if interpreted:
        pytest.importorskip("tests.support.triton_interpreter").install()
        monkeypatch.setattr(choice, "_failed_check", lambda *_: None)  # the first-use check would take minutes
    if form == "dense":
        monkeypatch.setattr(windowed, "_QUERY_BYTES_AN_INDEX", 2**30)
    # Each head is one more run of the same dense program.
    sizes = {"queries": 2, "tokens": 150, "rate": 4}
    sizes |= {"heads": 2} if interpreted and form == "dense" else {}

    monkeypatch.setitem(choice._FOR_DEVICE, device, [backend])
    layer = WindowedLayer.of(**sizes, dtype=torch.bfloat16, device=device)
    indices = layer.select() if form == "selected" else None
    found = layer.results(indices)
    assert {each.backend for each in kernels.backend_choices()} == {backend}

    monkeypatch.setitem(choice._FOR_DEVICE, device, ["reference"])
    expected = WindowedLayer.of(**sizes, dtype=torch.float32, device=device).results(indices)
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours, theirs, BF16_TOLERANCE)
