"""`python -m benchmarks.gpu`: what it keeps through a crash, and what it does to the table."""

import os
import shutil
import subprocess
import sys
import time
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu import ROOT, runner
from benchmarks.gpu import __main__ as command
from benchmarks.gpu.report import COPY, OURS, WHOLE_STAGE, Outcome, Report, ReportError
from benchmarks.gpu.runner import STAGES, run_stages
from benchmarks.gpu.summary import problems, summarize
from benchmarks.gpu.tiles import CHOICES, adopt, neighbours
from k3_kernels.triton_tiles import TABLE, read_rows, tiles_for
from tests.checkpoints import FIXTURES

STORED = FIXTURES / "gpu-report-1.jsonl"
HEADER = {"gpu": "A GPU", "architecture": "sm_89", "versions": "", "rehearsal": False, "workers": 2}

# A worker that needs no torch. Each of its items does what its name says.
WORKER = """
import os, sys, time
from pathlib import Path
from benchmarks.gpu.report import Outcome, Report

report, stage = Report(Path(sys.argv[1])), sys.argv[2]
for item in report.header["items"][stage]:
    if report.claim(stage, "case", item):
        print("at", item, flush=True)
        if item.startswith("crash"):
            os._exit(9)
        time.sleep(600 * item.startswith("hang"))
        report.add(stage, "case", item, Outcome("passed"))
"""


def new_report(folder, stages=("sweep",), **changes):
    return Report.create(folder / "report.jsonl", HEADER | {"stages": list(stages)} | changes)


def run(folder, items, stages=None):
    report = new_report(folder, stages or items, items=items)
    run_stages(report, time.monotonic() + 600, [sys.executable, "-c", WORKER])
    return Report(report.path)


def statuses(report, stage):
    return {record.item: record.outcome.status for record in report.records(stage)}


def test_a_crash_costs_only_its_own_item(tmp_path):
    names = ["a", "crash 1", "b", "crash 2", "crash 3", "c"]
    report = run(tmp_path, {"tests": names, "timing": ["d"]})
    expected = {name: "crashed" if "crash" in name else "passed" for name in [*names, WHOLE_STAGE]}
    assert statuses(report, "tests") == expected
    assert statuses(report, "timing") == {"d": "passed", WHOLE_STAGE: "passed"}
    assert report.path.read_text().count('"started"') == 7  # no item ran twice
    assert [f"at {r.item}" in r.outcome.detail for r in problems(report)] == [True] * 3


def test_a_stage_that_cannot_start_says_why_and_the_next_one_runs(tmp_path):
    report = run(tmp_path, {"timing": ["a"]}, stages=["slice", "timing"])
    (problem,) = problems(report)
    assert (problem.stage, problem.outcome.status) == ("slice", "crashed")
    assert "KeyError: 'slice'" in summarize(report)
    assert statuses(report, "timing")["a"] == "passed"


@pytest.mark.parametrize(("stage", "fails"), [("graphs", True), ("sweep", False)])
def test_a_hang_ends_with_its_stage(tmp_path, monkeypatch, stage, fails):
    def late_once_it_hangs():
        return 10**6 * ('"hang", "process"' in (tmp_path / "report.jsonl").read_text())

    monkeypatch.setattr(
        runner, "time", SimpleNamespace(monotonic=late_once_it_hangs, sleep=time.sleep)
    )
    report = new_report(tmp_path, [stage], items={stage: ["hang", "never"]})
    run_stages(report, 1, [sys.executable, "-c", WORKER])
    assert statuses(report, stage) == {"hang": "unfinished", WHOLE_STAGE: "unfinished"}
    assert bool(problems(report)) == fails


def test_a_report_cut_off_in_any_line_keeps_what_came_before(tmp_path):
    header, *lines = STORED.read_text().splitlines(keepends=True)
    path, results = tmp_path / "cut.jsonl", 0
    for count, line in enumerate(lines):
        path.write_text("".join([header, *lines[:count], line[: len(line) // 2]]))
        report = Report(path)
        assert sum(record.outcome.status != "started" for record in report.records()) == results
        assert problems(report) or '"stage": "sweep"' in line  # a sweep need not finish
        results += '"started"' not in line
    path.write_text(STORED.read_text().rstrip())  # as an editor may save it
    assert Report(path).records() == Report(STORED).records()


def test_a_stored_report_is_shown(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--show", str(STORED)])
    assert command.main() == 0
    shown = capsys.readouterr().out
    assert "This is a rehearsal" in shown
    assert all(f"\n{stage}: " in shown for stage in STAGES)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda text: "", "is not a report"),
        (lambda text: "[1]\n", "is not a report"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "has format 2"),
        (lambda text: text.replace('"rehearsal": true', '"rehearsal": 1'), "Line 1 .* damaged"),
        (lambda text: text.replace('"started"', '"begun"'), "Line 2 .* damaged"),
        (lambda text: text.replace('"seconds": ', '"seconds": -'), "damaged"),
    ],
)
def test_a_bad_report_is_refused(tmp_path, change, complaint):
    (path := tmp_path / "bad.jsonl").write_text(change(STORED.read_text()))
    with pytest.raises(ReportError, match=complaint):
        Report(path)


def test_an_earlier_report_is_never_overwritten(tmp_path):
    before = new_report(tmp_path).path.read_bytes()
    with pytest.raises(ReportError, match="File exists"):
        new_report(tmp_path, gpu="Another")
    assert (tmp_path / "report.jsonl").read_bytes() == before


def test_the_summary_gives_rates_and_names_absent_and_wrong_peers(tmp_path):
    pytest.importorskip("triton")
    from benchmarks.gpu.case import Case, Trial
    from benchmarks.gpu.measure import Contest
    from benchmarks.gpu.peers import vllm

    report = new_report(tmp_path, ["timing"])
    for case, item, seconds in [(COPY, "torch", 5e-4), ("op", OURS, 1e-3), ("op", "slow", 3e-3)]:
        figures = {"seconds": seconds, "bytes": 10**9}
        report.add("timing", case, item, Outcome("passed", figures=figures))
    contest = Contest(Case("op", lambda: Trial(lambda: torch.ones(3))), milliseconds=0)
    for name, build in {
        "wrong": lambda: Trial(lambda: -torch.ones(3)),
        "nan": lambda: Trial(lambda: torch.ones(3) * torch.nan),
        "absent": lambda: vllm("no_such_kernel"),
    }.items():
        report.add("timing", "op", name, contest.rival(build))
    report.add("timing", "", WHOLE_STAGE, Outcome("passed"))

    lines = {line.split()[0]: line for line in summarize(report).splitlines() if line}
    assert "1000 GB/s ( 50% of a copy)" in lines[OURS]
    assert "ours is 3.00x as fast" in lines["slow"]
    assert "skipped" in lines["absent"]
    assert [record.item for record in problems(report)] == ["wrong", "nan"]


def test_one_wrong_token_of_thousands_fails_and_so_does_a_wrong_expert(monkeypatch):
    pytest.importorskip("triton")
    from benchmarks.gpu import experts, suite
    from benchmarks.gpu.case import Case, Trial
    from benchmarks.gpu.measure import Contest

    right = torch.randn(8192, 64)
    results = iter([right, right.index_fill(0, torch.tensor(5), 0)])
    assert Contest(Case("op", lambda: Trial(results.__next__)), 0).ours().status == "failed"

    build, run = suite.tiny_cases(torch.device("cpu"))["experts"][0], experts.run_experts
    assert Contest(build(), 0).ours().status == "passed"
    monkeypatch.setattr(experts, "run_experts", lambda x, w, ids, *rest: run(x, w, ids ^ 1, *rest))
    assert "differs from the reference" in Contest(build(), 0).ours().detail


def test_no_peer_is_blamed_for_a_crash_of_ours(tmp_path):
    pytest.importorskip("triton")
    from benchmarks.gpu.measure import _without_crashes
    from benchmarks.gpu.worker import Item

    report = new_report(tmp_path, ["compile", "timing"])
    for case, item in [("first", OURS), ("second", "peer")]:
        report.add("compile", case, item, Outcome("crashed"))
    names = product(["first", "second"], [OURS, "peer"])
    items = _without_crashes((Item(*name, lambda: Outcome("passed")) for name in names), report)
    assert [item.run().status for item in items] == ["skipped", "skipped", "passed", "skipped"]


def test_a_choice_of_no_test_fails(tmp_path):
    report = new_report(tmp_path, ["tests", "graphs"], tests="misspelt")
    for stage in ("tests", "graphs"):
        report.add(stage, "", WHOLE_STAGE, Outcome("passed"))
    assert "--tests chose no test" in summarize(report)
    report.add("graphs", "file", "a test", Outcome("passed"))
    assert not problems(report)


def test_a_case_that_cannot_be_built_costs_only_itself(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    from benchmarks.gpu import measure
    from benchmarks.gpu.case import Case, Trial
    from benchmarks.gpu.worker import Work

    builders = [lambda: 1 / 0, lambda: Case("next", lambda: Trial(lambda: torch.ones(3)))]
    monkeypatch.setattr(measure, "tiny_cases", lambda *_: {"op": builders})
    work = Work(new_report(tmp_path, ["compile"], rehearsal=True, ops=["op"]), "compile", 0)
    work.do(measure._items(work))
    assert statuses(work.report, "compile") == {"making its inputs": "failed", OURS: "passed"}
    assert "ZeroDivisionError" in summarize(work.report)


@pytest.mark.exhaustive
def test_an_item_that_hangs_costs_only_itself(tmp_path):
    worker = """
import sys, time, torch
from pathlib import Path
from benchmarks.gpu import worker
from benchmarks.gpu.report import Outcome, Report
for name in ("synchronize", "current_stream", "default_stream"):
    setattr(torch.cuda, name, lambda: None)
worker.ITEM_SECONDS = 1
items = [("", "hang", lambda: time.sleep(600)), ("", "next", lambda: Outcome("passed"))]
worker.Work(Report(Path(sys.argv[1])), "timing", 0).do(iter(items))
"""
    report = new_report(tmp_path, ["timing"])
    run_stages(report, time.monotonic() + 300, [sys.executable, "-c", worker])
    assert statuses(report, "timing") == {
        "hang": "crashed",
        "next": "passed",
        WHOLE_STAGE: "passed",
    }
    assert "Timeout" in problems(report)[0].outcome.detail


@pytest.fixture
def table(tmp_path):
    return shutil.copyfile(TABLE, tmp_path / "tiles.json")


def add_sweep(report, launch, times):
    """Times the launch's first neighbours, where its own tiles take 1 s. 0 is a wrong result."""
    report.add("sweep", launch, OURS, Outcome("passed", figures={"seconds": 1.0}))
    tried = neighbours(launch, tiles_for("default")[launch])
    for (name, tiles), seconds in zip(tried, times, strict=False):
        figures = {"seconds": seconds or 0.1}
        outcome = Outcome("passed" if seconds else "failed", "", figures, {launch: dict(tiles)})
        report.add("sweep", launch, name, outcome)


def test_a_report_changes_only_what_was_clearly_faster_on_its_own_gpu(tmp_path, table):
    report = new_report(tmp_path)
    add_sweep(report, "mla_flash", [0.9, 0, 0.5, 1.2])
    add_sweep(report, "kda_scan", [0.99, 1.5])
    (line,) = adopt(report, table)
    assert "keys=64" in line
    assert "2.00 times" in line
    assert read_rows(table) == read_rows() | {"sm_89": {"mla_flash": {"keys": 64}}}
    assert table.read_text().startswith(TABLE.read_text().removesuffix("\n}\n"))


@pytest.mark.parametrize(
    ("header", "tiles", "complaint"),
    [
        ({"rehearsal": True}, {"kda_scan": {"stages": 4}}, "rehearsal"),
        ({"architecture": "default"}, {"kda_scan": {"stages": 4}}, "names no GPU"),
        ({}, {"kda_scan": {"stages": 400}}, "this version lacks"),
        ({}, {"kda_scan": {"lanes": 4}}, "this version lacks"),
        ({}, {"another_op": {"stages": 4}}, "this version lacks"),
    ],
)
def test_a_refused_report_leaves_the_table(tmp_path, table, header, tiles, complaint):
    report = new_report(tmp_path, **header)
    add_sweep(report, "mla_flash", [0.5])
    report.add("sweep", "mla_flash", "odd", Outcome("passed", "", {"seconds": 0.5}, tiles))
    with pytest.raises(ReportError, match=complaint):
        adopt(report, table)
    assert table.read_bytes() == TABLE.read_bytes()


def test_every_row_of_the_table_can_be_swept_from():
    rows = read_rows()
    assert rows["default"].keys() == CHOICES.keys()
    for name in rows.keys() - {"fp32"}:
        for launch, tiles in tiles_for(name).items():
            assert tiles.keys() == rows["default"][launch].keys()
            assert all(tiles[size] in values for size, values in CHOICES[launch].items())
            assert neighbours(launch, tiles)
    assert all(row.keys() <= CHOICES.keys() for row in rows.values())


@pytest.mark.exhaustive
@pytest.mark.triton
def test_the_whole_command_is_rehearsed_with_no_host_and_few_packages(tmp_path):
    for absent in ("vllm", "sglang", "blake3", "msgspec", "valkey", "obstore", "tiktoken", "httpx"):
        (tmp_path / f"{absent}.py").write_text("raise ImportError('not installed')")
    path = tmp_path / "report.jsonl"
    tests = "test_row_ops or test_m6_rows or test_nan_logits or (graphs and test_kda)"
    options = ["--tiny", "--report", str(path), "--tests", tests]
    subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", *options],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        check=True,
    )
    report = Report(path)
    for stage in STAGES:
        assert list(statuses(report, stage).values()).count("passed") > 1, stage
    swept = {launch for record in report.records("sweep") for launch in record.outcome.tiles}
    assert swept == CHOICES.keys() - {"attn_res_score", "attn_res_blend"}
