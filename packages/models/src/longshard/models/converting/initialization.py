"""An indexer's initial weights, computed from its layer's attention without any data.

The indexer has one key head where attention has several. That head takes the principal components of attention's keys,
and each query head the mean of a few attention heads' queries, expressed in those components. The layer's input is
modelled as white noise times the gains of its norm.

Only the directions come from attention. The sizes below set how fast each matrix moves under Adam, and were tuned on
SmolLM2-135M for a learning rate of 1e-3.
"""

from collections.abc import Mapping

import torch
from torch import Generator, Tensor
from transformers import PreTrainedConfig

from longshard.dtensor import UserError

from ..attention.indexer import frequencies
from ..files.weight_files import WeightFiles
from ..registry import spec_of
from ..sizes import Sizes

_QUERY_STD, _KEY_STD = 0.02, 0.01
_HEAD_WEIGHT = 2.0
_BLOCK_STD, _BLOCK_GAIN = 0.02, 1.5
_NOISE = 0.1
"""The random part of a matrix, relative to the rest. It separates heads that would otherwise start out equal."""


class NamedWeights:
    """A folder's tensors under their names in the model. `keys` maps those to the folder's own."""

    def __init__(self, files: WeightFiles, keys: Mapping[str, str]) -> None:
        self._files, self._keys = files, keys
        self.entries = {name: files.entries[key] for name, key in keys.items() if key in files.entries}

    def read(self, name: str, rows: slice) -> Tensor:
        """Read some rows of a tensor."""
        return self._files.read(self._keys[name], rows)


class _Heads:
    """Reads the heads of a grouped-query layer. `offset` is what its norms add to their weights.

    The biases of attention are left out. They can be far larger than the rest, and make every logit negative, which
    a ReLU would turn into zero.
    """

    def __init__(self, files: NamedWeights, layer: str, sizes: Sizes, offset: float = 0) -> None:
        self._files, self._attention, self._offset, self.sizes = files, f"{layer}.self_attn", offset, sizes
        norm = f"{layer}.input_layernorm"
        # Some types have their norms after attention, or norms without weights.
        self.gain = offset + _read(files, norm) if f"{norm}.weight" in files.entries else torch.ones(sizes.hidden)

    def read(self, side: str, number: int) -> Tensor:
        """Return `[head_dim, hidden]`: one head of the queries, "q", or the keys, "k", without the rows of any gate."""
        files, sizes, projection = self._files, self.sizes, f"{self._attention}.{side}_proj"
        head_dim, has_gate = sizes.query // sizes.heads, side == "q" and sizes.pool_size
        rows = _read(files, projection, 2 * number if has_gate else number, head_dim)
        if f"{self._attention}.{side}_norm.weight" not in files.entries:
            return rows
        gains = self._offset + _read(files, f"{self._attention}.{side}_norm").view(-1, head_dim, 1)
        # A norm over all heads together has gains for each, and divides them all by the same number.
        return rows * gains[0] / _rms(rows * self.gain) if len(gains) == 1 else rows * gains[number]


def grouped_indexer(
    files: NamedWeights, layer: str, config: PreTrainedConfig, generator: Generator
) -> dict[str, Tensor]:
    """Compute the weights of an `Indexer` for the grouped-query layer named `layer`, keyed by their names inside it."""
    sizes = spec_of(config).sizes(config)
    query, key = _imitation(_Heads(files, layer, sizes), sizes.index_dim)
    return _key_weights(key, generator) | {
        "wq.weight": _scaled_with_noise(query, _QUERY_STD, generator),
        "weights_proj.weight": _NOISE * _QUERY_STD * torch.randn(sizes.index_heads, sizes.hidden, generator=generator),
        "weights_proj.bias": torch.full((sizes.index_heads,), _HEAD_WEIGHT),
    }


def block_indexer(files: NamedWeights, layer: str, config: PreTrainedConfig, generator: Generator) -> dict[str, Tensor]:
    """Compute the weights of a `BlockIndexer` likewise. The channels that RoPE does not rotate start as noise."""
    sizes = spec_of(config).sizes(config)

    def widened(rows: Tensor) -> Tensor:
        heads = rows.unflatten(0, (-1, sizes.rope))
        return torch.nn.functional.pad(heads, (0, 0, 0, sizes.index_dim - sizes.rope)).flatten(0, 1)

    query, key = map(widened, _imitation(_Heads(files, layer, sizes), sizes.rope))
    return {
        "q_proj.weight": _scaled_with_noise(query, _BLOCK_STD, generator),
        "k_proj.weight": _scaled_with_noise(key, _BLOCK_STD, generator),
        **{f"{side}_norm.weight": torch.full((sizes.index_dim,), _BLOCK_GAIN - 1) for side in "qk"},
    }


def pool_indexer(files: NamedWeights, layer: str, config: PreTrainedConfig, generator: Generator) -> dict[str, Tensor]:
    """Compute the weights of a `PoolIndexer` likewise. Its channels past RoPE's imitate those of attention."""
    heads = _Heads(files, layer, sizes := spec_of(config).sizes(config), offset=1)
    rotated, others = _imitation(heads, sizes.rope), _unrotated_imitation(heads, sizes.index_dim - sizes.rope)
    query, key = (
        torch.cat([each.unflatten(0, (count, len(each) // count)) for each in pair], 1).flatten(0, 1)
        for *pair, count in zip(rotated, others, (sizes.index_heads, 1), strict=True)
    )
    # Heads that imitate the same one would be negative together, and leave many pools tied at a score of zero.
    query = _scaled_with_noise(query, _BLOCK_STD, generator, noise=1 if sizes.index_heads > sizes.heads else _NOISE)
    return {
        "index_qk_proj.weight": torch.cat([query, _scaled_with_noise(key, _BLOCK_STD, generator)]),
        **{f"{side}_layernorm.weight": torch.zeros(sizes.index_dim) for side in "qk"},
    }


def _unrotated_imitation(heads: _Heads, width: int) -> tuple[Tensor, Tensor]:
    """Do what `_imitation` does for the channels that RoPE leaves alone, where any two may be mixed."""
    sizes = heads.sizes
    keys = torch.cat([heads.read("k", group)[sizes.rope :] for group in range(sizes.key_heads)])
    components = torch.linalg.eigh((keys * heads.gain) @ (keys * heads.gain).T).eigenvectors.flip(1)
    components = torch.nn.functional.pad(components, (0, width - len(components)))  # or crop
    by_key_head: Tensor = components.unflatten(0, (sizes.key_heads, len(keys) // sizes.key_heads))

    def query_of(number: int) -> Tensor:
        return by_key_head[number * sizes.key_heads // sizes.heads].T @ heads.read("q", number)[sizes.rope :]

    groups = _head_groups(sizes.heads, sizes.index_heads)
    return torch.cat([_mean([query_of(n) for n in group]) for group in groups]), components.T @ keys


def _imitation(heads: _Heads, width: int) -> tuple[Tensor, Tensor]:
    """Return the projections of the query heads and of the key head, each of `width` channels that RoPE rotates."""
    sizes, gain = heads.sizes, heads.gain

    def head(side: str, number: int) -> Tensor:
        """Read one head's weight as `[frequencies, hidden]`. Each pair of channels in RoPE is one complex number."""
        return torch.complex(*heads.read(side, number)[: sizes.rope].chunk(2))

    # Mixing key heads commutes with RoPE only within a frequency, so each frequency has its own components.
    keys = torch.stack([head("k", group) for group in range(sizes.key_heads)], 1)  # [frequencies, G, hidden]
    covariance = torch.stack([(rows * gain) @ (rows * gain).mH for rows in keys])
    components = torch.linalg.eigh(covariance).eigenvectors.flip(2)
    frequency = frequencies(width, sizes.rope)
    # In an indexer that is wider than attention, a frequency repeats. Each repeat takes the next component.
    repeat = torch.arange(len(frequency)) - torch.searchsorted(frequency, frequency)
    mixture = components[frequency, :, repeat % sizes.key_heads].conj()  # [pairs, G]
    key = torch.stack([weights @ keys[f] for weights, f in zip(mixture, frequency, strict=True)])

    def query_of(number: int) -> Tensor:
        return head("q", number)[frequency].mul(mixture[:, number * sizes.key_heads // sizes.heads, None])

    def as_rows(pairs: Tensor) -> Tensor:
        return torch.cat([pairs.real, pairs.imag])

    groups = _head_groups(sizes.heads, sizes.index_heads)
    return torch.cat([as_rows(_mean([query_of(n) for n in group])) for group in groups]), as_rows(key)


def latent_indexer(
    files: NamedWeights, layer: str, config: PreTrainedConfig, generator: Generator, *, interleaved: bool
) -> dict[str, Tensor]:
    """Compute the weights of transformers' indexer for the latent layer named `layer`, keyed by their names inside it.

    Its rotary channels take attention's one rotary key as it is, and the others the part of the latent that the queries
    read most. `interleaved` says whether the source's rotary rows are in pairs, or in halves.
    """
    attention, gain = f"{layer}.self_attn", _read(files, f"{layer}.input_layernorm")
    nope, rope, heads = config.qk_nope_head_dim, config.qk_rope_head_dim, config.num_attention_heads
    latent, rope_key = _read(files, f"{attention}.kv_a_proj_with_mqa").split([config.kv_lora_rank, rope])
    latent_gain = _read(files, f"{attention}.kv_a_layernorm") / _rms((latent * gain).norm(dim=1))
    query_gain = _read(files, f"{attention}.q_a_layernorm")
    order = torch.arange(rope)
    # RoPE is half-split in DeepSeek's indexer, and interleaved in GLM's.
    if interleaved != (config.model_type == "glm_moe_dsa"):
        order = order.view((-1, 2) if interleaved else (2, -1)).T.flatten()

    def head(number: int) -> tuple[Tensor, Tensor, Tensor]:
        """Read one head's projections: of its query's plain and rotary parts, and from the key latent to its key."""
        query, rope_query = _read(files, f"{attention}.q_b_proj", number, nope + rope).split([nope, rope])
        expansion = _read(files, f"{attention}.kv_b_proj", number, nope + config.v_head_dim)[:nope]
        return query, rope_query[order], expansion * latent_gain

    usage = torch.zeros(config.kv_lora_rank, config.kv_lora_rank)
    for query, _, expansion in map(head, range(heads)):
        usage += expansion.T @ ((query * query_gain) @ (query * query_gain).T) @ expansion
    components = torch.linalg.eigh(usage).eigenvectors.flip(1)
    components = torch.nn.functional.pad(components, (0, config.index_head_dim - rope - len(components)))  # or crop

    def query_of(number: int) -> Tensor:
        query, rope_query, expansion = head(number)
        return torch.cat([rope_query, (expansion @ components).T @ query])

    query = torch.cat([_mean([query_of(n) for n in group]) for group in _head_groups(heads, config.index_n_heads)])
    # The head weights have no bias here, and no row is known to give positive weights on all inputs. Rows near zero let
    # the first steps of the warm-up find the sign.
    head_weights = (
        torch.randn(config.index_n_heads, len(gain), generator=generator) * 0.01 / gain.norm().clamp_min(1e-6)
    )
    return _key_weights(torch.cat([rope_key[order], components.T @ latent]), generator) | {
        "wq_b.weight": _scaled_with_noise(query, 1 / float(query_gain.norm().clamp_min(1e-6)), generator),
        "weights_proj.weight": head_weights,
    }


def _key_weights(key: Tensor, generator: Generator) -> dict[str, Tensor]:
    norm = {"k_norm.weight": torch.ones(len(key)), "k_norm.bias": torch.zeros(len(key))}
    return norm | {"wk.weight": _scaled_with_noise(key, _KEY_STD, generator)}


def _head_groups(heads: int, index_heads: int) -> list[range]:
    """List the attention heads that each indexer head imitates: one or more neighbours, which share a key head."""
    starts = [number * heads // index_heads for number in range(index_heads + 1)]
    return [range(starts[number], max(starts[number + 1], starts[number] + 1)) for number in range(index_heads)]


def _read(files: NamedWeights, module: str, head: int = 0, width: int | None = None) -> Tensor:
    """Read a module's weight in fp32, or only the `width` rows of one head."""
    if f"{module}.weight" not in files.entries:
        raise UserError(f"The indexers start from {module}.weight, and this model type has no weight of that name.")
    width = width or files.entries[f"{module}.weight"].shape[0]
    return files.read(f"{module}.weight", slice(head * width, (head + 1) * width)).float()


def _scaled_with_noise(matrix: Tensor, std: float, generator: Generator, noise: float = _NOISE) -> Tensor:
    return torch.randn(matrix.shape, generator=generator).mul_(noise * std).add_(matrix, alpha=std / _rms(matrix))


def _mean(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors).mean(0)


def _rms(tensor: Tensor) -> float:
    """Return the root mean square, but never 0, so that a pruned head causes no division by zero."""
    return max(float(tensor.norm()) / tensor.numel() ** 0.5, 1e-20)
