"""A tiny stock DeepSeek-V4, and its step in one process, with an indexer loss from its own attention's weights."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from longshard.models.reference.outcome import Outcome
from longshard.train.stages import Stage

SLIDING, SPARSE, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": [SPARSE, HEAVY], "mlp_layer_types": ["hash_moe", "moe"]}
_SHAPE = {
    "vocab_size": 61,
    "hidden_size": 24,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, SPARSE, HEAVY, SPARSE],
    "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
    "compress_rates": {SPARSE: 4, HEAVY: 9},
    "sliding_window": 6,
    "num_attention_heads": 4,
    "head_dim": 16,
    "partial_rotary_factor": 0.25,
    "q_lora_rank": 20,
    "o_groups": 2,
    "o_lora_rank": 10,
    "hc_mult": 2,
    "hc_sinkhorn_iters": 3,
    "moe_intermediate_size": 8,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
    "index_n_heads": 32,
    "index_head_dim": 12,
    "index_topk": 3,
    "initializer_range": 0.2,
}


@torch.no_grad()
def tiny_compressed_model(**changes):
    """The same weights in every process. No sink, bias, norm or hash table is left constant."""
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v4", **copy.deepcopy(_SHAPE | changes)))
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), model.config.n_routed_experts).argsort(1)[:, : tensor.shape[1]])
        elif tensor.numel() and tensor.min() == tensor.max():
            tensor += (1 if name.endswith(("sinks", "position_bias")) else 0.2) * torch.randn_like(tensor)
    return model.train()


def compressed_step(model, documents, stage, lm_weight=1.0, indexer_weight=1.0):
    model, stage, losses = copy.deepcopy(model), Stage(stage), []
    for layer in model.model.layers:
        if (indexer := getattr(layer.self_attn.compressor, "indexer", None)) is not None:
            indexer.index_topk = indexer.index_topk if stage.attends_sparsely else 2**30
            if stage.trains_indexers:
                _record_indexer_loss(layer.self_attn, indexer, losses)
    logits = [model(input_ids=d["input_ids"][None], use_cache=False).logits[0].float() for d in documents]
    labels = torch.cat([d["labels"][1:] for d in documents])
    total = torch.nn.functional.cross_entropy(torch.cat([each[:-1] for each in logits]), labels, reduction="sum")
    lm_loss = total / max(1, int((labels >= 0).sum()))
    indexer_loss = sum(losses, torch.zeros(())) / sum(map(len, logits))
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad and stage.trains(name)}
    loss = lm_weight * lm_loss + indexer_weight * indexer_loss
    gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
    return Outcome(lm_loss.detach(), indexer_loss.detach(), dict(gradients), [each.detach() for each in logits])


def _record_indexer_loss(attention, indexer, losses):
    seen = {}

    def add_loss(_module, _args, output):
        scores = seen["scores"][0]
        selected = (seen["indices"][0, :, :, None] == torch.arange(scores.shape[1])).any(1)
        # Attention's columns are the tokens and then the entries. Each head's softmax had the sink too.
        mass = output[1][0, :, :, len(scores) :].detach().float().sum(0)
        target = mass / mass.sum(1, keepdim=True).clamp_min(1e-30)
        losses.append((target.xlogy(target) - target * scores.masked_fill(~selected, -1e30).log_softmax(1)).sum())

    indexer.register_forward_pre_hook(lambda _module, args: (args[0].detach(), args[1].detach(), *args[2:]))
    indexer.scorer.register_forward_hook(lambda _module, _args, scores: seen.update(scores=scores))
    indexer.register_forward_hook(lambda _module, _args, indices: seen.update(indices=indices))
    attention.register_forward_hook(add_loss)
