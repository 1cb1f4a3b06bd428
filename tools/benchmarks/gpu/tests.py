"""Run the tests that take a GPU where there is one, and record each failure as it comes."""

import os
from collections import Counter
from importlib.util import find_spec

import pytest

from .report import Report
from .tasks import Settings

_KERNEL_TESTS = [
    "triton_sparse",
    "triton_blocks",
    "flash",
    "short_documents",
    "triton",
    "merging",
    "choice",
    "grouped_matmul",
]
FILES = [
    "tests/test_device.py",
    "packages/kernels/tests/conformance",
    *(f"packages/kernels/tests/test_{name}.py" for name in _KERNEL_TESTS),
    "packages/dsa/tests/test_windowed_kernels.py",
]
_SELECTION = "not ascend and not numba"
_REHEARSED = "test_the_log_sum_exp_without_values_has_a_gradient or test_statistics_alone_need_no_values"
"""The suite runs all these files on the CPU anyway. A rehearsal collects them, and runs two tests."""


class _Recorder:
    """A plugin of pytest."""

    def __init__(self, report: Report) -> None:
        self.report, self.outcomes = report, Counter[str]()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[report.outcome] += 1
        self.pytest_collectreport(report)

    def pytest_collectreport(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if report.failed:
            self.report.add(report.nodeid, failure=report.longreprtext[-800:])


def run_tests(settings: Settings) -> None:
    # Tests that need a process of their own are forked, which fails once `is_available()` has initialized CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    options = ["--quiet", "--tb=short", "--no-summary", "-k", _REHEARSED if settings.is_rehearsal else _SELECTION]
    if find_spec("xdist") and not settings.is_rehearsal:
        options += ["--numprocesses", str(min(8, os.cpu_count() or 1)), "--dist", "worksteal"]
    recorder = _Recorder(settings.report)
    code = pytest.main([*options, *FILES], plugins=[recorder])
    settings.report.add("pytest", failure=f"it has ended with {code!r}" if code else None, **recorder.outcomes)
