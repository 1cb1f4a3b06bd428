"""`named_weights` yields an export's tensors, and `gather_model` makes the model that an export would load as."""

import weakref
from functools import partial

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file

from longshard.dtensor import UserError, init_mesh
from longshard.fully_shard import CPUOffloadPolicy
from longshard.models import convert, from_pretrained
from longshard.models.serving import export_for_serving
from longshard.storage.tensors import chunking
from longshard.train import export_pretrained, gather_model, load_pretrained, named_weights, parallelize
from longshard.train.internal import BF16
from tests.support import hybrid_models, minimax
from tests.support.hf_models import GATED_TYPES, HY_VL, MINIMAX, stored_weights, tiny_dense_model, tiny_model
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.released_models import save_release

ON_EXPERTS = LoraConfig(r=2, target_modules=["q_b_proj"], target_parameters=["experts.gate_up_proj"])


def save_converted(model_type, folder, **options):
    is_hybrid = model_type in hybrid_models.HYBRID_TYPES
    dense = hybrid_models.tiny_hybrid_model(model_type) if is_hybrid else tiny_dense_model(model_type)
    dense.save_pretrained(folder.with_name("dense"))
    convert(folder.with_name("dense"), folder, topk=8, **options)


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.03) if parameter.requires_grad else None
    return model


def assert_same_bytes(found, expected):
    assert found.keys() == expected.keys()
    for key, tensor in found.items():
        assert (tensor.shape, tensor.dtype) == (expected[key].shape, expected[key].dtype), key
        assert torch.equal(tensor.flatten().view(torch.uint8), expected[key].flatten().view(torch.uint8)), key


@pytest.mark.parametrize(
    ("save", "sizes", "options", "dtype"),
    [
        (save_release, {"cp": 2}, {"lora": ON_EXPERTS, "ep": 2}, None),
        (save_release, {"dp_replicate": 2}, {"lora": ON_EXPERTS}, "source"),
        (save_release, {}, {"prediction_loss_weight": 0.1, "offload_policy": CPUOffloadPolicy()}, torch.bfloat16),
        (
            partial(save_converted, "qwen3_moe"),
            {"cp": 2},
            {"lora": LoraConfig(r=2, trainable_token_indices=[4]), "ep": 2},
            None,
        ),
        (partial(hybrid_models.save_release, text_type="qwen3_5_moe_text"), {}, {"stage": "base", "ep": 2}, None),
    ],
    ids=["lora", "quantized", "prediction", "converted", "multimodal"],
)
@on_ranks(2)
def test_the_streamed_weights_are_the_exports(tmp_path, save, sizes, options, dtype):
    chunking._CHUNK = 200
    on_first_rank(save, tmp_path / "in")
    model = trained(load_pretrained(tmp_path / "in", init_mesh(**sizes), **options))
    found = dict(named_weights(model, dtype=dtype))
    export_pretrained(model, tmp_path / "out", dtype=dtype)
    files = (tmp_path / "out").rglob("*.safetensors")
    assert_same_bytes(found, {key: tensor for file in files for key, tensor in load_file(file).items()})


@pytest.mark.parametrize(
    ("save", "program", "options"),
    [
        (partial(save_converted, "llama", block_size=4), "transformers", {"lora": LoraConfig(r=2)}),
        (partial(save_converted, "qwen3", block_size=4), "mlx", {}),
        (partial(save_converted, "qwen3_5_moe_text"), "transformers", {"ep": 2}),
        (minimax.save_release, "transformers", {"ep": 2}),
        (save_release, "transformers", {"prediction_loss_weight": 0.1}),
    ],
    ids=["llama", "qwen3", "hybrid", "minimax", "v4"],
)
@on_ranks(2)
def test_the_served_form_is_that_of_the_export(tmp_path, save, program, options):
    chunking._CHUNK = 200
    on_first_rank(save, tmp_path / "in")
    model = trained(load_pretrained(tmp_path / "in", init_mesh(cp=2), **options))
    found = dict(named_weights(model, serving=program))
    export_pretrained(model, tmp_path / "out", dtype=torch.bfloat16)
    on_first_rank(lambda: export_for_serving(tmp_path / "out", tmp_path / "served", program=program, check=False))
    assert_same_bytes(found, stored_weights(tmp_path / "served"))


@on_ranks(1)
def test_each_tensor_is_a_copy_that_nothing_else_holds_and_refusals_come_at_the_call():
    model = parallelize(tiny_model("llama"), init_mesh())
    before, alive = dict(named_weights(model)), []
    for _, tensor in named_weights(model):
        assert not any(each() is not None for each in alive)
        alive.append(weakref.ref(tensor.zero_()))
    assert_same_bytes(dict(named_weights(model)), before)
    for arguments, message in [
        ({"serving": "vllm"}, "Convert with --block-size"),
        ({"serving": "vllm", "dtype": "fp8"}, "only in bf16"),
    ]:
        with pytest.raises(UserError, match=message):
            named_weights(model, **arguments)
    with pytest.raises(UserError, match="generates sparsely"):
        gather_model(parallelize(tiny_model(), init_mesh(), stage="base"))


@pytest.mark.parametrize(
    "model_type",
    [
        "deepseek_v32",
        "glm_moe_dsa",
        "deepseek_v4",
        "qwen3_moe",
        *GATED_TYPES,
        HY_VL,
        MINIMAX,
        *hybrid_models.HYBRID_TYPES,
    ],
)
@on_ranks(2)
def test_the_gathered_model_generates_as_the_export_does(tmp_path, model_type):
    is_first, is_dense = torch.distributed.get_rank() == 0, model_type == hybrid_models.KIMI
    options = {"stage": "base" if is_dense else "sparse", "lora": LoraConfig(r=2), "mp_policy": BF16}
    model = trained(parallelize(tiny_model(model_type), init_mesh(cp=2), **options))
    before = torch.get_rng_state()
    gathered = gather_model(model, dtype=torch.float32, keep=is_first)
    assert torch.equal(torch.get_rng_state(), before)
    export_pretrained(model, tmp_path)
    assert gather_model(model)(torch.arange(20)[None], use_cache=False).logits.isfinite().all()  # in bf16
    if not is_first:
        assert gathered is None
        return
    settings = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (
        each.generate(torch.arange(20)[None], **settings) for each in (gathered, from_pretrained(tmp_path))
    )
    torch.testing.assert_close(found.logits, expected.logits)
    with torch.autocast("cpu", torch.bfloat16):
        assert gathered.generate(torch.arange(20)[None], **settings).logits[-1].isfinite().all()
