import os
from importlib.util import find_spec

if os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton"):
    from tests.support import triton_interpreter

    triton_interpreter.install()
