"""Random models, stages, precisions, meshes and batches against one process.

LONGSHARD_CASES sets how many, and LONGSHARD_TYPES, a list with commas, restricts the model types.
"""

import copy
import os
import random
from functools import cache, partial
from itertools import cycle
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from longshard.dsa.attention import windowed
from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy
from longshard.models import is_indexer, spec_of
from longshard.models.internal import has_router_loss
from longshard.train import load_pretrained, parallelize, shard_microbatches
from tests.support import prediction
from tests.support.compare import assert_near, assert_same_gradients, whole
from tests.support.compressed_models import HEAVY, SLIDING, SPARSE
from tests.support.dense_models import quantize
from tests.support.experts import limit_chunks
from tests.support.hf_models import (
    GATED_TYPES,
    GROUPED_TYPES,
    LATENT_TYPES,
    MINIMAX,
    TOPK,
    one_process,
    packed,
    padded,
    random_documents,
    tiny_model,
)
from tests.support.hybrid_models import FULL, GLM, HYBRID_TYPES, INDEXED, KIMI, LINEAR, QWEN4_TYPES, SHAPES
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.stages import STAGES, share_of, use_chunks_of

CASES, EACH_LAUNCH = int(os.environ.get("LONGSHARD_CASES", "40")), 8
BLOCK_TYPES = [MINIMAX, MINIMAX, "llama with blocks", "qwen3_moe with blocks"]
FAMILIES = [LATENT_TYPES, ["deepseek_v4"], GROUPED_TYPES, GATED_TYPES, BLOCK_TYPES, HYBRID_TYPES]
if types := os.environ.get("LONGSHARD_TYPES"):
    FAMILIES = [[model_type] for model_type in types.split(",")]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
COLLATORS = [
    packed,
    partial(packed, return_flash_attn_kwargs=True, return_position_ids=False),
    padded,
    partial(padded, side="left"),
]


def divisor(rng, number):
    return rng.choice([size for size in range(1, number + 1) if number % size == 0])


def reference_away_from_relus_kink(model, documents, stage):
    """Return one process's result, after nudging the weights until no input of the indexers' ReLU is near zero.

    transformers' indexer rounds to fp32. If that flips a logit's sign, a whole term of the gradient switches on or off.
    """
    while True:
        with mock.patch("torch.nn.functional.relu", wraps=torch.relu) as relu:
            expected = one_process(model, documents, stage)
        if stage not in ("dense", "sparse") or all(call.args[0].abs().min() > 5e-7 for call in relu.call_args_list):
            return expected
        embedding = model.get_input_embeddings().weight.data
        embedding += 0.01 * torch.randn_like(embedding)


def compressed_shape(rng):
    """DeepSeek-V4's layers in any order, with groups that are shorter and longer than the window."""
    kinds = rng.sample([SLIDING, SPARSE, HEAVY], 3)
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
    return {
        "num_hidden_layers": 3,
        "layer_types": [rng.choice([kind, kind, kind, SPARSE]) for kind in kinds],
        "mlp_layer_types": rng.sample(["hash_moe", "moe", "moe"], 3),
        "compress_rates": {SPARSE: rng.choice([2, 4, 4]), HEAVY: rng.choice([3, 9, 32])},
        "sliding_window": rng.choice([1, 3, 6, 17]),
        "index_topk": rng.choice([2, 3, 5]),
        "hc_mult": rng.choice([2, 3]),
        "max_position_embeddings": 128,
        "rope_parameters": rng.choice([None, yarn]),
    }


def block_shape(rng, model_type, experts):
    """Blocks that are shorter and longer than a rank's runs of tokens, with and without forced ones."""
    key_heads, size, count = divisor(rng, 6), rng.choice([1, 2, 5, 8]), rng.choice([1, 2, 4])
    shape = {"num_key_value_heads": key_heads, "index_n_heads": key_heads, "index_head_dim": rng.choice([8, 12])}
    shape |= {"index_block_size": size, "index_local_blocks": rng.randint(model_type != MINIMAX, min(2, count))}
    if model_type != MINIMAX:
        return shape | {"index_topk": size * count} | ({"num_experts": experts} if model_type == "qwen3_moe" else {})
    return shape | {
        "index_topk_blocks": count,
        "num_local_experts": experts,
        "partial_rotary_factor": rng.choice([0.5, 1.0]),
        "layer_types": rng.sample(["full_attention", "indexed_attention", "indexed_attention"], 3),
        "mlp_layer_types": rng.sample(["dense", "sparse", "sparse"], 3),
    }


def hybrid_shape(rng, model_type, experts):
    """Layers in any order, and convolutions and pools that are shorter and longer than a rank's runs of tokens."""
    size, count, given = rng.choice([1, 2, 4, 7]), rng.choice([1, 2, 3]), SHAPES[model_type]
    shape = {name: experts for name in ("num_experts", "num_local_experts", "n_routed_experts") if name in given}
    shape["linear_conv_kernel_dim"] = rng.choice([2, 4, 4, 9])
    if model_type == GLM:
        kinds = rng.sample([LINEAR, LINEAR, INDEXED], 3)
        return shape | {
            "layer_types": kinds,
            "indexer_types": ["full"] * 3,
            "index_kpool": size,
            "index_topk": size * count,
        }
    if "ple_layer_ids" not in given:  # n-grams need a linear layer
        shape["layer_types"] = rng.sample([LINEAR, FULL, rng.choice([LINEAR, FULL])], 3)
    if model_type == KIMI:
        return shape
    shape |= {"linear_num_key_heads": divisor(rng, 4), "num_key_value_heads": divisor(rng, 6)}
    names = (
        ("indexer_compress_ratio", "indexer_budget") if model_type in QWEN4_TYPES else ("index_pool_size", "index_topk")
    )
    return shape | dict(zip(names, (size, size * count), strict=True))


def random_model(rng, family, ep):
    """A model of one of these types, and `ep`, or 1 if the type has no experts."""
    model_type, experts = rng.choice(family), ep * rng.choice([2, 3])
    shape = {"tie_word_embeddings": rng.random() < 0.2, "attention_bias": rng.random() < 0.3}
    if model_type in BLOCK_TYPES:
        model_type = model_type.split()[0]
        return tiny_model(
            model_type, **shape, **block_shape(rng, model_type, experts)
        ), 1 if model_type == "llama" else ep
    if model_type in HYBRID_TYPES:
        model = tiny_model(model_type, **shape, **hybrid_shape(rng, model_type, experts))
        return model, ep if spec_of(model.config).moes(model) else 1
    if model_type == "deepseek_v4":
        return tiny_model(model_type, n_routed_experts=experts, **shape, **compressed_shape(rng)), ep
    if model_type in LATENT_TYPES + GATED_TYPES:
        return tiny_model(model_type, n_routed_experts=experts, kv_lora_rank=rng.choice([14, 40]), **shape), ep
    shape |= {"num_key_value_heads": divisor(rng, 6), "index_head_dim": rng.choice([4, 8])}
    if model_type == "qwen3_moe":
        return tiny_model(model_type, num_experts=experts, **shape), ep
    return tiny_model(model_type, **shape), 1


def skew_and_chunk_experts(rng, model):
    limit_chunks(rng.choice([5, 24, 4096]))
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias[: rng.choice([0, 1, 2])] += 9


def adapt_experts(rng, model):
    """Add adapters to some of the experts' and the routers' weights. The indexers train in full."""
    targets = rng.sample([*EXPERTS, "mlp.gate.weight"], rng.randint(1, 3))
    get_peft_model(
        model,
        LoraConfig(
            r=rng.randint(1, 3),
            target_modules=["o_proj", "o_b_proj"],
            target_parameters=targets,
            init_lora_weights=False,
        ),
    )
    for name, weight in model.named_parameters():
        if is_indexer(name):
            weight.requires_grad_()


def reference_with_router_loss(model, documents, stage, micro_batches):
    """Add transformers' loss of each micro-batch, a list of documents' numbers, to one process's result."""
    kind = model.model.can_record_outputs["router_logits"].target_class
    routers, logits = [each for each in model.modules() if isinstance(each, kind)], []
    if not routers:
        return one_process(model, documents, stage), torch.zeros(())

    def record(_router, _args, results):
        logits.append(results[0].detach().requires_grad_())

    def add_gradient(_router, _args, results):
        return results[0], prediction.WithLoss.apply(results[1], (results[0] * logits.pop(0).grad).sum()), results[2]

    def run_with(hook):
        handles = [router.register_forward_hook(hook) for router in routers]
        outcome = one_process(model, documents, stage)
        for handle in handles:
            handle.remove()
        return outcome

    run_with(record)
    loss, sizes = 0, spec_of(model.config).sizes(model.config)
    for numbers in filter(None, micro_batches):
        own = [each for n in numbers for each in logits[n * len(routers) : (n + 1) * len(routers)]]
        share = sum(map(len, own)) / sum(map(len, logits))
        loss = loss + share * load_balancing_loss_func(tuple(own), sizes.experts, sizes.experts_per_token)
    loss.backward()
    return run_with(add_gradient), loss


def check_case(seed, ranks, mesh_of):
    rng = random.Random(seed)
    replicas = divisor(rng, ranks)
    mesh = mesh_of(dp_replicate=replicas, cp=divisor(rng, ranks // replicas))
    model, ep = random_model(rng, FAMILIES[seed % len(FAMILIES)], divisor(rng, ranks // replicas))
    # Half of the data ranks have no document with more keys than top-k. Some of those have no entry at all.
    sizes = spec_of(model.config).sizes(model.config)
    short = [sizes.topk * sizes.index_rate, sizes.index_rate - 1 or sizes.topk] if sizes.topk else [1, 3]
    limits = [rng.choice([*short, 90, 90]) for _ in range(ranks // mesh["cp"].size())]
    lengths = [rng.choice([1, 2, rng.randint(3, 9), rng.randint(7, 90)]) for _ in range(rng.randint(1, 6))]
    if rng.random() < 0.3:  # so many documents that ranks fetch few keys from each other, or none
        lengths = rng.choices(rng.choice([[TOPK + 2], range(1, 2 * TOPK)]), k=12)
    lengths = [min(length, limit) for length, limit in zip(lengths, cycle(limits))]
    documents, stage = random_documents(lengths, unlabelled=rng.choice([0, 0.3, 0.9, 1])), rng.choice(STAGES)
    stage = stage if sizes.topk else "base"
    if stage in ("dense", "sparse"):
        # In fp32, an indexer's gradient for a document of one or two tokens is all rounding.
        model.double().set_experts_implementation("eager")
    skew_and_chunk_experts(random.Random(-seed), model)
    for_experts = random.Random(f"experts {seed}")
    if sizes.experts and for_experts.random() < 0.3:
        adapt_experts(for_experts, model)
    is_balanced = has_router_loss(model.config) and for_experts.random() < 0.5
    expected = reference_away_from_relus_kink(model, documents, stage)
    reference = copy.deepcopy(model) if is_balanced else None

    if rng.random() < 0.4:
        model.activation_checkpointing_enable({"use_reentrant": rng.random() < 0.5})
    # Any compute dtype, even that of the weights, gives the modules that stay in fp32 FSDP units of their own.
    dtype = rng.choice([None, model.dtype, torch.bfloat16])
    policy = MixedPrecisionPolicy(dtype, dtype and model.dtype)
    long_sequences = random.Random(f"chunks {seed}")
    use_chunks_of(long_sequences.choice([3, 8, 4096]))
    windowed._QUERY_BYTES_AN_INDEX = long_sequences.choice([8, 10**6])  # many entries take the dense kernels
    offloads = long_sequences.random() < 0.3
    parallelize(
        model,
        mesh,
        stage=stage,
        ep=ep,
        refetch_keys=rng.random() < 0.4,
        mp_policy=policy,
        offload_activations=offloads,
        router_loss_weight=float(is_balanced),
    )
    mine, collators = share_of(documents, mesh), rng.choices(COLLATORS, k=rng.randint(1, 2))
    nothing = padded(documents[:1]) | {"attention_mask": 0 * documents[0]["input_ids"][None]}
    parts = [mine[first :: len(collators)] for first in range(len(collators))]
    batches = [collate(part) if part else nothing for collate, part in zip(collators, parts, strict=True)]
    outputs = []
    for micro in shard_microbatches(batches, mesh):
        outputs.append(model(**micro))
        outputs[-1].loss.backward()
    if dtype is torch.bfloat16:
        # Rounding flips some choices of keys and experts. test_precision.py bounds the gradients on enough tokens.
        assert_near(sum(out.lm_loss for out in outputs), expected.lm_loss, 0.1)
        finite = {name for name, p in model.named_parameters() if p.grad is not None and whole(p.grad).isfinite().all()}
        assert finite == expected.gradients.keys()
        return
    assert_near(sum(out.lm_loss for out in outputs), expected.lm_loss)
    assert_near(sum(out.indexer_loss for out in outputs), expected.indexer_loss)
    if is_balanced:
        data_ranks, count = ranks // mesh["cp"].size(), len(collators)
        micro_batches = [
            [n for n in range(len(documents)) if n // data_ranks % count == first] for first in range(count)
        ]
        expected, router_loss = reference_with_router_loss(reference, documents, stage, micro_batches)
        assert_near(sum(out.aux_loss for out in outputs), router_loss)
    assert_same_gradients(model, expected.gradients)


def check_release(seed, ranks, mesh_of, folder):
    """A folder with a prediction layer: against the plain definition, and then in FP8 under LoRA against its upcast."""
    rng = random.Random(seed)
    mesh, model_type = mesh_of(cp=divisor(rng, ranks)), rng.choice(list(prediction.TYPES))
    stage = "base" if model_type.startswith("qwen3") else rng.choice(["base", "frozen"])
    options = {"stage": stage, "prediction_loss_weight": 0.4, "ep": rng.choice([1, 2 - ranks % 2])}
    options |= {
        name: rng.random() < 0.4 for name in ("activation_checkpointing", "offload_activations", "refetch_keys")
    }
    use_chunks_of(rng.choice([3, 8, 4096]))
    limit_chunks(rng.choice([5, 24, 4096]))
    lengths = [rng.choice([1, 2, 3, rng.randint(4, 60)]) for _ in range(ranks + rng.randint(0, 3))]
    documents = random_documents(lengths, unlabelled=rng.choice([0, 0.3, 0.9]))
    (micro,) = shard_microbatches([rng.choice(COLLATORS)(share_of(documents, mesh))], mesh)

    def trained(**more):
        torch.manual_seed(seed)
        model = load_pretrained(folder, mesh, **options | more)
        model(**micro).loss.backward()
        return model

    on_first_rank(prediction.save_with_prediction_layer, longer := prediction.longer_model(model_type), folder)
    assert_same_gradients(trained(), prediction.plain_step(longer, documents, stage, 0.4)[0].gradients, 2e-4)
    on_first_rank(quantize, folder, rng.sample(["experts", "o_proj", "attn.w", "q_", "in_proj", "eh_proj"], 4))
    lora = LoraConfig(
        r=2,
        target_modules=["o_proj", "o_b_proj"],
        target_parameters=rng.sample(EXPERTS, rng.randint(0, 2)),
        init_lora_weights=False,
    )
    upcast = trained(lora=lora, keep_quantized=False)
    assert_same_gradients(
        trained(lora=lora), {name: p.grad for name, p in upcast.named_parameters() if p.grad is not None}
    )


@pytest.mark.parametrize(
    ("first", "ranks"), [(first, [4, 3, 2][n % 3]) for n, first in enumerate(range(0, CASES, EACH_LAUNCH))]
)
@on_ranks()
def test_any_case_equals_one_process(first, ranks):
    os.environ["LOCAL_WORLD_SIZE"] = "2" if first == 0 else "8"  # across machines, the keys' gradients take two hops
    mesh_of = cache(init_mesh)
    for seed in range(first, min(first + EACH_LAUNCH, CASES)):
        try:
            check_case(seed, ranks, mesh_of)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise


@pytest.mark.parametrize(
    ("first", "ranks"), [(first, [4, 3, 2][n % 3]) for n, first in enumerate(range(0, CASES // 4, 4))]
)
@on_ranks()
def test_any_release_equals_one_process(tmp_path, first, ranks):
    mesh_of = cache(init_mesh)
    for seed in range(first, first + 4):
        try:
            check_release(seed, ranks, mesh_of, tmp_path / str(seed))
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
