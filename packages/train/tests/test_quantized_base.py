"""A frozen base that stays in FP8 or FP4, against the same one upcast."""

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from longshard.dtensor import UserError, init_mesh
from longshard.fully_shard import CPUOffloadPolicy, local_part
from longshard.train import Checkpoints, export_pretrained, load_pretrained, shard_batch
from longshard.train.internal import BF16
from tests.support.compare import assert_near, assert_same_gradients, whole
from tests.support.dense_models import quantize
from tests.support.hf_models import packed, random_documents, stored_weights, tiny_model
from tests.support.hybrid_models import tiny_hybrid_model
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.released_models import save_release
from tests.support.stages import share_of, use_chunks_of

DOCUMENTS = random_documents([140, 4, 18, 7])
WITH_EXPERTS = {"target_modules": ["q_b_proj", "kv_b_proj"], "target_parameters": ["experts.gate_up_proj"]}


def save_fp8(folder):
    """Its blocks end inside rows, and ranks' rows end inside blocks."""
    tiny_model(attention_bias=True).save_pretrained(folder)
    quantize(folder, parts=("self_attn", "experts", "mlp.down_proj"))


def both(folder, mesh, targets, **options):
    for keep in (True, False):
        torch.manual_seed(0)
        lora = LoraConfig(r=2, init_lora_weights=False, **targets)
        yield load_pretrained(folder, mesh, lora=lora, keep_quantized=keep, **options)


def packed_names(model):
    return {name for name, weight in model.named_parameters() if weight.dtype == torch.uint8}


@pytest.mark.parametrize("save", [save_release, save_fp8])
@pytest.mark.parametrize(
    ("sizes", "targets", "options"),
    [
        ({"cp": 3}, {}, {}),
        ({"cp": 2}, WITH_EXPERTS, {"ep": 2, "activation_checkpointing": True}),
        ({"dp_replicate": 2}, WITH_EXPERTS, {"offload_policy": CPUOffloadPolicy(), "offload_activations": True}),
    ],
    ids=["cp", "ep", "offload"],
)
def test_it_gives_the_same_losses_gradients_and_export(tmp_path, save, sizes, targets, options):
    save(tmp_path / "in")
    compare(ranks=3 if sizes.get("cp") == 3 else 4, folder=tmp_path, sizes=sizes, targets=targets, options=options)


@on_ranks()
def compare(ranks, folder, sizes, targets, options):
    use_chunks_of(16)
    ours, upcast = both(folder / "in", mesh := init_mesh(**sizes), targets, **options)
    assert not packed_names(upcast)
    for part in ("down_proj", "gate_up_proj", "self_attn.q_b_proj.base_layer.weight", "shared_experts.up_proj.weight"):
        assert any(name.endswith(part) for name in packed_names(ours)), part
    micro = shard_batch(packed(share_of(DOCUMENTS, mesh)), mesh)
    (found := ours(**micro).loss).backward()
    (expected := upcast(**micro).loss).backward()
    assert_near(found, expected, 1e-5)
    assert_same_gradients(ours, {name: p.grad for name, p in upcast.named_parameters() if p.grad is not None})
    export_pretrained(ours, folder / "ours")
    export_pretrained(upcast, folder / "upcast")
    torch.testing.assert_close(stored_weights(folder / "ours"), stored_weights(folder / "upcast"), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"mp_policy": BF16}], ids=["bf16", "bf16 policy"])
@on_ranks(2)
def test_in_bf16_it_is_bit_for_bit_and_a_checkpoint_goes_from_one_to_the_other(tmp_path, options):
    on_first_rank(save_release, tmp_path / "in")
    ours, upcast = both(tmp_path / "in", mesh := init_mesh(), {}, ep=2, **options)
    micro = shard_batch(packed(share_of(DOCUMENTS, mesh)), mesh)
    for model in (ours, upcast):
        model(**micro).loss.backward()
    gradients = (
        {name: whole(p.grad) for name, p in each.named_parameters() if p.grad is not None} for each in (ours, upcast)
    )
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    for step, (saved, resumed) in enumerate([(upcast, ours), (ours, upcast)], 1):
        (optimizer := torch.optim.AdamW(saved.parameters(), fused=True)).step()
        Checkpoints(tmp_path / "run", saved, optimizer).save(step)
        assert Checkpoints(tmp_path / "run", resumed, torch.optim.AdamW(resumed.parameters())).resume()[0] == step
        assert torch.equal(saved(**micro).loss, resumed(**micro).loss)


@on_ranks(1)
def test_only_what_is_frozen_for_good_stays_quantized(tmp_path):
    save_release(tmp_path)
    mesh = init_mesh()
    assert not packed_names(load_pretrained(tmp_path, mesh))
    frozen = load_pretrained(tmp_path, mesh, trainable=False)
    # 32 values of FP4 take 16 bytes, and their factor 1, which is padded to 4.
    assert local_part(frozen.model.layers[0].mlp.experts.down_proj).shape == (4, 64, 20)
    assert "model.layers.0.self_attn.o_a_proj.weight" in packed_names(frozen)
    saving = load_pretrained(tmp_path, mesh, lora=LoraConfig(target_modules=["q_a_proj"], modules_to_save=["o_b_proj"]))
    assert not any("o_b_proj" in name for name in packed_names(saving))


@pytest.mark.parametrize("key", ["weight", "weight_scale_inv"])
@on_ranks(2)
def test_a_weight_that_is_not_finite_is_refused(tmp_path, key):
    def save():
        save_fp8(tmp_path)
        weights = load_file(tmp_path / "model.safetensors")
        weights[f"model.layers.1.self_attn.o_proj.{key}"][-1, -1] = torch.nan
        save_file(weights, tmp_path / "model.safetensors")

    on_first_rank(save)
    with pytest.raises(UserError, match=r"o_proj\.weight in .* is damaged"):
        load_pretrained(tmp_path, init_mesh(), trainable=False)


@on_ranks(1)
def test_a_frozen_hybrid_that_is_mostly_quantized_runs(tmp_path):
    tiny_hybrid_model("qwen3_next").save_pretrained(tmp_path)
    quantize(tmp_path, parts=("_proj",))
    micro = shard_batch(packed(DOCUMENTS), mesh := init_mesh())
    kept, upcast = (
        load_pretrained(tmp_path, mesh, trainable=False, keep_quantized=keep, stage="base") for keep in (True, False)
    )
    with torch.no_grad():
        assert_near(kept(**micro).lm_loss, upcast(**micro).lm_loss, 1e-5)
