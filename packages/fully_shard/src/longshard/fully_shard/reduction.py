"""All-reduce the gradients of replicated parameters, through the grad-ready stream."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.profiler import record_function

from longshard.collectives import in_backward
from longshard.dtensor import as_dtensor

from .grad_ready import set_grad_reduce_handle, side_stream
from .main_grad import get_gradient, set_main_grad
from .policies import CommFusionPolicy, MixedPrecisionPolicy
from .tensors import local_part

_BUCKET_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Reducer:
    """Sums or averages the gradients of one unit's replicated parameters over `group`."""

    group: dist.ProcessGroup
    mean: bool
    precision: MixedPrecisionPolicy
    fusion: CommFusionPolicy

    def launch(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Start to all-reduce each parameter's local gradient. The results are in place after `wait_grad_handle`."""
        for params in self._buckets(gradients):
            # The default is at least fp32, since these parameters are few and small, and are never cast.
            dtype = self.precision.reduce_dtype or torch.promote_types(params[0].dtype, torch.float32)
            with record_function("longshard::all_reduce"):
                bucket = torch.cat([gradients[param].flatten() for param in params]).to(dtype)
                work = dist.all_reduce(bucket, group=self.group, async_op=True)
            if not bucket.is_cpu:
                bucket.record_stream(side_stream())
            set_grad_reduce_handle(work, partial(self._accumulate, params, bucket))

    def _buckets(self, gradients: Mapping[Tensor, Tensor]) -> Iterator[list[Tensor]]:
        bucket, size = list[Tensor](), 0
        for param in sorted(gradients, key=lambda param: str(param.dtype)):
            size += gradients[param].nbytes
            if bucket and (
                size > _BUCKET_BYTES or param.dtype != bucket[0].dtype or not self.fusion.enable_comm_fusion
            ):
                yield bucket
                bucket, size = [], gradients[param].nbytes
            bucket.append(param)
        if bucket:
            yield bucket

    @torch.no_grad()
    def _accumulate(self, params: list[Tensor], bucket: Tensor) -> None:
        if not in_backward():  # the backward that launched it has failed
            return
        main = self.precision.apply_grad_on_fp32_main_grad
        if self.mean:
            bucket /= self.group.size()
        bucket = bucket if main else bucket.to(params[0].dtype)
        for param, flat in zip(params, bucket.split([local_part(param).numel() for param in params]), strict=True):
            part = flat.view_as(local_part(param))
            if (accumulated := get_gradient(param)) is not None:
                local_part(accumulated).add_(part)
                continue
            if len(params) > 1 and not self.fusion.comm_fusion_zero_copy:
                part = part.clone()
            gradient = as_dtensor(part, cast(DTensor, param).device_mesh, cast(DTensor, param).placements, param.shape)
            if main:
                set_main_grad(param, gradient)
            else:
                param.grad = gradient
