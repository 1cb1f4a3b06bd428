import os

import torch

# Without a GPU the Triton kernels run in its interpreter, which must be chosen before Triton is imported.
if torch.cuda.device_count() == 0:
    os.environ.setdefault("TRITON_INTERPRET", "1")

# TRL reports each new trainer to the hub.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
