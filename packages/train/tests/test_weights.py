"""Hugging Face folders, in and out."""

import json
import resource
import signal
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from longshard.dtensor import init_mesh
from longshard.fully_shard import CPUOffloadPolicy
from longshard.models.files import weight_files
from longshard.storage.folders import sharing
from longshard.storage.tensors import chunking, parallel_writing, reading, writing
from longshard.train import Checkpoints, export_pretrained, load_pretrained, parallelize, shard_batch, unshard
from tests.support.compare import assert_near, assert_same_gradients, whole
from tests.support.hf_models import one_process, packed, random_documents, stored_weights, tiny_model
from tests.support.ranks import on_first_rank, on_ranks

PREDICTION = "model.layers.3.eh_proj.weight"


def rewrite(folder, change, **config):
    weights = {key: tensor.clone() for key, tensor in stored_weights(folder).items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


@pytest.mark.parametrize(
    ("ranks", "sizes", "changes", "saving"),
    [
        (3, {"cp": 3}, {}, {"max_shard_size": "20KB"}),
        (4, {"cp": 2, "dp_replicate": 2}, {"model_type": "glm_moe_dsa"}, {"save_original_format": False}),
        (2, {"cp": 2}, {"tie_word_embeddings": True}, {}),
        (4, {"cp": 2, "ep": 2}, {}, {}),
        (4, {"cp": 2, "ep": 2}, {"n_routed_experts": 6}, {"save_original_format": False}),
        (4, {"dp_replicate": 2, "ep": 2}, {}, {}),
        (4, {"cp": 4}, {"n_routed_experts": 3}, {}),
    ],
    ids=[
        "several files",
        "fused experts",
        "tied",
        "ep",
        "ep and rows of experts",
        "ep and replicas",
        "rows of experts",
    ],
)
@on_ranks()
def test_a_model_passes_exactly_through_loading_training_and_export(ranks, sizes, changes, saving, tmp_path):
    chunking._CHUNK, writing._FILE_BYTES, parallel_writing._MESSAGE_BYTES = 100, 10_000, 2_000
    options = {"offload_policy": CPUOffloadPolicy(), "activation_checkpointing": True, "ep": sizes.pop("ep", 1)}
    mesh, reference, documents = init_mesh(**sizes), tiny_model(**changes), random_documents([25])
    on_first_rank(reference.save_pretrained, tmp_path / "in", **saving)
    model = load_pretrained(tmp_path / "in", mesh, **options)
    model(**shard_batch(packed(documents), mesh)).loss.backward()
    assert_same_gradients(model, one_process(reference, documents, "sparse").gradients)

    torch.optim.SGD(model.parameters(), lr=0.1).step()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(BPE({"a": 0, "b": 1, "c": 2}, merges=[])))
    export_pretrained(model, tmp_path / "out", tokenizer=tokenizer)
    exported, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert exported.config.architectures == [type(reference).__name__]
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out")) == 3
    torch.testing.assert_close(
        exported.state_dict(), {k: whole(t) for k, t in model.state_dict().items()}, rtol=0, atol=0
    )
    micro = shard_batch({"input_ids": documents[0]["input_ids"][None]}, mesh)
    assert_near(exported(documents[0]["input_ids"][None]).logits, unshard(model(**micro).logits, micro), 1e-5)
    writing._FILE_BYTES = 2**30
    export_pretrained(model, tmp_path / "out", overwrite=True)
    sizes = [path.stat().st_size for path in tmp_path.glob("out/*.safetensors")]
    assert len(sizes) == ranks
    assert max(sizes) <= 1.1 * sum(sizes) / ranks
    assert (tmp_path / "out/tokenizer.json").exists()


@on_ranks(1)
def test_a_folder_that_is_not_empty_is_refused_without_overwrite(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ValueError, match="not empty"):
        export_pretrained(parallelize(tiny_model(), init_mesh()), tmp_path)


def quantize(weights, dequantized, block=(5, 7)):
    generator = torch.Generator().manual_seed(0)
    weights[PREDICTION] = torch.randn(9, 9, generator=generator)
    weights["model.layers.3.enorm.weight"] = torch.ones(9, dtype=torch.bfloat16)
    dequantized.update(weights)
    for key in [key for key, t in weights.items() if t.ndim == 2 and "proj" in key and "weights_proj" not in key]:
        rows, columns = weights[key].shape
        scale = 0.01 + torch.rand(-(-rows // block[0]), -(-columns // block[1]), generator=generator) / 50
        factors = torch.kron(scale, torch.ones(block))[:rows, :columns]
        weights[key], weights[f"{key}_scale_inv"] = (weights[key] / factors).to(torch.float8_e4m3fn), scale
        dequantized[key] = weights[key].float() * factors


@on_ranks(3)
def test_fp8_weights_are_exported_dequantized_with_their_prediction_layer(tmp_path):
    chunking._CHUNK, dequantized = 100, {}
    on_first_rank(tiny_model().save_pretrained, tmp_path / "in")
    config = {
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [5, 7]},
        "num_nextn_predict_layers": 1,
    }
    on_first_rank(rewrite, tmp_path / "in", lambda weights: quantize(weights, dequantized), **config)
    mesh = init_mesh(cp=3)
    export_pretrained(load_pretrained(tmp_path / "in", mesh), tmp_path / "fp32")
    export_pretrained(load_pretrained(tmp_path / "in", mesh), tmp_path / "downcast", dtype=torch.bfloat16)
    export_pretrained(load_pretrained(tmp_path / "in", mesh, dtype=torch.bfloat16), tmp_path / "bf16")
    if dist.get_rank() == 0:
        torch.testing.assert_close(stored_weights(tmp_path / "fp32"), dequantized, rtol=0, atol=0)
        kept_in_fp32 = ("mlp.gate.weight", "e_score_correction_bias", "weights_proj.weight")
        in_bf16 = {
            key: tensor if key.endswith(kept_in_fp32) else tensor.bfloat16() for key, tensor in dequantized.items()
        }
        for name in ("downcast", "bf16"):
            torch.testing.assert_close(stored_weights(tmp_path / name), in_bf16, rtol=0, atol=0)
            config = json.loads((tmp_path / name / "config.json").read_text())
            assert (config["dtype"], config["num_nextn_predict_layers"]) == ("bfloat16", 1)
            assert "quantization_config" not in config


EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"


@on_ranks(2)
def test_a_weight_that_does_not_fit_is_named(tmp_path):
    mesh = init_mesh(cp=2)
    for message, change in [
        (f"Missing .*{EXPERT}", lambda weights: weights.pop(EXPERT)),
        ("Unexpected .*model.layers.4.x", lambda weights: weights.update({"model.layers.4.x": torch.ones(1)})),
        (rf"{EXPERT} is \[8, 3\], not \[8, 24\]", lambda weights: weights.update({EXPERT: torch.ones(8, 3)})),
        (
            f"needs {EXPERT}_scale_inv",
            lambda weights: weights.update({EXPERT: weights[EXPERT].to(torch.float8_e4m3fn)}),
        ),
    ]:
        dist.barrier()
        on_first_rank(tiny_model().save_pretrained, tmp_path)
        on_first_rank(rewrite, tmp_path, change)
        with pytest.raises(ValueError, match=message):
            load_pretrained(tmp_path, mesh)
    dist.barrier()
    on_first_rank((tmp_path / "model.safetensors").write_bytes, b"version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match=r"model\.safetensors cannot be read"):
        load_pretrained(tmp_path, mesh)


@pytest.mark.parametrize(
    ("model_type", "changes", "replicas", "options"),
    [
        ("deepseek_v32", {}, 1, {"ep": 4}),
        ("glm_moe_dsa", {"tie_word_embeddings": True}, 2, {"ep": 2, "lora": {"r": 2, "init_lora_weights": False}}),
        ("qwen3", {"tie_word_embeddings": True, "index_n_heads": 4}, 1, {"lora": {"r": 2, "init_lora_weights": False}}),
    ],
    ids=["ep", "tied, LoRA, ep and replicas", "tied, LoRA and grouped queries"],
)
@on_ranks(4)
def test_four_ranks_write_a_quarter_each_of_a_model_that_fits_one_file(
    model_type, changes, replicas, options, tmp_path
):
    mesh, opened = init_mesh(cp=2, dp_replicate=replicas), set()
    lora = LoraConfig(**options.pop("lora")) if "lora" in options else None
    stage = "base" if model_type == "qwen3" else "frozen"  # transformers leaves added indexers out
    model = parallelize(tiny_model(model_type, **changes), mesh, stage=stage, lora=lora, **options)

    def note(event, arguments):
        if event == "open" and set(arguments[1] or "") & set("w+"):
            opened.add(str(arguments[0]).partition(".partial/files/")[2])

    sys.addaudithook(note)
    with mock.patch.multiple(dist, send=None, recv=None, isend=None, irecv=None):
        export_pretrained(model, out := tmp_path / "out")
    sizes = {str(file.relative_to(out)): file.stat().st_size for file in out.rglob("*") if file.is_file()}
    assert 0.15 <= sum(sizes.get(name, 0) for name in opened) / sum(sizes.values()) <= 0.35, sizes
    with torch.no_grad():
        micro = shard_batch({"input_ids": (ids := torch.arange(25)[None])}, mesh)
        logits = unshard(model(**micro).logits, micro)
        assert_near(AutoModelForCausalLM.from_pretrained(out)(ids).logits, logits, 1e-5)


@on_ranks(2)
def test_an_export_that_runs_out_of_room_on_one_rank_keeps_the_old_folder(tmp_path):
    model = parallelize(tiny_model(), init_mesh(cp=2))
    export_pretrained(model, tmp_path / "out")
    before, parallel_writing._MESSAGE_BYTES = stored_weights(tmp_path / "out"), 2_000
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    for rank in range(2):
        limit = 20_000 if dist.get_rank() == rank else resource.RLIM_INFINITY
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        with pytest.raises(ValueError, match=f"could not be written. On rank {rank}: .*File too large"):
            export_pretrained(model, tmp_path / "out", overwrite=True)
    dist.barrier()
    torch.testing.assert_close(stored_weights(tmp_path / "out"), before)
    assert list(tmp_path.rglob(".*")) == []


@on_ranks(4)
def test_without_a_shared_disk_an_export_reaches_the_first_machine_and_a_save_is_refused(tmp_path):
    model, disk = parallelize(tiny_model(), init_mesh(cp=2), ep=4), tmp_path / f"machine-{dist.get_rank() // 2}"
    sharing._SECONDS_TO_APPEAR = 0.2
    (disk / ".out.partial/files").mkdir(parents=True, exist_ok=True)  # as a killed export leaves it
    dist.barrier()
    with pytest.raises(OSError, match=r"Rank 2 cannot see.* that all machines share"):
        Checkpoints(disk, model, torch.optim.SGD(model.parameters())).save(1)
    export_pretrained(model, disk / "out")
    out = tmp_path / "machine-0/out"
    assert [file for file in (tmp_path / "machine-1").rglob("*") if file.is_file()] == []
    assert list(out.parent.iterdir()) == [out]
    assert len(list(out.glob("*.safetensors"))) == 2
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(out).state_dict(), tiny_model().state_dict())


@on_ranks(3)
def test_the_digest_does_not_depend_on_the_ranks_that_read_it(tmp_path):
    on_first_rank(tiny_model().save_pretrained, tmp_path, max_shard_size="20KB")
    files = weight_files.WeightFiles(tmp_path)
    with mock.patch.object(reading, "_first_rows", wraps=reading._first_rows) as read:
        digest = files.digest(dist.group.WORLD)
    assert 1 <= read.call_count <= -(-len(files.files) // 3)
    assert digest == files.digest()
