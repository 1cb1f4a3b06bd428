"""LoRA on routed experts and routers, against peft."""

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

from longshard.dtensor import UserError, init_mesh
from longshard.models.configs.reading import load_with_transformers
from longshard.train import export_adapter, export_pretrained, load_pretrained, parallelize, shard_batch, unshard
from longshard.train.internal import read_adapter
from tests.support import hybrid_models
from tests.support.compare import assert_near
from tests.support.hf_models import MINIMAX, packed, random_documents, tiny_dense_model, tiny_model
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.stages import check_stages, use_chunks_of

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
BY_PARAMETER = {"target_modules": ["q_b_proj", "q_proj", "wk"], "target_parameters": EXPERTS}
ALL_LINEAR = {"target_modules": "all-linear"}
DOCUMENTS = random_documents([29, 4, 18])


@pytest.mark.parametrize(
    ("model_type", "targets", "sizes", "options"),
    [
        ("deepseek_v32", ALL_LINEAR, {"cp": 2}, {"ep": 4}),
        ("glm_moe_dsa", ALL_LINEAR, {"cp": 2}, {"offload_activations": True}),
        ("deepseek_v4", BY_PARAMETER, {"cp": 2, "dp_replicate": 2}, {"ep": 2, "activation_checkpointing": True}),
        ("hy_v4", BY_PARAMETER | {"target_parameters": [EXPERTS[1], "gate.weight"]}, {"cp": 4}, {"ep": 2}),
        (MINIMAX, BY_PARAMETER, {"cp": 2}, {}),
    ],
    ids=str,
)
@on_ranks(4)
def test_gradients_match_in_every_stage(model_type, targets, sizes, options):
    use_chunks_of(4)
    config = LoraConfig(r=3, lora_alpha=2, init_lora_weights=False, **targets)
    model = get_peft_model(tiny_model(model_type), config).get_base_model()
    assert "model.layers.1.mlp.experts.lora_B.default.weight" in model.state_dict()
    check_stages(model, init_mesh(**sizes), DOCUMENTS, tolerance=2e-4, **options)


def save_qwen(folder):
    tiny_dense_model("qwen3_moe", num_experts=6).save_pretrained(folder)


def save_multimodal(folder):
    hybrid_models.save_release(folder, "qwen3_5_moe_text")


@pytest.mark.parametrize(
    ("save", "targets", "ep"),
    [(save_qwen, ALL_LINEAR, 2), (save_qwen, BY_PARAMETER, 1), (save_multimodal, BY_PARAMETER, 4)],
)
@on_ranks(4)
def test_the_adapter_loads_in_peft_and_merges(tmp_path, save, targets, ep):
    on_first_rank(save, tmp_path / "in")
    mesh, batch, options = init_mesh(cp=4), packed(DOCUMENTS[:1]), {"stage": "base", "lora": LoraConfig(r=2, **targets)}
    model, micro = load_pretrained(tmp_path / "in", mesh, ep=ep, **options), shard_batch(batch, mesh)
    for _ in range(3):
        model(**micro).loss.backward()
        torch.optim.SGD([p for name, p in model.named_parameters() if "experts" in name], lr=3).step()
    logits = unshard(model(**micro, output_logits=True).logits, micro)
    export_adapter(model, tmp_path / "adapter")
    export_pretrained(model, tmp_path / "merged")
    read_adapter(again := load_pretrained(tmp_path / "in", mesh, **options), tmp_path / "adapter")
    assert_near(unshard(again(**micro, output_logits=True).logits, micro), logits)
    if dist.get_rank() == 0:
        ids, base = batch["input_ids"], hybrid_models.load_release(tmp_path / "in")
        assert (base(ids).logits - logits).abs().max() > 0.1, "or the exports could not be told from the base model"
        assert_near((adapted := PeftModel.from_pretrained(base, tmp_path / "adapter"))(ids).logits, logits)
        assert_near(adapted.merge_and_unload()(ids).logits, logits)
        assert_near(load_with_transformers(tmp_path / "merged")(ids).logits, logits)


class Shapes(TorchDispatchMode):
    """Records the shapes of the results of matmuls and additions."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.__name__.split(".")[0] in ("mm", "bmm", "baddbmm", "add"):
            self.seen.add(tuple(result.shape))
        return result


@on_ranks(1)
def test_no_merged_weights_are_formed_and_peft_can_turn_the_adapter_off():
    config = LoraConfig(r=2, target_modules=[], target_parameters=[*EXPERTS, "gate.weight"], init_lora_weights=False)
    adapted, mesh = get_peft_model(tiny_dense_model("qwen3_moe"), config), init_mesh()
    model, batch = parallelize(adapted.get_base_model(), mesh, stage="base"), packed(DOCUMENTS[:1])
    with Shapes() as shapes:
        model(**shard_batch(batch, mesh)).loss.backward()
    assert shapes.seen
    assert shapes.seen.isdisjoint([(4, 16, 24), (4, 24, 8)])
    with adapted.disable_adapter(), torch.no_grad():
        assert_near(model(**shard_batch(batch, mesh)).loss, tiny_dense_model("qwen3_moe")(**batch).loss)


@on_ranks(1)
def test_all_linear_leaves_out_what_is_block_diagonal_and_other_parameters_are_refused():
    model = parallelize(tiny_model("deepseek_v4"), mesh := init_mesh(), lora=LoraConfig(r=2, **ALL_LINEAR))
    assert not hasattr(model.model.layers[0].self_attn.o_a_proj, "lora_A")
    with pytest.raises(UserError, match="attn_hc cannot have this adapter"):
        parallelize(
            tiny_model("deepseek_v4"), mesh, lora=LoraConfig(target_modules=[], target_parameters=["attn_hc.fn"])
        )
