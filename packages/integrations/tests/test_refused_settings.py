"""What cannot work is refused, with a message that names it."""

import pytest
import torch
import transformers
import trl

from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy
from longshard.integrations import accelerator, mixin, saving
from longshard.train import parallelize
from tests.support.hf_models import tiny_model
from tests.support.ranks import on_ranks
from tests.support.trainers import CONFIGS, KINDS, OURS, PARENTS, launched, make_trainer

REFUSED = {"deepspeed": {"zero_optimization": {}}, "fsdp": True, "fp16": True, "bf16_full_eval": True}
REFUSED |= {"torch_compile": True, "use_liger_kernel": True, "neftune_noise_alpha": 5, "auto_find_batch_size": True}
REFUSED |= {"save_on_each_node": True, "enable_jit_checkpoint": True, "activation_offloading": True}
REFUSED |= {"parallelism_config": object(), "optim": "adafactor", "chat_template_path": "a/model"}


@on_ranks(1)
def test_a_training_argument_is_refused_by_name(tmp_path):
    model = parallelize(tiny_model(), init_mesh())
    for kind in KINDS:
        for name, value in REFUSED.items():
            args = CONFIGS[kind](str(tmp_path), use_cpu=True)
            setattr(args, name, value)  # the constructor would ask for DeepSpeed, or for a GPU
            with pytest.raises(ValueError, match=f"^{name}.* does not work"):
                OURS[kind](model=model, args=args)


@on_ranks(2)
def test_a_way_of_batching_that_splits_a_cp_group_is_refused(tmp_path):
    model = parallelize(tiny_model(), init_mesh(cp=2))
    for name, settings in {
        "dispatch_batches": {"accelerator_config": {"dispatch_batches": True}},
        "even_batches": {"accelerator_config": {"even_batches": False}},
        "batch_rebalance": {"train_sampling_strategy": "batch_rebalance"},
    }.items():
        with launched(), pytest.raises(ValueError, match=f"^{name}"):
            make_trainer("Trainer", model, tmp_path, **settings)


@on_ranks(2)
def test_ranks_that_accelerate_does_not_know_of_are_refused(tmp_path):
    with pytest.raises(ValueError, match="torchrun"):
        make_trainer("Trainer", parallelize(tiny_model(), init_mesh()), tmp_path)


@on_ranks(1)
def test_a_model_that_is_not_parallelized_is_refused(tmp_path):
    for kind in KINDS:
        for model in (tiny_model(), "a/name", None):
            with pytest.raises(ValueError, match=r"Pass model=.*load_pretrained"):
                make_trainer(kind, model, tmp_path)
    with pytest.raises(ValueError, match=r"Pass ref_model=.*load_pretrained"):
        make_trainer("DPOTrainer", parallelize(tiny_model(), init_mesh()), tmp_path, given={"ref_model": tiny_model()})


@on_ranks(1)
def test_gradients_outside_grad_are_refused(tmp_path):
    model = parallelize(tiny_model(), init_mesh(), mp_policy=MixedPrecisionPolicy(apply_grad_on_fp32_main_grad=True))
    with pytest.raises(ValueError, match="apply_grad_on_fp32_main_grad"):
        make_trainer("Trainer", model, tmp_path)


@on_ranks(2)
def test_the_plain_trainers_name_ours(tmp_path):
    model = parallelize(tiny_model(), init_mesh(cp=2))
    for kind in KINDS:
        with launched(), pytest.raises(ValueError, match=r"longshard\.integrations"):
            make_trainer(kind, model, tmp_path, classes=PARENTS)


@on_ranks(2)
def test_ddp_names_our_trainers():
    with pytest.raises(ValueError, match=r"longshard\.integrations"):
        torch.nn.parallel.DistributedDataParallel(parallelize(tiny_model(), init_mesh(cp=2)))


@on_ranks(1)
def test_reading_logits_that_were_not_kept_says_how_to_get_them(tmp_path):
    trainer = make_trainer("Trainer", parallelize(tiny_model(), init_mesh()), tmp_path)
    batch = next(iter(trainer.get_train_dataloader()))
    model = trainer._wrap_model(trainer.model)
    out = model(**batch)
    for read in (lambda: out.logits, lambda: out["logits"], lambda: out.get("logits")):
        with pytest.raises(ValueError, match="output_logits=True"):
            read()
    assert model(**batch, output_logits=True).logits.shape[:2] == batch["input_ids"].shape


@pytest.mark.parametrize(
    ("ours", "parent"),
    [
        (saving.ShardedSaving, transformers.Trainer),
        (mixin.ParallelTrainerMixin, transformers.Trainer),
        (OURS["DPOTrainer"], trl.DPOTrainer),
        (accelerator.MeshAccelerator, accelerator.Accelerator),
    ],
)
def test_the_methods_that_we_override_still_exist(ours, parent):
    members = {name: getattr(member, "fget", member) for name, member in vars(ours).items()}
    overridden = [name for name, member in members.items() if getattr(member, "__override__", False)]
    assert overridden
    assert [name for name in overridden if not hasattr(parent, name)] == []


@pytest.mark.parametrize("parent", ["GRPOTrainer", "RLOOTrainer", "RewardTrainer", "DPOTrainer", "Seq2SeqTrainer"])
def test_a_parent_that_was_never_compared_with_the_mixin_is_refused(parent):
    """TRL's DPO needs more than the mixin, namely longshard's own class."""

    class UsersSubclass(getattr(transformers if parent == "Seq2SeqTrainer" else trl, parent)):
        pass

    with pytest.raises(ValueError, match=f"'s {parent} does not work"):
        type("Mixed", (mixin.ParallelTrainerMixin, UsersSubclass), {})(model=None)
