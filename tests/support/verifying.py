"""Run the comparison of `longshard verify` inside `@on_ranks`."""

import torch
import torch.distributed as dist

from longshard.cli.verify.comparison import compare
from longshard.cli.verify.parallel import parallel_step
from longshard.fully_shard import MixedPrecisionPolicy
from longshard.train.options import BF16, ParallelOptions


def failed_groups(case, mesh, stage="sparse", bf16=False, **options):
    """Return the groups of checks that fail, on every rank."""
    options = ParallelOptions(stage=stage, mp_policy=BF16 if bf16 else MixedPrecisionPolicy(), **options)
    result = parallel_step(case, mesh, options)
    checks = [result and compare(case, options, *result, torch.device("cpu"))]
    dist.broadcast_object_list(checks)
    return {check.group for check in checks[0] if not check.passed}
