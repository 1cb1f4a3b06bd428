"""Run a trainer on a mesh, and the parent trainer on the Hugging Face model in one process."""

import os
import warnings
from contextlib import contextmanager
from typing import NamedTuple

import datasets
import pytest
import torch.distributed as dist
import transformers
import trl
from tokenizers import Tokenizer, models, pre_tokenizers

from longshard.integrations import transformers as our_transformers
from longshard.integrations import trl as our_trl
from longshard.train import load_pretrained
from tests.support.compare import assert_near, whole
from tests.support.hf_models import VOCABULARY, tiny_dense_model, tiny_model
from tests.support.ranks import on_first_rank

KINDS = ["Trainer", "SFTTrainer", "DPOTrainer"]
OURS = {"Trainer": our_transformers.Trainer, "SFTTrainer": our_trl.SFTTrainer, "DPOTrainer": our_trl.DPOTrainer}
PARENTS = {"Trainer": transformers.Trainer, "SFTTrainer": trl.SFTTrainer, "DPOTrainer": trl.DPOTrainer}
CONFIGS = {"Trainer": transformers.TrainingArguments, "SFTTrainer": trl.SFTConfig, "DPOTrainer": trl.DPOConfig}
_SPECIAL = ["<pad>", "<eos>", "<user>", "<assistant>", "<end>"]
_SETTINGS = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "logging_steps": 1}
# Adam would blow rounding noise up to whole steps.
_SETTINGS |= {"max_steps": 2, "optim": "sgd", "learning_rate": 0.02, "save_strategy": "no"}
_SETTINGS |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2}


def tokenizer():
    words = [*_SPECIAL, *map(str, range(VOCABULARY - len(_SPECIAL)))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(_SPECIAL)
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    template += "{% if add_generation_prompt %}<assistant>{% endif %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", chat_template=template
    )


def save_model(folder, model_type="glm_moe_dsa", **changes):
    """Write a tiny model and its tokenizer. Grouped-query types get no indexers, since transformers would skip them."""
    build = tiny_dense_model if model_type in ("llama", "qwen3_moe") else tiny_model
    for part in (build(model_type, **changes), tokenizer()):
        on_first_rank(part.save_pretrained, folder / "model")
    return folder / "model"


def rows_for(kind, count=16):
    """No two rows have the same lengths, so the data ranks never have the same numbers of tokens or labels."""

    def turn(role, first, length):
        return [{"role": role, "content": " ".join(str((first + 7 * n) % 50) for n in range(length))}]

    rows = [{"prompt": turn("user", n, 2 + n % 5), "completion": turn("assistant", 3 * n, 3 + n)} for n in range(count)]
    if kind == "DPOTrainer":
        worse = [turn("assistant", 5 * n + 1, 2 + n * 5 % 7) for n in range(count)]
        return [
            {"prompt": row["prompt"], "chosen": row["completion"], "rejected": bad}
            for row, bad in zip(rows, worse, strict=True)
        ]
    if kind == "Trainer":
        chats = tokenizer().apply_chat_template([row["prompt"] + row["completion"] for row in rows], return_dict=False)
        return [{"input_ids": ids, "labels": [-100] * 3 + ids[3:], "unused": "text"} for ids in chats]
    return rows


@contextmanager
def launched():
    """Set the variables that torchrun would. Without them, accelerate takes the process to be alone."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (variables | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}).items():
            patch.setenv(name, value)
        yield


def make_trainer(kind, model, output, *, classes=OURS, given=None, **settings):
    """Call it inside `launched`, unless the trainer is to run alone."""
    os.environ["OMP_NUM_THREADS"] = "1"
    datasets.disable_progress_bars()
    warnings.simplefilter("ignore", FutureWarning)
    arguments = {"processing_class": tokenizer(), "train_dataset": datasets.Dataset.from_list(rows_for(kind))}
    arguments["eval_dataset"] = datasets.Dataset.from_list(rows_for(kind, 8))
    if kind == "Trainer":
        arguments["data_collator"] = transformers.DataCollatorForSeq2Seq(arguments["processing_class"])
    args = CONFIGS[kind](str(output), **_SETTINGS | settings)
    trainer = classes[kind](model=model, args=args, **arguments | (given or {}))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


class Result(NamedTuple):
    logs: list
    gradients: dict
    """Those of the last step."""


class _Recorder(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model=None, **_):
        named = [(name.removeprefix("base_model.model."), p.grad) for name, p in model.named_parameters()]
        self.gradients = {name: whole(gradient).clone() for name, gradient in named if gradient is not None}


def run(trainer, **options):
    trainer.add_callback(recorder := _Recorder())
    trainer.train(**options)
    timed = ("runtime", "per_second", "preparation_time", "total_flos")
    logs = [{key: value for key, value in log.items() if not key.endswith(timed)} for log in trainer.state.log_history]
    return Result(logs, recorder.gradients)


def on_one_process(function):
    """Call `function` on the first rank, where it must use no collective, and share what it returns."""
    results = [function() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(results)
    return results[0]


def run_parent(kind, folder, dtype="float32", **options):
    def alone():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        return run(make_trainer(kind, model, folder.parent / "parent", classes=PARENTS, **options))

    return on_one_process(alone)


def run_ours(kind, folder, mesh, load=None, **options):
    with launched():
        model = load_pretrained(folder, mesh, **{"stage": "frozen"} | (load or {}))
        return run(make_trainer(kind, model, folder.parent / "ours", **options))


def assert_same_results(found, expected, tolerance=2e-4, keys=None):
    """Compare the gradients, and the logged values that `keys` names; by default all."""
    for log, wanted in zip(found.logs, expected.logs, strict=True):
        if keys is not None:
            log, wanted = ({key: each[key] for key in keys if key in each} for each in (log, wanted))
        assert log == pytest.approx(wanted, rel=tolerance, abs=tolerance / 10), f"{log} is not {wanted}"
    assert found.gradients.keys() == expected.gradients.keys()
    for name, gradient in found.gradients.items():
        assert_near(gradient, expected.gradients[name], tolerance, name)
