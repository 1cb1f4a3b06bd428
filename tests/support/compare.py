"""Compare tensors as a whole."""

from torch.distributed.tensor import DTensor

BF16_TOLERANCE = 1.5e-2
"""For a kernel's results and gradients in bf16, where each rounding alone is off by up to 0.4%."""


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def relative_error(actual, expected):
    actual, expected = whole(actual).double(), whole(expected).double()
    assert actual.shape == expected.shape
    # The floor keeps rounding noise from counting as everything when the answer is zero.
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-2))


def assert_near(actual, expected, tolerance=1e-4, name=""):
    error = relative_error(actual, expected)
    assert error <= tolerance, f"{name} is off by {error:.2e} of its norm"


def assert_same_gradients(model, expected, tolerance=1e-4):
    """`expected` names the parameters that train. No other may have a gradient."""
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert found.keys() == expected.keys()
    for name, gradient in found.items():
        assert_near(gradient, expected[name], tolerance, name)
