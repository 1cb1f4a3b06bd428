"""Run a test's body on real gloo ranks."""

import faulthandler
import functools
import gc
import inspect
import multiprocessing
import os
import pkgutil
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# A fork of this server starts in milliseconds, and a fresh interpreter in seconds. Missing modules are passed over.
multiprocessing.set_forkserver_preload(
    [
        "pytest",
        "accelerate",
        "longshard.dsa",
        "longshard.integrations.trl",
        "longshard.kernels.fused",
        "longshard.train",
        "longshard.cli.train.run",
        "peft",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "trl",
        "transformers.trainer",
        "transformers.data.data_collator",
        "transformers.models.deepseek_v4.modeling_deepseek_v4",
        "transformers.models.deepseek_v32.modeling_deepseek_v32",
        "transformers.models.glm_moe_dsa.modeling_glm_moe_dsa",
        *(
            f"transformers.models.{name}.modeling_{name}"
            for name in ("axk2", "hy_v4", "llama", "minimax_m3_vl", "mistral", "qwen2", "qwen3", "qwen3_moe")
        ),
        *(f"transformers.models.{name}.modeling_{name}" for name in ("glm5_next", "qwen3_5", "qwen4_exp")),
    ]
)
_SECONDS = 180


def on_device(test):
    """Decorate a test to run it in a process of its own, where `init_mesh` picks the accelerator if there is one."""
    return on_ranks(1, gloo=False)(test)


def on_ranks(size=None, gloo=True, prepare=None):
    """Decorate a test to run it on `size` ranks; by default, on as many as its `ranks` argument says.

    Each rank first calls `prepare`, which returns the name of a backend to use in place of gloo.
    """

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            _launch(size or arguments["ranks"], f"{test.__module__}:{test.__name__}", arguments, gloo, prepare)

        run.starts_ranks = True
        return run

    return decorate


def on_first_rank(function, *args, **kwargs):
    if dist.get_rank() == 0:
        function(*args, **kwargs)
    dist.barrier()


def _launch(size, name, arguments, gloo, prepare):
    with tempfile.TemporaryDirectory() as folder:
        job = (size, gloo and Path(folder, "store").as_uri(), name, arguments, prepare)
        group = torch.multiprocessing.start_processes(_main, job, size, join=False, start_method="forkserver")
        deadline = time.monotonic() + _SECONDS
        try:
            while not group.join(timeout=1, grace_period=0.5):
                assert time.monotonic() < deadline, f"the ranks still run after {_SECONDS} seconds"
        finally:
            for process in group.processes:
                process.kill()


def _main(rank, size, store, name, arguments, prepare):
    faulthandler.enable()  # or a crash in native code shows only its signal
    gc.freeze()  # or the first full collection copies every page of the fork server
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if store:
        os.environ.update(CUDA_VISIBLE_DEVICES="")
        dist.init_process_group(prepare() if prepare else "gloo", store, timedelta(seconds=_SECONDS // 2), size, rank)
    inspect.unwrap(pkgutil.resolve_name(name))(**arguments)
    if store and dist.is_initialized():  # an example may have destroyed the group
        dist.barrier()
