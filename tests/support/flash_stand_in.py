"""torch's two FlashAttention operators on a CPU: torch's own schemas, and plain code that keeps to the kernels' rules.

The rules are the checks of `mha_varlen_fwd` and `mha_varlen_bwd` in torch's `flash_api.cpp`, and what those assume
without a check. It rounds where the kernels do. Where there is a GPU, the tests run the real kernels instead.
"""

import functools
from itertools import pairwise

import torch

from longshard.kernels import flash


def use(monkeypatch):
    """Let the `flash` backend run in this test, on the stand-in if there is no GPU."""
    if not torch.cuda.device_count():
        install()
        monkeypatch.setattr(flash, "has_kernels", lambda _: True)


@functools.cache
def install():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    return library


def _forward(query, key, value, query_starts, key_starts, max_q, max_k, dropout, is_causal, debug_mask, *, scale):
    assert not debug_mask
    output, lse = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for rows, keys in _segments(query, key, value, query_starts, key_starts, max_q, max_k, dropout):
        logits = _logits(query[rows], key[keys], is_causal, scale)
        exponentials = (logits - logits.amax(2, keepdim=True)).exp()
        weighted = _rounded(exponentials, query) @ _by_head(value[keys], query)
        output[rows], lse[:, rows] = (weighted / exponentials.sum(2, keepdim=True)).transpose(0, 1), logits.logsumexp(2)
    return output, lse, torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64), query.new_empty(0)


def _backward(d_output, query, key, value, output, lse, *arguments, scale):
    *sizes, is_causal, _rng_state, _unused = arguments
    assert d_output.shape == output.shape == query.shape
    assert d_output.dtype == output.dtype == query.dtype
    assert (lse.shape, lse.dtype, lse.is_contiguous()) == ((query.shape[1], len(query)), torch.float32, True)
    d_query = torch.empty_like(query)
    d_keys, d_values = (key.new_empty(len(key), *query.shape[1:]) for _ in range(2))
    for rows, keys in _segments(query, key, value, *sizes):
        probabilities = (_logits(query[rows], key[keys], is_causal, scale) - lse[:, rows, None]).exp()
        d_out = _by_head(d_output[rows], query)
        delta = (d_out * _by_head(output[rows], query)).sum(2, keepdim=True)
        d_logits = _rounded(probabilities * (d_out @ _by_head(value[keys], query).mT - delta), query)
        d_query[rows] = scale * (d_logits @ _by_head(key[keys], query)).transpose(0, 1)
        d_keys[keys] = scale * (d_logits.mT @ _by_head(query[rows], query)).transpose(0, 1)
        d_values[keys] = (_rounded(probabilities, query).mT @ d_out).transpose(0, 1)
    return d_query, *(each.unflatten(1, (key.shape[1], -1)).sum(2) for each in (d_keys, d_values))


def _segments(query, key, value, query_starts, key_starts, max_q, max_k, dropout):
    heads, width = query.shape[1:]
    assert query.dtype == key.dtype == value.dtype in (torch.float16, torch.bfloat16)
    assert key.shape == value.shape == (len(key), key.shape[1], width)
    assert (heads % key.shape[1], width % 8, dropout) == (0, 0, 0)
    assert 0 < width <= 256
    for tensor in (query, key, value):  # they are read 16 bytes at a time
        assert (tensor.stride(2), tensor.stride(1) % 8, tensor.stride(0) % 8, tensor.data_ptr() % 16) == (1, 0, 0, 0)
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert (query_starts[0], key_starts[0], query_starts[-1], key_starts[-1]) == (0, 0, len(query), len(key))
    assert 0 < query_starts.diff().min() <= query_starts.diff().max() <= max_q
    assert 0 < key_starts.diff().min() <= key_starts.diff().max() <= max_k
    assert max_q > 1 or heads == key.shape[1]  # or the log-sum-exp has another shape
    sides = ([slice(*pair) for pair in pairwise(starts.tolist())] for starts in (query_starts, key_starts))
    return zip(*sides, strict=True)


def _by_head(tensor, query):
    """`[N, tokens, width]` in fp32."""
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], 1).transpose(0, 1)


def _logits(query, key, is_causal, scale):
    assert scale > 0  # the kernel takes the maximum before it scales
    logits = scale * _by_head(query, query) @ _by_head(key, query).mT
    if not is_causal:
        return logits
    assert len(query) <= len(key)
    return logits.masked_fill(torch.ones_like(logits[0]).triu(len(key) - len(query) + 1).bool(), -torch.inf)


def _rounded(tensor, like):
    return tensor.to(like.dtype).float()
