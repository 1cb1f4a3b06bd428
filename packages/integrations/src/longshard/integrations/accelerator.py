"""An `Accelerator` that takes each CP group for one process.

The ranks of a CP group get the same batch, and compute the same loss and metrics from it. Seen like this, the mesh
is plain data parallelism, which the trainers' own code handles.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader, IterableDataset
from typing_extensions import override

from longshard.dtensor import join_dims

from .batch_model import BatchModel

Clip = Callable[[Iterable[Tensor], float, float], Tensor]


class MeshAccelerator(Accelerator):  # type: ignore[misc]
    """Splits data and gathers metrics over the data ranks only."""

    all_ranks_are_main = False
    """While set, each rank does the work of the first, such as writing a file that only it will see."""
    _data_group: dist.ProcessGroup
    _leads_cp_group: bool
    _before_backward: Callable[[Tensor], Tensor]
    _clip: Clip

    @classmethod
    def adopt(
        cls, accelerator: Accelerator, mesh: DeviceMesh, before_backward: Callable[[Tensor], Tensor], clip: Clip
    ) -> None:
        """Turn a trainer's accelerator into one of this class. A trainer has no option to choose the class.

        Args:
            accelerator: The accelerator, which changes in place.
            mesh: The model's mesh.
            before_backward: Takes this data rank's share of the trainer's loss, and returns the loss to differentiate.
            clip: Does the work of `clip_grad_norm_`.
        """
        accelerator.__class__ = cls
        accelerator._data_group = join_dims(mesh, "dp_replicate", "dp_shard").get_group()
        accelerator._leads_cp_group = mesh["cp"].get_local_rank() == 0
        accelerator._before_backward, accelerator._clip = before_backward, clip
        accelerator.dataloader_config.dispatch_batches = False

    @property
    @override
    def num_processes(self) -> int:
        return self._data_group.size()

    @property
    @override
    def process_index(self) -> int:
        return self._data_group.rank()

    @property
    @override
    def is_main_process(self) -> bool:
        return self.all_ranks_are_main or super().is_main_process

    @override
    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
        # A collator that draws random numbers must draw the same ones in all of a CP group.
        if isinstance(seed := data_loader.worker_init_fn, partial) and "rank" in seed.keywords:
            data_loader.worker_init_fn = partial(seed, rank=self.process_index)
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    @override
    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(model, BatchModel):
            return super().prepare_model(model, *args, **kwargs)
        model.bf16 = self.mixed_precision == "bf16"
        return model

    @override
    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        # The trainers expect DDP, which averages the ranks' gradients. A parallelized model adds them up.
        super().backward(self._before_backward(loss / self.num_processes), **kwargs)

    @override
    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        return self._clip(parameters, max_norm, norm_type)

    @override
    def autocast(self, *_: object) -> AbstractContextManager[None]:
        return nullcontext()  # `BatchModel` sets the precision, which must be the same for a reference model

    @override
    def gather(self, tensor: Any) -> Any:
        if self.num_processes == 1:
            return tensor
        return recursively_apply(self._gather_tensor, tensor, error_on_other_type=True)

    @override
    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        use_gather_object = use_gather_object and self.num_processes > 1  # one process keeps its tensors
        try:
            recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if use_gather_object and not self._leads_cp_group:
            input_data = []  # objects are gathered from all ranks, as lists that are then joined
        return super().gather_for_metrics(input_data, use_gather_object)

    @override
    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(own: Tensor) -> Tensor:
            total = own.detach().clone()
            dist.all_reduce(total, dist.ReduceOp.MAX if reduction == "max" else dist.ReduceOp.SUM, self._data_group)
            return total / self.num_processes if reduction == "mean" else total

        return recursively_apply(reduced, tensor, error_on_other_type=True)

    @override
    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return super().unwrap_model(model.module if isinstance(model, BatchModel) else model, *args, **kwargs)

    def _gather_tensor(self, tensor: Tensor) -> Tensor:
        own = torch.atleast_1d(tensor.detach()).contiguous()
        parts = [torch.empty_like(own) for _ in range(self.num_processes)]
        dist.all_gather(parts, own, group=self._data_group)
        return torch.cat(parts)


class WholeStream(IterableDataset[Any]):
    """A streamed data set that hides its shards from accelerate, so that the data ranks take turns in one stream.

    With shards of their own, the ranks would run out at different steps, and wait for each other forever.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        yield from self._dataset

    def set_epoch(self, epoch: int) -> None:
        """Let a shuffled stream choose this epoch's order."""
        self._dataset.set_epoch(epoch)
