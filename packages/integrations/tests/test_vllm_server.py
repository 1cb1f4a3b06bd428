"""The trainers that generate, with TRL's client and a stand-in for a vLLM server."""

import pytest
import torch
import torch.distributed as dist
import trl
from peft import LoraConfig

from longshard.dtensor import UserError, init_mesh
from longshard.models.serving import export_for_serving
from longshard.train import export_pretrained, load_pretrained
from tests.support.hf_models import stored_weights
from tests.support.on_policy import make_trainer, run_ours, run_parent, save_converted
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.trainers import assert_same_results, launched, save_model
from tests.support.vllm_stand_in import Server, install, serving


@pytest.mark.parametrize(
    ("ranks", "cp", "settings"), [(2, 2, {}), (4, 2, {"top_k": 9, "temperature": 0.7, "beta": 0.1})]
)
@on_ranks()
def test_grpo_with_a_server_equals_trls_own(tmp_path, ranks, cp, settings):
    install()
    # TRL 1.20's own trainer does not send a mixture of experts under the names of its files.
    dense_layers, ep = (3, 1) if trl.__version__.startswith("1.20.") else (1, 2)
    folder = save_model(tmp_path, "deepseek_v32", index_head_dim=128, first_k_dense_replace=dense_layers)
    settings |= {"learning_rate": 0.2, "vllm_importance_sampling_mode": "token_truncate"}
    servers = [Server(folder) for _ in range(2)]
    with serving(servers[0]) as server:
        expected = run_parent("GRPO", folder, per_device_train_batch_size=4 * ranks // cp, **server | settings)
    with serving(servers[1]) as server:
        found = run_ours("GRPO", folder, init_mesh(cp=cp), {"ep": ep}, **server | settings)
    # The server rounds the weights, where the smallest difference can grow to that of a last bit of bf16.
    assert_same_results(found, expected, 2e-3, keys=["loss", "reward", "kl", "entropy", "grad_norm", "num_tokens"])
    if dist.get_rank() == 0:
        assert sorted(servers[1].prompts) == sorted(servers[0].prompts)
        assert len(servers[1].updates) == 2
        assert not torch.equal(*(update["lm_head.weight"] for update in servers[1].updates))


def save_servable(folder):
    model = save_converted(folder, "llama", topk=256, block_size=128, head_dim=128, num_attention_heads=2)
    on_first_rank(export_for_serving, model, folder / "served", program="vllm", check=False)
    return model


@pytest.mark.parametrize("kind", ["GRPO", "RLOO", "Distillation"])
@on_ranks(2)
def test_a_converted_model_with_an_adapter_reaches_the_server_merged_and_in_its_form(tmp_path, kind):
    install()
    folder, lora = save_servable(tmp_path), LoraConfig(r=2, init_lora_weights=False)
    given = {"teacher_model": str(tmp_path / "dense")} if kind == "Distillation" else {}
    with launched(), serving(server := Server(tmp_path / "served", samples=False)) as settings:
        model = load_pretrained(folder, init_mesh(cp=2), lora=lora, score_outputs=1)
        (trainer := make_trainer(kind, model, tmp_path / "out", given=given, **settings)).train()
        trainer.vllm_generation.sync_weights()
    export_pretrained(model, tmp_path / "export")
    if dist.get_rank() == 0:
        export_for_serving(tmp_path / "export", tmp_path / "expected", program="vllm", check=False)
        expected = {key: tensor.bfloat16() for key, tensor in stored_weights(tmp_path / "expected").items()}
        torch.testing.assert_close(server.weights, expected, rtol=0, atol=0)
        assert (len(server.updates), len(server.prompts)) == (3, 8)


@on_ranks(2)
def test_a_server_that_would_attend_otherwise_is_refused(tmp_path):
    install()
    folder, native, mesh = save_servable(tmp_path), save_model(tmp_path / "native", index_head_dim=128), init_mesh(cp=2)
    other = save_model(tmp_path / "other", index_head_dim=128, index_topk=9)
    for trained, served, message in [
        (folder, tmp_path / "dense", "with dense attention, and the model trains with top-k 256"),
        (folder, folder, "with dense attention"),
        (folder, tmp_path / "on/another/machine", "cannot be read here"),
        (native, other, "with top-k 9, and the model trains with top-k 6"),
    ]:
        with serving(Server(served)) as settings, pytest.raises(UserError, match=message):
            run_ours("GRPO", trained, mesh, **settings)
