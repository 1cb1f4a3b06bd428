"""A Llama with hand-set weights that retrieves: it predicts the byte that followed the same last bytes before.

Its first layer has a head for each of the last bytes. One head of its second layer matches those against the bytes
before each earlier token, and copies that token.
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from longshard.data import byte_tokenizer

_HEADS, _BITS, _WIDTH = 12, 8, 128
_ROTATING = 7  # the pairs of channels that tell positions apart; the last 48 pairs hardly turn
_THETA = 1e30
# The residual stream has slots: the token, each of the tokens before it, the copy, and a constant.
_COPY, _ONE = _HEADS + 1, (_HEADS + 2) * _BITS


def _slots(first, count=1):
    return slice(first * _BITS, (first + count) * _BITS)


@torch.no_grad()
def save_copying_model(folder):
    sizes = {"hidden_size": _ONE + _BITS, "intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": 257}
    heads = {"num_attention_heads": _HEADS, "num_key_value_heads": 1, "head_dim": _WIDTH}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, rope_theta=_THETA, max_position_embeddings=4096))
    for parameter in model.parameters():
        parameter.fill_(1 if parameter.ndim == 1 else 0)
    codes, identity = (torch.arange(257)[:, None] >> torch.arange(_BITS) & 1) * 2.0 - 1, torch.eye(_BITS)
    model.model.embed_tokens.weight[:, _slots(0)] = codes
    model.model.embed_tokens.weight[:, _ONE] = 1
    model.lm_head.weight[:256, _slots(_COPY)] = 3 * codes[:256]

    first, second = (layer.self_attn for layer in model.model.layers)
    model.model.layers[0].input_layernorm.weight.fill_(((_BITS + 1) / sizes["hidden_size"]) ** 0.5)
    frequencies, half = _THETA ** (-torch.arange(_ROTATING) / (_WIDTH // 2)), _WIDTH // 2
    first.k_proj.weight[:_ROTATING, _ONE] = 1
    for head, query in enumerate(first.q_proj.weight.view(_HEADS, _WIDTH, -1)):
        angles = -(head + 1) * frequencies
        query[:_ROTATING, _ONE], query[half : half + _ROTATING, _ONE] = 400 * angles.cos(), 400 * angles.sin()
        first.o_proj.weight[_slots(head + 1), head * _WIDTH : head * _WIDTH + _BITS] = identity

    still = torch.arange(_WIDTH).view(2, half)[:, -_HEADS * _BITS // 2 :].flatten()
    second.q_proj.weight[still, _slots(0, _HEADS)] = 20 * torch.eye(len(still))
    second.k_proj.weight[still, _slots(1, _HEADS)] = torch.eye(len(still))
    second.o_proj.weight[_slots(_COPY), :_BITS] = identity
    for attention in (first, second):
        attention.v_proj.weight[:_BITS, _slots(0)] = identity
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
