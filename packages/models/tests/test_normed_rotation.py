import torch

from longshard.dsa.attention import merging
from longshard.models.attention.normed_rotation import normed_rotation
from longshard.models.rope import rotate_last_pairs


def test_it_equals_a_norm_and_a_scaled_rotation_in_any_pieces(monkeypatch):
    monkeypatch.setattr(merging, "_CPU_VALUES", 100)
    heads, probe = torch.randn(2, 2, 5, 3, 8, dtype=torch.float64)
    turns = torch.randn(1, 5, 2, dtype=torch.float64).repeat_interleave(2, 2)
    angles, heads = (1.3 * turns.cos(), 1.3 * turns.sin()), heads.requires_grad_()
    plain = rotate_last_pairs(torch.nn.functional.rms_norm(heads, [8], eps=0.1), angles)
    fused = normed_rotation(heads, angles, 0.1)
    torch.testing.assert_close(fused, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each, heads, probe) for each in (fused, plain)))
