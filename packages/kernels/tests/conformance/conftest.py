"""Run each test of this folder on every built-in backend, or on the one that `--backend` names.

A test gets its cases by naming `backend`, and any of `dtype`, `is_sparse` and `seed`. Each takes the values that the
backend supports.
"""

import importlib
import itertools

import pytest

from tests.support import backends, flash_stand_in, npu_stand_in

QUICK_SEEDS = 6


def pytest_addoption(parser):
    parser.addoption("--backend", help="A built-in backend, or MODULE:NAME for one that importing MODULE registers.")
    parser.addoption("--backend-device", default="cpu", help="The device of a backend of your own.")


def pytest_configure(config):
    config.addinivalue_line("markers", "only(**fields): for the backends whose description has these values")
    config.addinivalue_line("markers", "dtypes(*dtypes): for those of a backend's dtypes that are among these")
    config.addinivalue_line("markers", "quick_in_interpreter(**values): Triton's other cases are slow without a GPU")


def chosen_backends(config):
    if not (chosen := config.getoption("backend")):
        return backends.BUILT_IN.values()
    if chosen in backends.BUILT_IN:
        return [backends.BUILT_IN[chosen]]
    module, _, name = chosen.rpartition(":")
    if not module:
        raise pytest.UsageError(f"--backend must be MODULE:NAME or one of {', '.join(backends.BUILT_IN)}.")
    importlib.import_module(module)
    return [backends.registered(name, config.getoption("backend_device"))]


def pytest_generate_tests(metafunc):
    required = [each for marker in metafunc.definition.iter_markers("only") for each in marker.kwargs.items()]
    dtypes = metafunc.definition.get_closest_marker("dtypes")
    names = [name for name in ("dtype", "is_sparse", "seed") if name in metafunc.fixturenames]
    cases = []
    for backend in chosen_backends(metafunc.config):
        if any(getattr(backend, name) != value for name, value in required):
            continue
        axes = {
            "dtype": [dtype for dtype in backend.tolerances if not dtypes or dtype in dtypes.args],
            "is_sparse": [True, False] if backend.is_general else [False],
            "seed": range(backend.seeds),
        }
        for values in itertools.product(*(axes[name] for name in names)):
            case = dict(zip(names, values, strict=True))
            marks = [pytest.mark.slow] if is_extra(backend, **case) else []
            cases.append(pytest.param(backend, *values, id=label(backend, **case), marks=marks))
    metafunc.parametrize(["backend", *names], cases)


def is_extra(backend, dtype=None, seed=None, **_):
    """Whether a case is a further seed, or a further dtype of a random case or in the interpreter."""
    is_other_dtype = dtype not in (None, backend.dtype)
    if seed is None:
        return is_other_dtype and backend.is_interpreted
    return is_other_dtype or seed >= QUICK_SEEDS


def label(backend, dtype=None, is_sparse=None, seed=None):
    # `-k npu` would also select every test with "input" in its name.
    name = "ascend" if backend is backends.NPU else backend.name
    stage = {True: "sparse", False: "dense"}.get(is_sparse)
    return "-".join(str(part).removeprefix("torch.") for part in (name, dtype, stage, seed) if part is not None)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if marker := item.get_closest_marker("quick_in_interpreter"):
            case = item.callspec.params
            is_quick = all(case[name] in values for name, values in marker.kwargs.items())
            if getattr(case["backend"], "is_interpreted", False) and not is_quick:
                item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _stand_ins(backend, monkeypatch):
    if backend is backends.FLASH:
        flash_stand_in.use(monkeypatch)
    if backend is backends.NPU:
        npu_stand_in.install()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test whose calls all went to the torch backend must not count as passed."""
    backend = item.funcargs["backend"]
    backend.calls.clear()
    result = yield
    if not backend.calls:
        if backend.name in backends.BUILT_IN:
            pytest.fail(f"{backend.name} ran no operator")
        pytest.skip(f"{backend.name} takes none of this test's calls")
    return result
