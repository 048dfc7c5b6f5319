"""Runs the kernels' tests, or those that replay CUDA graphs, with each test as an item."""

from collections.abc import Iterator
from functools import partial

import pytest

from benchmarks.gpu.report import Outcome
from benchmarks.gpu.worker import Item, Work

_GRAPH_TESTS = "tests/kernels/test_triton_graphs.py"
_GOLDEN = "tests/model/test_golden.py"
_ARGUMENTS = {
    "tests": [
        "tests/kernels",
        f"{_GOLDEN}::test_tiny_prefills_and_decodes_through_every_kind_of_layer",
        "--ignore-glob=*/test_cpu_*",
        "--ignore=tests/kernels/test_triton_compile.py",  # these are for GPUs that are not here
        f"--ignore={_GRAPH_TESTS}",
    ],
    "graphs": [_GRAPH_TESTS, f"{_GOLDEN}::test_a_whole_decode_step_replays_from_a_cuda_graph"],
}


def run(work: Work) -> None:
    options = ["-m", "triton", "-k", work.report.header["tests"], "--tb=short"]
    plugins = ["-p", "no:cacheprovider"]
    status = pytest.main([*_ARGUMENTS[work.stage], *options, *plugins], plugins=[_Items(work)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        # A failed test is in the report already. Anything else is the stage's own failure.
        raise SystemExit(0 if status == pytest.ExitCode.TESTS_FAILED else f"pytest: {status!r}")


class _Items:
    """A pytest plugin that lets the workers share out the tests."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.phases: list[pytest.TestReport] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            outcome = Outcome("failed", report.longreprtext[-3000:])
            self.work.report.add(self.work.stage, report.nodeid, "importing it", outcome)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.phases.append(report)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self.work.do(self._items(session.items))
        return True

    def _items(self, tests: list[pytest.Item]) -> Iterator[Item]:
        # The tests of fault M6, offsets past 2**31, take many GB each, so one worker runs them all.
        large = [test for test in tests if test.name.startswith("test_m6_")]
        rest = [test for test in tests if test not in large]
        for test in (large if self.work.index == 0 else []) + rest:
            file, _, name = test.nodeid.partition("::")
            yield Item(file, name, partial(self._run, test))

    def _run(self, test: pytest.Item) -> Outcome:
        self.phases.clear()
        test.ihook.pytest_runtest_protocol(item=test, nextitem=None)
        figures = {"seconds": sum(phase.duration for phase in self.phases)}
        for phase in self.phases:
            if phase.failed:
                return Outcome("failed", phase.longreprtext[-3000:], figures)
            if phase.skipped:
                return Outcome("skipped", phase.longrepr[2])  # type: ignore[index]
        return Outcome("passed", figures=figures)
