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
_HALF = ("query", "key", "value", "query_rope", "key_rope", "query_index", "key_index", "weights")
_TOPKS = range(1024, 8193, 1024)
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
    for name, kernel in KERNELS.items():
        library.define(schemas[name])
        library.impl(name, _bound(kernel), "CPU")
    return library


def _bound(kernel):
    """Calls `kernel` with every argument of the schema by name, defaults too."""

    def run(*args, **kwargs):
        arguments = getattr(torch.ops.npu, kernel.__name__).default._schema.arguments
        named = {a.name: a.default_value for a in arguments} | dict(
            zip((a.name for a in arguments), args, strict=False)
        )
        named |= kwargs
        if kernel is npu_grouped_matmul:
            return kernel(**named)
        assert all(value.is_contiguous() for value in named.values() if torch.is_tensor(value))
        assert named["sparse_mode"] == 3
        assert all(value == "TND" for name, value in named.items() if "layout" in name)
        ends = [value for name, value in named.items() if name.startswith("actual_seq")]
        assert all(end.dtype == torch.int32 for end in ends if torch.is_tensor(end))
        query_ends, key_ends = (end.tolist() if torch.is_tensor(end) else end for end in ends)
        assert (query_ends[-1], key_ends[-1]) == tuple(len(tensor) for tensor in args[:2])
        assert len(query_ends) <= 256
        assert key_ends[-1] <= (8 * 1024**2 if kernel is npu_lightning_indexer else 128 * 1024)
        assert {named[name].dtype for name in _HALF if named.get(name) is not None} in ({torch.half}, {torch.bfloat16})
        CALLS.append((kernel.__name__, query_ends, key_ends))
        return kernel(*lower_right_mask(query_ends, key_ends), **named)

    return run


def lower_right_mask(query_ends, key_ends):
    """Who sees whom in a call, and each query's first key."""
    visible, first = torch.zeros(query_ends[-1], key_ends[-1], dtype=torch.bool), []
    for q0, q1, k0, k1 in zip([0, *query_ends], query_ends, [0, *key_ends], key_ends, strict=False):
        assert 0 < q1 - q0 <= k1 - k0
        visible[q0:q1, k0:k1] = torch.ones(q1 - q0, k1 - k0).tril((k1 - k0) - (q1 - q0)).bool()
        first += [k0] * (q1 - q0)
    return visible, torch.tensor(first)[:, None]


def _scores(query, key, weights):
    assert query.shape[1] in (8, 16, 32, 64)
    assert (query.shape[2], key.shape[1:], weights.dtype) == (128, (1, 128), query.dtype)
    return torch.einsum("si,sit->st", weights.float(), (query.float() @ key[:, 0].float().T).relu())


def _logits(query, key, visible, scale):
    """`[queries, G, N / G, keys]`."""
    logits = scale * torch.einsum("sgnd,tgd->sgnt", query.float().unflatten(1, (key.shape[1], -1)), key.float())
    return logits.masked_fill(~visible[:, None, None], -torch.inf)


def _attention(query, key, value, visible, scale):
    """The output, and the statistics `[queries, N]`."""
    logits = _logits(query, key, visible, scale)
    output, row_max = torch.einsum("sgnt,tgd->sgnd", logits.softmax(3), value.float()), logits.amax(3)
    row_sum = (logits - row_max[..., None]).exp().sum(3)
    return output.flatten(1, 2).to(query.dtype), row_max.flatten(1), row_sum.flatten(1)


def _given_softmax(logits, row_max, row_sum):
    """By the statistics that the caller gave, which may be of more keys than these."""
    assert row_max.dtype == row_sum.dtype == torch.float32
    row_max, row_sum = (tensor.reshape(*logits.shape[:3], 1) for tensor in (row_max, row_sum))
    return (logits - row_max).exp() / row_sum


def _gradients(query, key, value, visible, scale, d_output, output, row_max, row_sum):
    """Of the query, the key and the value. As in the vendor's formulas, they rely on the rounded output."""
    assert d_output.dtype == output.dtype == query.dtype
    assert d_output.shape == output.shape == (*query.shape[:2], value.shape[2])
    weights = _given_softmax(_logits(query, key, visible, scale), row_max, row_sum)
    heads, d_heads, outputs = (t.float().unflatten(1, (key.shape[1], -1)) for t in (query, d_output, output))
    d_weights = torch.einsum("sgnd,tgd->sgnt", d_heads, value.float())
    d_logits = scale * weights * (d_weights - (d_heads * outputs).sum(3, keepdim=True))
    gradients = (
        torch.einsum("sgnt,tgd->sgnd", d_logits, key.float()).flatten(1, 2),
        torch.einsum("sgnt,sgnd->tgd", d_logits, heads),
        torch.einsum("sgnt,sgnd->tgd", weights, d_heads),
    )
    return tuple(gradient.to(query.dtype) for gradient in gradients)


def _selected(indices, visible, first):
    """As the vendor does: it reads as many indices as the query has keys, whatever they are."""
    assert indices.dtype == torch.int32
    assert indices.shape[1:] in [(1, topk) for topk in _TOPKS]
    read = torch.arange(indices.shape[2]) < visible.sum(1, keepdim=True)
    assert torch.equal(read, indices[:, 0] >= 0)
    chosen = torch.zeros(visible.shape).scatter_add(1, (indices[:, 0] + first) * read, read.float()) > 0
    assert not (chosen & ~visible).any()
    return chosen


def npu_lightning_indexer(visible, first, query, key, weights, sparse_count, **_):
    assert sparse_count in _TOPKS
    scores = torch.nn.functional.pad(
        _scores(query, key, weights).masked_fill(~visible, -torch.inf), (0, sparse_count), value=-torch.inf
    )
    best, rows = scores.topk(sparse_count)
    return (rows - first).masked_fill(best == -torch.inf, -1).int()[:, None], query.new_empty(0)


def _joined(named):
    return [torch.cat([named[side], named[f"{side}_rope"]], 2) for side in ("query", "key")]


def _sparse_operands(visible, first, named):
    assert (named["attention_mode"], named["sparse_block_size"]) == (2, 1)
    assert (named["key"].shape[1:], named["key_rope"].shape[1:]) == ((1, 512), (1, 64))
    assert named["query"].shape[1] in (1, 2, 4, 8, 16, 32, 64, 128)
    assert torch.equal(named["key"], named["value"])
    return *_joined(named), named["value"], _selected(named["sparse_indices"], visible, first), named["scale_value"]


def npu_sparse_flash_attention(visible, first, **named):
    assert named["return_softmax_lse"]
    output, row_max, row_sum = _attention(*_sparse_operands(visible, first, named))
    return output, row_max[None], row_sum[None]


def npu_sparse_flash_attention_grad(visible, first, d_out, out, softmax_max, softmax_sum, **named):
    assert softmax_max.shape == softmax_sum.shape == (1, *out.shape[:2])
    d_query, d_key, d_value = _gradients(*_sparse_operands(visible, first, named), d_out, out, softmax_max, softmax_sum)
    return d_query[..., :512], d_key[..., :512], d_value, d_query[..., 512:], d_key[..., 512:]


def _dense_operands(query, key, value, head_num, atten_mask, **_):
    assert query.shape[1] == head_num <= 256
    assert head_num % key.shape[1] == 0
    assert key.shape[:2] == value.shape[:2]
    assert 768 >= query.shape[2] == key.shape[2] >= value.shape[2] >= 1
    assert torch.equal(atten_mask, torch.ones(2048, 2048, dtype=torch.bool).triu(1))
    return query, key, value


def npu_fusion_attention(visible, _, scale, **named):
    output, *stats = _attention(*_dense_operands(**named), visible, scale)
    return output, *(each[..., None].repeat(1, 1, 8) for each in stats), output.new_empty(0), 0, 0, 0


def npu_fusion_attention_grad(visible, _, dy, attention_in, softmax_max, softmax_sum, scale_value, **named):
    assert softmax_max.shape == softmax_sum.shape == (*dy.shape[:2], 8)
    assert all(torch.equal(each, each.roll(1, 2)) for each in (softmax_max, softmax_sum))  # eight copies
    given = (dy, attention_in, softmax_max[..., 0], softmax_sum[..., 0])
    return *_gradients(*_dense_operands(**named), visible, scale_value, *given), dy.new_empty(0), dy.new_empty(0)


def npu_dense_lightning_indexer_softmax_lse(visible, _, query_index, key_index, weights, **__):
    scores = _scores(query_index, key_index, weights).masked_fill(~visible, -torch.inf)
    return scores.amax(1)[None], (scores - scores.amax(1, keepdim=True)).exp().sum(1)[None]


def _loss(visible, named):
    """From the statistics that it is given, with its gradients worked out by hand."""
    query, key = _joined(named)
    assert query.shape[1] in (32, 64, 128)
    assert named["softmax_max"].shape == (key.shape[1], len(query), query.shape[1] // key.shape[1])
    given = [named[name].transpose(0, 1) for name in ("softmax_max", "softmax_sum")]
    target = _given_softmax(_logits(query, key, visible, named["scale_value"]), *given).mean((1, 2))
    index = [named[name] for name in ("query_index", "key_index", "weights")]
    scores = _scores(*index).masked_fill(~visible, -1e30)
    if "softmax_max_index" in named:
        assert named["softmax_max_index"].shape == named["softmax_sum_index"].shape == (1, len(query))
        log_predicted = scores - (named["softmax_max_index"] + named["softmax_sum_index"].log()).T
    else:
        log_predicted = scores.log_softmax(1)
    heads, keys, head_weights = index[0].float(), index[1][:, 0].float(), index[2].float()
    products, d_scores = (heads @ keys.T).relu(), log_predicted.exp() - target
    d_products = products.sign() * d_scores[:, None] * head_weights[..., None]
    d_key = torch.einsum("sit,sid->td", d_products, heads)[:, None]
    gradients = (d_products @ keys, d_key, torch.einsum("sit,st->si", products, d_scores))
    return *(each.to(query.dtype) for each in gradients), (target.xlogy(target) - target * log_predicted).sum()[None]


def npu_sparse_lightning_indexer_grad_kl_loss(visible, first, **named):
    assert len(visible) <= 8 * 1024
    return _loss(_selected(named["sparse_indices"], visible, first), named)


def npu_dense_lightning_indexer_grad_kl_loss(visible, _, **named):
    assert named["key"].shape[1:] == (named["query"].shape[1], 128)
    assert named["key_rope"].shape[1:] == (named["query"].shape[1], 64)
    return _loss(visible, named)


def npu_grouped_matmul(x, weight, group_list, split_item, group_type, group_list_type, **_):
    """For one `x` and one `weight`. `group_type` 0 splits the rows of `x`, and 2 the dimension that is summed over."""
    (x,), (weight,) = x, weight
    assert (split_item in (2, 3), group_list.dtype, x.ndim, x.dtype) == (True, torch.int64, 2, weight.dtype)
    sizes = (group_list if group_list_type else group_list.diff(prepend=group_list.new_zeros(1))).tolist()
    assert len(sizes) <= 1024
    CALLS.append(("npu_grouped_matmul", group_list.tolist(), []))
    if group_type == 0:
        assert x.is_contiguous()
        assert weight.is_contiguous() or weight.mT.is_contiguous()
        pairs, join = zip(x.split(sizes), weight, strict=True), torch.cat
    else:
        assert (group_type, x.T.is_contiguous(), weight.is_contiguous()) == (2, True, True)
        pairs, join = zip(x.split(sizes, 1), weight.split(sizes), strict=True), torch.stack
    return [join([first.float() @ second.float() for first, second in pairs]).to(x.dtype)]


KERNELS = {name: kernel for name, kernel in globals().items() if name.startswith("npu_")}
