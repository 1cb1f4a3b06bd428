"""Run TRL's trainers that generate on a mesh, and TRL's own on the whole model in one process."""

import os
import warnings

import datasets
import pytest
import transformers
import trl
import trl.trainer.grpo_trainer
import trl.trainer.rloo_trainer

from longshard.integrations import trl as our_trl
from longshard.models import convert, from_pretrained
from longshard.train import load_pretrained
from tests.support.hf_models import tiny_dense_model
from tests.support.ranks import on_first_rank
from tests.support.trainers import Result, launched, on_one_process, run, tokenizer

_SETTINGS = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "logging_steps": 1}
_SETTINGS |= {"max_steps": 2, "optim": "sgd", "learning_rate": 0.02, "save_strategy": "no", "max_grad_norm": 0}
_SETTINGS |= {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "max_completion_length": 8}
# Answers of unequal lengths. The padding token's zero embedding would tie all index scores.
_SETTINGS |= {"generation_kwargs": {"suppress_tokens": [0], "sequence_bias": [[[1], 2.0]]}}


def prompts(count=16):
    texts = [" ".join(str((n + 7 * t) % 50) for t in range(7 + n % 5)) for n in range(count)]
    return datasets.Dataset.from_dict({"prompt": texts})


def reward(completion_ids, **_):
    return [sum(token % 3 == 0 for token in ids) / len(ids) + ids[0] / 100 for ids in completion_ids]


def rollout(prompts, trainer):
    """Answers that depend only on the prompt, and on their place among its answers."""
    asked = tokenizer()(prompts).input_ids
    answers = [
        [5 + (ids[0] + 13 * (n % 2) + 5 * t) % 50 for t in range(3 + (n % 2 + ids[0]) % 4)] + [1]
        for n, ids in enumerate(asked)
    ]
    return {"prompt_ids": asked, "completion_ids": answers, "logprobs": None}


def save_converted(folder, model_type="qwen3", topk=6, block_size=None, **changes):
    """Write `dense` and `model`, which is that with added indexers."""

    def save():
        for part in (tiny_dense_model(model_type, **changes), tokenizer()):
            part.save_pretrained(folder / "dense")
        convert(folder / "dense", folder / "model", topk=topk, block_size=block_size)

    on_first_rank(save)
    return folder / "model"


def make_trainer(kind, model, output, *, module=our_trl, given=None, **settings):
    """`kind` is "GRPO", "RLOO" or "Distillation". Call it inside `launched`, unless the trainer is to run alone."""
    os.environ.update(OMP_NUM_THREADS="1", TRL_EXPERIMENTAL_SILENCE="1")
    datasets.disable_progress_bars()
    warnings.simplefilter("ignore", FutureWarning)
    arguments = {"processing_class": tokenizer(), "train_dataset": prompts(), "eval_dataset": prompts(4)}
    if kind != "Distillation":
        arguments["reward_funcs"], settings = reward, {"num_generations": 2} | settings
    args = getattr(trl, f"{kind}Config")(str(output), **_SETTINGS | settings)
    trainer = getattr(module, f"{kind}Trainer")(model=model, args=args, **arguments | (given or {}))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def results_of(trainer, **options):
    """Train, and leave out what only longshard has, the times, and the means of nothing."""
    logs, gradients = run(trainer, **options)
    logs = [{key: value for key, value in log.items() if value is not None} for log in logs]
    logs = [{key: value for key, value in log.items() if "indexer" not in key and "time" not in key} for log in logs]
    return Result(logs, {name: each for name, each in gradients.items() if "indexer" not in name})


def run_parent(kind, folder, **options):
    def alone():
        model = from_pretrained(folder)
        with pytest.MonkeyPatch.context() as patch:  # TRL would load a converted reference dense
            for module in (trl.trainer.grpo_trainer, trl.trainer.rloo_trainer):
                patch.setattr(module, "create_model_from_path", lambda name, **_: from_pretrained(name))
            trainer = make_trainer(kind, model, folder.parent / "parent", module=trl, **options)
        return results_of(trainer)

    return on_one_process(alone)


def run_ours(kind, folder, mesh, load=None, **options):
    with launched():
        model = load_pretrained(folder, mesh, **{"stage": "frozen"} | (load or {}))
        return results_of(make_trainer(kind, model, folder.parent / "ours", **options))
