"""A batch carries the keys and the experts that generation has chosen, and training follows them."""

import copy

import pytest
import torch
from peft import LoraConfig
from torch.nn.functional import pad
from transformers import GenerationConfig

from longshard.dtensor import UserError, init_mesh
from longshard.models import ChoiceRecorder, spec_of
from longshard.models.generation.inference import prepare_to_generate
from longshard.models.internal import Choices, generate_answers, reference_step
from longshard.train import gather_model, parallelize, set_stage, shard_batch, unshard
from longshard.train.internal import BF16
from tests.support.compare import assert_near, assert_same_gradients
from tests.support.hf_models import ADDED_BLOCKS, MINIMAX, random_documents, tiny_dense_model, tiny_model
from tests.support.hybrid_models import GLM
from tests.support.ranks import on_ranks
from tests.support.stages import share_of, use_chunks_of

KINDS = {
    "deepseek_v32": ("deepseek_v32", {"n_routed_experts": 8, "n_group": 2}),
    "shared": ("glm_moe_dsa", {}),
    "deepseek_v4": ("deepseek_v4", {}),
    "streams": ("hy_v4", {}),
    "minimax": (MINIMAX, {}),
    "added": ("qwen3_moe", {}),
    "window": ("mistral", {"sliding_window": 11}),
    "blocks": ("llama", ADDED_BLOCKS),
    "added pools": ("qwen3_5_moe_text", {}),
    "qwen4": ("qwen4_moe_text", {}),
    "glm5": (GLM, {}),
}


def model_of(kind):
    model_type, changes = KINDS[kind]
    return tiny_model(model_type, **changes)


def generated(model, paddings=(0, 6, 18), **settings):
    """Return a batch with the choices, and the log-probabilities of its 12 sampled tokens."""
    torch.manual_seed(0)
    prompts, mask = torch.randint(61, (len(paddings), 22)), torch.arange(22) >= torch.tensor(paddings)[:, None]
    settings = {"max_new_tokens": 12, "do_sample": True, "eos_token_id": [], "pad_token_id": 0} | settings
    with ChoiceRecorder(model) as recorder:
        out = model.generate(
            prompts, attention_mask=mask.long(), output_logits=True, return_dict_in_generate=True, **settings
        )
    ids, mask = out.sequences, torch.nn.functional.pad(mask, (0, 12), value=True)
    log_probs = torch.stack(out.logits, 1).float().log_softmax(2).gather(2, ids[:, -12:, None])[..., 0]
    return {"input_ids": ids, "labels": ids, "attention_mask": mask, **recorder.choices(ids)}, log_probs


def scored(model, batch, mesh, **arguments):
    micro = shard_batch(batch, mesh)
    return unshard(model(**micro, **arguments).log_probs, micro)[:, -13:-1]


def scramble_choosers(model):
    """Change what the model would choose, and nothing else that it computes."""
    torch.manual_seed(5)
    for name, tensor in model.state_dict().items():
        if ".indexer." in name or name.endswith("e_score_correction_bias"):
            tensor.copy_(torch.randn_like(tensor))
    return model


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(2)
def test_training_follows_generation_although_its_own_choices_would_differ(kind):
    prepare_to_generate(generator := model_of(kind))
    batch, expected = generated(generator)
    assert (batch["selected_keys"][:2, -2] >= 0).any(-1).all()
    mesh = init_mesh(cp=2)
    model = parallelize(scramble_choosers(model_of(kind)), mesh)
    torch.testing.assert_close(scored(model, batch, mesh), expected, atol=2e-4, rtol=0)
    assert (scored(model, batch, mesh, replay=False) - expected).abs().max() > 0.01


@pytest.mark.parametrize("chunk", [None, 8])
@pytest.mark.parametrize("kind", KINDS)
def test_a_later_turn_repeats_the_earlier_choices_and_reads_equal_prompts_once(kind, chunk):
    prepare_to_generate(model := model_of(kind))
    batch, _ = generated(model)
    rows, padding, read, logits = torch.tensor([1, 0, 1, 2, 0]), 6, [], []
    ids, mask = (pad(batch[name][rows], (padding, 0)).long() for name in ("input_ids", "attention_mask"))
    earlier = {
        name: pad(batch[name][rows], (0, 0) * (batch[name].ndim - 2) + (padding, 0), value=-1)
        for name in batch.keys() & {"selected_keys", "routed_experts"}
    }
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: read.append(len(args[0])))
    model.lm_head.register_forward_hook(lambda _module, _args, output: logits.append(output[:, -1]))
    settings = GenerationConfig(max_new_tokens=2, pad_token_id=0, eos_token_id=99, prefill_chunk_size=chunk)
    expected = model.generate(ids, attention_mask=mask, generation_config=settings)
    expected_logits, logits[:], read[:] = logits[-2:], [], []
    assert torch.equal(generate_answers(model, ids, mask, settings, None)[0], expected)
    torch.testing.assert_close(logits, expected_logits, atol=2e-4, rtol=0)
    assert (set(read[:-2]), read[-2:]) == ({3}, [5, 5])

    # The last token has no earlier choices, so it is left out.
    before = model(ids[:, :-1], attention_mask=mask[:, :-1], position_ids=(mask.cumsum(1) - 1).clamp_min(0)[:, :-1])
    earlier = {name: each[:, :-1] for name, each in earlier.items()}
    _, choices = generate_answers(scramble_choosers(model), ids[:, :-1], mask[:, :-1], settings, earlier)
    torch.testing.assert_close(logits[-2], before.logits[:, -1], atol=2e-4, rtol=0)
    for name, given in earlier.items():
        found = choices[name][:, : given.shape[1]]
        assert torch.equal(found.sort(-1).values[mask[:, :-1] > 0], given.sort(-1).values[mask[:, :-1] > 0])


@pytest.mark.parametrize("kind", ["deepseek_v32", "deepseek_v4"])
@on_ranks(2)
def test_in_bf16_replay_removes_most_of_the_gap(kind):
    mesh = init_mesh(cp=2)
    model = parallelize(model_of(kind), mesh, mp_policy=BF16, stage="frozen")
    batch, expected = generated(gather_model(model), paddings=range(16))
    with_replay, without = ((scored(model, batch, mesh, replay=each) - expected).abs().max() for each in (True, False))
    assert with_replay < without / 3


def random_choices(model, documents):
    """Return each document's choices for the reference, and add them to the document as a batch has them."""
    sizes, layers = (spec := spec_of(model.config)).sizes(model.config), spec.layers(model)
    heads, size, found = sizes.key_heads if sizes.block_size else 1, sizes.keys_per_choice, []
    slots = sizes.topk // size
    torch.manual_seed(3)

    def drawn(counts, slots):
        numbers = torch.arange(max(slots, int(counts.max())))
        best, order = torch.rand(len(counts), len(numbers)).masked_fill(numbers >= counts[:, None], -1).topk(slots)
        return order.masked_fill(best < 0, -1)

    for document in documents:
        seen = torch.arange(1, len(document["input_ids"]) + 1) // sizes.index_rate
        counts = (-(-seen // size) if sizes.block_size else seen // size).repeat_interleave(heads)
        keys = {n: drawn(counts, slots) for n, layer in enumerate(layers) if layer.indexer is not None}
        everyone = torch.full_like(seen, sizes.experts)
        experts = {n: drawn(everyone, sizes.experts_per_token) for n, layer in enumerate(layers) if layer.moe}
        document["selected_keys"] = torch.stack([each.unflatten(0, (-1, heads)) for each in keys.values()], 1)
        document["routed_experts"] = torch.stack(list(experts.values()), 1)
        found.append(Choices(keys, experts))
    return found


@pytest.mark.parametrize(
    ("kind", "ranks", "cp", "options"),
    [
        ("deepseek_v32", 2, 2, {}),
        ("deepseek_v32", 3, 3, {"offload_activations": True}),
        ("shared", 2, 2, {"activation_checkpointing": True, "ep": 2}),
        ("deepseek_v4", 2, 2, {"offload_activations": True, "ep": 2}),
        ("deepseek_v4", 2, 1, {"refetch_keys": True}),
        ("minimax", 2, 2, {"offload_activations": True}),
        ("qwen4", 3, 3, {"offload_activations": True}),
        ("added pools", 2, 1, {"activation_checkpointing": True}),
    ],
    ids=str,
)
@on_ranks()
def test_the_gradients_under_any_choices_are_those_of_one_process(kind, ranks, cp, options):
    use_chunks_of(8)
    mesh, model, documents = init_mesh(cp=cp), model_of(kind), random_documents([37, 3, 22, 1])
    choices = random_choices(model, documents)
    expected, _ = reference_step(copy.deepcopy(model), documents, "sparse", choices=choices)
    own = share_of(documents, mesh)
    batch = {name: torch.cat([each[name] for each in own])[None] for name in own[0]}
    batch["position_ids"] = torch.cat([torch.arange(len(each["input_ids"])) for each in own])[None]
    out = parallelize(model, mesh, **options)(**shard_batch(batch, mesh))
    out.loss.backward()
    assert_near(out.lm_loss, expected.lm_loss)
    assert_near(out.indexer_loss, expected.indexer_loss)
    assert_same_gradients(model, expected.gradients)


@pytest.mark.parametrize("kind", ["deepseek_v32", "blocks", "glm5"])
@on_ranks(2)
def test_a_token_without_choices_makes_its_own_also_when_compiled_and_adapted(kind):
    use_chunks_of(8)
    mesh, lora = init_mesh(cp=2), LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = parallelize(model_of(kind), mesh, offload_activations=True, lora=lora)
    batch, expected = generated(gather_model(model))
    for layer in model.model.layers if kind == "deepseek_v32" else ():
        layer.compile(backend="eager")
    for name in {"selected_keys", "routed_experts"} & batch.keys():
        batch[name][:, ::3] = -1
    torch.testing.assert_close(found := scored(model, batch, mesh), expected, atol=2e-4, rtol=0)
    found.sum().backward()
    one_token = {name: each[:1, :1] for name, each in batch.items()}  # a rank gets a filler
    assert model(**shard_batch(one_token, mesh)).loss.isfinite()


@on_ranks(2)
def test_wrong_shapes_and_impossible_choices_are_refused_on_every_rank():
    mesh = init_mesh(cp=2)
    model = parallelize(tiny_model(), mesh)
    batch, expected = generated(gather_model(model))

    def changed(name, place, value):
        tensor = batch[name].long()
        tensor[place] = value
        return {name: tensor}

    keys, at_20 = batch["selected_keys"], "selected_keys is impossible at row 1, column 20, in layer 2"
    for change, message in [
        ({"selected_keys": keys[:, 1:]}, r"must be a tensor of \[3, 34, indexers, key heads, slots\]"),
        ({"selected_keys": keys[:, :, 1:]}, r"must be \[rows, columns, 3, 1, 6\], not \[rows, columns, 2, 1, 6\]"),
        ({"selected_keys": keys.float()}, "must hold integers"),
        (changed("selected_keys", (1, 20, 2, 0, 0), 15), at_20),  # the next token, since the row has 6 of padding
        (changed("selected_keys", (1, 20, 2, 0, 0), 2**32 + 1), at_20),
        (changed("selected_keys", (1, 20, 2, 0, 0), -2), at_20),
        (changed("selected_keys", (1, 20, 2, 0, 0), -1), at_20),
        (changed("selected_keys", (1, 20, 2, 0, 0), keys[1, 20, 2, 0, 1]), at_20),
        (changed("routed_experts", (0, 3, 1, 0), 4), "routed_experts is impossible at row 0, column 3, in layer 2"),
        (changed("routed_experts", (2, 30, 0), 0), "routed_experts is impossible at row 2, column 30, in layer 1"),
    ]:
        with pytest.raises(UserError, match=message):
            scored(model, batch | change, mesh)
    assert_near(scored(model, batch, mesh), expected)
    set_stage(model, "base")
    with pytest.raises(UserError, match="attends densely"):
        scored(model, batch, mesh)
    with pytest.raises(UserError, match="has selected_keys, but this model has no indexers"):
        scored(parallelize(tiny_dense_model("llama"), mesh, stage="base"), batch, mesh)


def test_the_recorder_follows_generation_without_a_cache_and_refuses_what_it_cannot_follow():
    prepare_to_generate(model := tiny_model())
    cached, uncached = (generated(model, use_cache=each)[0] for each in (True, False))
    for name in ("selected_keys", "routed_experts"):
        real = cached["attention_mask"]
        assert torch.equal(cached[name][real].sort(-1).values, uncached[name][real].sort(-1).values)
        assert (cached[name][:, -1] == -1).all()
    with pytest.raises(UserError, match="A beam search"), ChoiceRecorder(model) as recorder:
        recorder.choices(model.generate(cached["input_ids"], num_beams=2, max_new_tokens=4))
    with pytest.raises(UserError, match="padded on the left"), ChoiceRecorder(model):
        model(cached["input_ids"], attention_mask=cached["attention_mask"].flip(1))
    assert not model.model._forward_hooks
