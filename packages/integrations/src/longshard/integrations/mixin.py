"""`ParallelTrainerMixin`, which lets a subclass of transformers' `Trainer` train a parallelized model."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from transformers import TrainingArguments
from transformers.trainer_utils import EvalLoopOutput
from typing_extensions import override

from longshard.collectives import agree
from longshard.storage import check_shared
from longshard.train import clip_gradients, parallel_state
from longshard.train.stages import Stage

from .accelerator import MeshAccelerator, WholeStream
from .batch_model import BatchModel
from .padding import count_tokens, with_predicted_labels
from .saving import ShardedSaving, export_on_save_pretrained
from .settings import check_accelerator, check_arguments, check_parents, checked_model, refuse


class ParallelTrainerMixin(ShardedSaving):
    """Adapts a subclass of `transformers.Trainer` to a parallelized model. Name it first among the base classes.

    The trainer behaves as it does under DDP, with each CP group in the place of one process. So
    `per_device_train_batch_size` counts the rows of a CP group. `compute_loss` gets a wrapper that takes whole batches,
    and returns results in the batch's shape. The losses of the indexers and of a prediction layer are added to the
    trainer's loss before backward, and are logged apart as `indexer_loss` and `prediction_loss`. Every rank must call
    `train`, `evaluate`, `predict`, `save_model` and `push_to_hub`.

    Args:
        model: What `load_pretrained` or `parallelize` returned.
        *args: The parent trainer's further arguments.
        **kwargs: The parent trainer's keyword arguments.

    Raises:
        UserError: If the model is not parallelized, a setting cannot work with it, or a parent is a trainer of
            transformers or TRL that longshard does not support. The message names the cause.
    """

    _signature_columns: Any
    _compared_parents = frozenset(["transformers.trainer", "trl.trainer.base_trainer", "trl.trainer.sft_trainer"])
    """The modules of the libraries' trainers whose results the tests compare with this mixin's."""

    def __init__(self, model: nn.Module | None = None, *args: Any, **kwargs: Any) -> None:
        check_parents(type(self), self._compared_parents)
        if kwargs.get("model_init"):
            refuse("model_init", "Pass the result of load_pretrained as model.")
        checked = checked_model(model)
        self._parallel = parallel_state(checked)
        for given in (*args, *kwargs.values()):  # their place differs between the trainers
            if isinstance(given, TrainingArguments):
                check_arguments(given, self._parallel)
        self._batch_model = BatchModel(checked)
        self._step_tokens, self._step_batches = 0, 1
        self._own_sums: dict[str, Tensor] = {}
        self._own_steps = defaultdict[str, set[int]](set)
        self._indexer_grad_norm: Tensor | None = None
        self._shuffling = torch.Generator()
        use_cache, forward = checked.config.use_cache, checked.forward
        super().__init__(checked, *args, **kwargs)
        checked.config.use_cache = use_cache  # training ignores it, and an export should generate with a cache
        checked.forward = forward  # TRL's wrapper would drop the head's arguments
        export_on_save_pretrained(checked)
        if hasattr(self, "router_aux_loss_coef") and (weight := self._parallel.router_loss_weight) is not None:
            self.router_aux_loss_coef, self.aux_loss_enabled = weight, weight > 0  # TRL has taken the config's

    # The parent copies this from the model, where it is the value that stops the plain trainers.
    is_distributed_loading_by_transformers = property(lambda _: False, lambda *_: None)

    @override
    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        check_accelerator(self.accelerator, self._parallel)
        MeshAccelerator.adopt(self.accelerator, self._parallel.mesh, self._add_own_losses, self._clip)
        self.gather_function = partial(  # the parent has bound the original method
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        self.accelerator.prepare_model(self._batch_model)
        self._batch_model.counts_all_labels = self.args.average_tokens_across_devices
        self.args._n_gpu = min(1, self.args.n_gpu)  # or one process that sees several GPUs would use DataParallel

    @override
    def get_cp_size(self) -> int:
        return self._parallel.mesh["cp"].size()

    @override
    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The shards are where the offload policy wants them."""

    @override
    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        return self._batch_model

    @override
    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.save_strategy != "no":  # now, and not at the first save
            check_shared(self._parallel.group, Path(self.args.output_dir))
        return super()._prepare_for_training(*args, **kwargs)  # type: ignore[no-untyped-call]

    @override
    def _set_signature_columns_if_needed(self) -> None:
        """Keep the columns that transformers' own `forward` takes. Ours has no `attention_mask`, for one."""
        super()._set_signature_columns_if_needed()
        if "shard" in self._signature_columns:
            taken = list(inspect.signature(type(self.model).forward).parameters)[1:]
            self._signature_columns = [*taken, "label", "label_ids", *self.label_names]

    @override
    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataset, IterableDataset) and hasattr(dataset, "n_shards"):
            dataset = WholeStream(dataset)
        return super()._get_dataloader(dataset, *args, **kwargs)

    @override
    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        """Keep a sampler off the global generator, which dropout leaves different on each rank and after a resume."""
        sampler: Any = super()._get_train_sampler(train_dataset)
        if getattr(sampler, "generator", self._shuffling) is None:
            sampler.generator = self._shuffling
        return sampler

    @override
    def _run_epoch(self, model: nn.Module, epoch: int, *args: Any, **kwargs: Any) -> None:
        self._shuffling.manual_seed(epoch + (self.args.seed if self.args.data_seed is None else self.args.data_seed))
        super()._run_epoch(model, epoch, *args, **kwargs)  # type: ignore[no-untyped-call]

    @override
    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self.optimizer is not None:
            return self.optimizer
        # The parent takes only what trains now, and a later stage may train more.
        self._parallel.freezer.hold(Stage.SPARSE)
        try:
            optimizer = super().create_optimizer(model)
        finally:
            self._parallel.freezer.hold(self._parallel.stage)
        # The parent gives split experts a group of their own. If they always have one, any `ep` can resume a run.
        routed = {p for moe in self._parallel.spec.moes(self.model) for p in moe.experts.parameters()}
        optimizer.param_groups = [
            group | {"params": parameters}
            for group in optimizer.param_groups
            for are_routed in (False, True)
            if (parameters := [p for p in group["params"] if (p in routed) == are_routed])
        ]
        return optimizer

    @override
    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        return False  # the accelerator clips gradients on any meshes together

    @override
    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        count = super()._get_num_items_in_batch(list(map(with_predicted_labels, batch_samples)), device)
        # The parent divides by the CP size, but our accelerator has counted each CP group only once.
        return count if count is None else torch.as_tensor(count * self.get_cp_size()).round()

    @override
    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return super().floating_point_ops(inputs) // self.get_cp_size()  # the parent adds up all ranks

    @override
    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        batches, labels = super().get_batch_samples(epoch_iterator, num_batches, device)
        (tokens,) = agree(self._parallel.group, {"the step's batches": len(batches)}, [sum(map(count_tokens, batches))])
        self._step_tokens, self._step_batches = sum(tokens) // self.get_cp_size(), len(batches)
        self._batch_model.own_losses.clear()  # those of a callback's own calls
        return batches, labels

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        # The parent averages the ranks' losses only when it logs, so its `train_loss` would differ between them.
        loss: Tensor = self.accelerator.gather(super().training_step(*args, **kwargs)).mean()
        return loss

    def _add_own_losses(self, loss: Tensor) -> Tensor:
        """Add each of longshard's losses of the micro-batch, as its share of the mean over all the step's tokens."""
        trained = [each for each in self._batch_model.own_losses if each.mean.requires_grad]
        for name, weight, mean, tokens in trained:
            # If the step's tokens are not known ahead, its micro-batches count alike.
            estimate = self._step_batches * sum(each.tokens for each in trained if each.name == name)
            share = mean * (tokens / max(1, self._step_tokens or estimate))
            loss = loss + weight * share
            self._own_sums[name] = self._own_sums.get(name, 0) + share.detach()
            self._own_steps[name].add(self.state.global_step)
        self._batch_model.own_losses.clear()
        return loss

    def _clip(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float) -> Tensor:
        """Return the norm that the parent logs. That of added indexers is kept for `log`."""
        norm, self._indexer_grad_norm = clip_gradients(
            self._batch_model.module, max_norm, norm_type, parameters=parameters
        )
        return norm

    @override
    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "grad_norm" in logs and self._indexer_grad_norm is not None:
            logs["indexer_grad_norm"] = float(self._indexer_grad_norm)
        for name in list(self._own_sums) if "loss" in logs else ():
            logs[name] = float(self._own_sums.pop(name)) / len(self._own_steps.pop(name))
        super().log(logs, start_time)

    @override
    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        model = self._batch_model
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        model.always_logits, model.own_losses = not loss_only, []
        try:
            output = super().evaluation_loop(dataloader, description, loss_only, ignore_keys, metric_key_prefix)
        finally:
            losses, model.always_logits, model.own_losses = model.own_losses, False, []
        for name in dict.fromkeys(each.name for each in losses):
            own = [each for each in losses if each.name == name]
            if (tokens := sum(each.tokens for each in own)) and output.metrics is not None:
                total = sum(each.mean * each.tokens for each in own)
                output.metrics[f"{metric_key_prefix}_{name}"] = float(total) / tokens
        return output
