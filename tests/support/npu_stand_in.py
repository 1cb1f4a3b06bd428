"""torch_npu's DSA kernels on a CPU: the vendor's own schemas, with plain code that keeps to its documented rules.

The wheel is only read. Installed where there is no CANN, it breaks `import torch`.
"""

import functools
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import torch
from filelock import FileLock

CALLS = []
"""The name, the query ends and the key ends of each call."""
_CACHE = Path(__file__).parents[2] / ".cache" / "torch-npu"


def _schemas():
    _CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(_CACHE / "lock"):
        if not any(_CACHE.glob("*.whl")):
            target = ["--python-version", "3.11", "--platform", "manylinux_2_28_x86_64", "--only-binary", ":all:"]
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", _CACHE]
            subprocess.run([*pip, *target, "torch-npu==2.13.0"], check=True)
    with zipfile.ZipFile(next(_CACHE.glob("*.whl"))) as wheel:
        text = wheel.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").decode()
    return {name: name + rest for name, rest in re.findall(r"func: (npu_\w+)(\(.*)", text)}


@functools.cache
def install():
    library, schemas = torch.library.Library("npu", "FRAGMENT"), _schemas()
    for kernel in _KERNELS:
        library.define(schemas[kernel.__name__])
        library.impl(kernel.__name__, _bound(kernel), "CompositeImplicitAutograd")
    return library


def _bound(kernel):
    """Calls `kernel` with every argument of the schema by name, defaults too."""

    def run(*args, **kwargs):
        arguments = getattr(torch.ops.npu, kernel.__name__).default._schema.arguments
        named = {a.name: a.default_value for a in arguments} | dict(
            zip((a.name for a in arguments), args, strict=False)
        )
        named |= kwargs
        assert all(value.is_contiguous() for value in named.values() if torch.is_tensor(value))
        assert named["sparse_mode"] == 3
        assert all(value == "TND" for name, value in named.items() if "layout" in name and name != "softmax_layout")
        ends = [value for name, value in named.items() if name.startswith("actual_seq")]
        assert all(end.dtype == torch.int32 for end in ends if torch.is_tensor(end))
        query_ends, key_ends = (end.tolist() if torch.is_tensor(end) else end for end in ends)
        assert (query_ends[-1], key_ends[-1]) == tuple(len(tensor) for tensor in args[:2])
        assert len(query_ends) <= 256
        assert key_ends[-1] <= 128 * 1024
        assert args[0].dtype in (torch.float16, torch.bfloat16)
        CALLS.append((kernel.__name__, query_ends, key_ends))
        return kernel(query_ends, *lower_right_mask(query_ends, key_ends), **named)

    return run


def lower_right_mask(query_ends, key_ends):
    """Who sees whom in a call, and each query's first key."""
    visible, first = torch.zeros(query_ends[-1], key_ends[-1], dtype=torch.bool), []
    for q0, q1, k0, k1 in zip([0, *query_ends], query_ends, [0, *key_ends], key_ends, strict=False):
        visible[q0:q1, k0:k1] = torch.ones(q1 - q0, k1 - k0).tril((k1 - k0) - (q1 - q0)).bool()
        first += [k0] * (q1 - q0)
    return visible, torch.tensor(first)[:, None]


def _scores(query, key, weights):
    assert query.shape[1] in (8, 16, 32, 64)
    assert (query.shape[2], key.shape[1:], weights.dtype) == (128, (1, 128), query.dtype)
    return torch.einsum("si,sit->st", weights.float(), (query.float() @ key[:, 0].float().T).relu())


def _probabilities(query, key, visible, scale):
    logits = scale * torch.einsum("sgnd,tgd->sgnt", query.float().unflatten(1, (key.shape[1], -1)), key.float())
    logits = logits.masked_fill(~visible[:, None, None], -torch.inf)
    top = logits.amax(3).detach()
    return logits.softmax(3), top, (logits - top[..., None]).exp().sum(3).detach()


def _selected(indices, visible, first):
    """As the vendor does: it reads as many indices as the query has keys, whatever they are."""
    assert indices.dtype == torch.int32
    assert indices.shape[1:] in [(1, topk) for topk in range(1024, 8193, 1024)]
    read = torch.arange(indices.shape[2]) < visible.sum(1, keepdim=True)
    assert torch.equal(read, indices[:, 0] >= 0)
    chosen = torch.zeros(visible.shape).scatter_add(1, (indices[:, 0] + first) * read, read.float()) > 0
    assert not (chosen & ~visible).any()
    return chosen


def npu_lightning_indexer(_, visible, first, query, key, weights, sparse_count, **__):
    scores = torch.nn.functional.pad(
        _scores(query, key, weights).masked_fill(~visible, -torch.inf), (0, sparse_count), value=-torch.inf
    )
    best, rows = scores.topk(sparse_count)
    return (rows - first).masked_fill(best == -torch.inf, -1).int()[:, None], query.new_empty(0)


def npu_sparse_flash_attention(_, visible, first, query, key, value, query_rope, key_rope, **named):
    assert (named["attention_mode"], named["return_softmax_lse"], named["sparse_block_size"]) == (2, True, 1)
    assert (key.shape[1:], key_rope.shape[1:]) == ((1, 512), (1, 64))
    assert torch.equal(key, value)
    chosen = _selected(named["sparse_indices"], visible, first)
    joined = torch.cat([query, query_rope], 2), torch.cat([key, key_rope], 2)
    weights, top, total = _probabilities(*joined, chosen, named["scale_value"])
    return (weights[:, 0] @ value[:, 0].float()).to(query.dtype), top.transpose(0, 1), total.transpose(0, 1)


def npu_fusion_attention(ends, visible, _, query, key, value, head_num, atten_mask, scale, **__):
    assert (query.shape[1:], key.shape[1:], value.shape[1:]) == ((head_num, 192), (head_num, 192), (head_num, 128))
    assert torch.equal(atten_mask, torch.ones(2048, 2048).triu(1).bool())
    weights, *stats = _probabilities(query, key, visible, scale)
    output = torch.einsum("snt,tnd->snd", weights[:, :, 0], value.float()).to(query.dtype)
    packed = (torch.cat([part[..., 0].T.flatten() for part in each.tensor_split(ends[:-1])]) for each in stats)
    return output, *(each.view(-1, head_num, 1).repeat(1, 1, 8) for each in packed), query.new_empty(0), 0, 0, 0


def npu_dense_lightning_indexer_softmax_lse(_, visible, __, query_index, key_index, weights, **___):
    scores = _scores(query_index, key_index, weights).masked_fill(~visible, -torch.inf)
    return scores.amax(1)[None], (scores - scores.amax(1, keepdim=True)).exp().sum(1)[None]


def _loss(visible, named):
    """From the statistics that it is given, with its gradients worked out by hand."""
    query, key = (torch.cat([named[side], named[f"{side}_rope"]], 2) for side in ("query", "key"))
    assert query.shape[1] in (32, 64, 128)
    weights, top, total = _probabilities(query, key, visible, named["scale_value"])
    given = [named[name].transpose(0, 1) for name in ("softmax_max", "softmax_sum")]
    target = (weights * ((top - given[0]).exp() * total / given[1])[..., None]).mean((1, 2))
    index = [named[name] for name in ("query_index", "key_index", "weights")]
    scores = _scores(*index).masked_fill(~visible, -1e30)
    if "softmax_max_index" in named:
        log_predicted = scores - (named["softmax_max_index"] + named["softmax_sum_index"].log()).T
    else:
        log_predicted = scores.log_softmax(1)
    heads, keys, head_weights = index[0].float(), index[1][:, 0].float(), index[2].float()
    products, d_scores = (heads @ keys.T).relu(), log_predicted.exp() - target
    d_products = products.sign() * d_scores[:, None] * head_weights[..., None]
    d_key = torch.einsum("sit,sid->td", d_products, heads)[:, None]
    gradients = (d_products @ keys, d_key, torch.einsum("sit,st->si", products, d_scores))
    return *(each.to(query.dtype) for each in gradients), (target.xlogy(target) - target * log_predicted).sum()[None]


def npu_sparse_lightning_indexer_grad_kl_loss(ends, visible, first, **named):
    assert ends[-1] <= 8 * 1024
    return _loss(_selected(named["sparse_indices"], visible, first), named)


def npu_dense_lightning_indexer_grad_kl_loss(_, visible, __, **named):
    assert named["key"].shape[1:] == (named["query"].shape[1], 128)
    return _loss(visible, named)


_KERNELS = [kernel for name, kernel in globals().items() if name.startswith("npu_")]
