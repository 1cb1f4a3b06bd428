import os
from importlib.util import find_spec

import pytest
import torch

if os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton"):
    from tests.support import triton_interpreter

    triton_interpreter.install()


@pytest.fixture
def deterministic():
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)
