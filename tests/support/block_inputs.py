"""Random inputs for the block operators, and one layer of them."""

import torch

from tests.support.dsa_inputs import SCALE


def block_inputs(queries, keys=None, *, batch=(), key_heads=2, group=3, widths=(10, 3, 7), dtype=torch.float64):
    """`widths` are those of the key, the value and the index key."""
    keys, (width, value, index) = queries if keys is None else keys, widths
    shapes = {
        "query": (queries, key_heads * group, width),
        "key": (keys, key_heads, width),
        "value": (keys, key_heads, value),
        "query_index": (queries, key_heads, index),
        "key_index": (keys, 1, index),
    }
    generator = torch.Generator().manual_seed(queries)
    tensors = {name: torch.randn(*batch, *shape, generator=generator) for name, shape in shapes.items()}
    tensors["query_index"] *= max(1, index) ** -0.5
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def block_layer(operators, tensors, *, block_size=4, blocks=None, local_blocks=1, **options):
    """The block operators, or the warm-up without `blocks`. Returns every result by name, as `dsa_layer` does."""
    query, key, value = tensors["query"], tensors["key"], tensors["value"]
    index, indices, sized = (tensors["query_index"], tensors["key_index"]), None, {"block_size": block_size, **options}
    if blocks:
        indices = operators.block_indexer(*index, blocks=blocks, local_blocks=local_blocks, **sized)
        output, *stats = operators.block_attention(query, key, value, indices, scale=SCALE, **sized)
    else:
        output, *stats = operators.dense_attention(query, key, value, scale=SCALE, **options)
    loss = operators.block_indexer_loss(query, key, *index, indices, *stats, scale=SCALE, **sized)
    return {"output": output, "max": stats[0], "sum": stats[1], "loss": loss} | ({"indices": indices} if blocks else {})
