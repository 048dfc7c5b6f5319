"""Check, time and tune the Triton kernels on this GPU, and save a report as it goes."""

import argparse
import signal
import sys
import time
from pathlib import Path

from benchmarks.gpu.machine import examine_machine
from benchmarks.gpu.report import Report, ReportError
from benchmarks.gpu.runner import STAGES, run_stages
from benchmarks.gpu.summary import problems, summarize
from benchmarks.gpu.tiles import adopt

# KDA comes last, as its peers tune themselves for minutes.
_OPS = ["attn_res", "experts", "mla", "indexer", "rows", "kda"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--report", type=Path, metavar="FILE", help="default: gpu-report-TIME.jsonl")
    add("--minutes", type=float, help="the most that it may take (default: 9.5; 60 with --tiny)")
    add("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    add("--ops", nargs="+", choices=_OPS, default=_OPS, help="the ops to time and sweep")
    add("--tests", default="", metavar="EXPRESSION", help="choose tests as pytest's -k does")
    add(
        "--peers",
        nargs="+",
        default=[],
        metavar="FOLDER",
        help="more folders that hold vllm/, sglang/ or fla/, such as unpacked wheels",
    )
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--tiny", action="store_true", help="rehearse with no GPU, at tiny sizes, interpreted")
    mode("--show", type=Path, metavar="FILE", help="only print a report")
    mode("--adopt", type=Path, metavar="FILE", help="only put a report's best tiles in the table")
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    try:
        if options.adopt:
            return _adopt(Report(options.adopt))
        report = Report(options.show) if options.show else _run(options)
    except ReportError as error:
        parser.error(str(error))
    print(summarize(report))
    if not options.show:
        print(f"\nThe report is {report.path}")
    return 1 if problems(report) else 0


def _adopt(report: Report) -> int:
    print("\n".join(adopt(report)) or "No tiles beat those in use, so the table is unchanged.")
    return 0


def _run(options: argparse.Namespace) -> Report:
    began, minutes = time.monotonic(), options.minutes
    if minutes is not None and not minutes > 0:
        raise ReportError("--minutes must be more than 0.")
    if absent := [folder for folder in options.peers if not Path(folder).is_dir()]:
        raise ReportError(f"--peers {absent[0]} is not a folder.")
    header = examine_machine(options.tiny) | {
        "rehearsal": options.tiny,
        "stages": [stage for stage in STAGES if stage in options.stages],
        "ops": options.ops,
        "tests": options.tests,
        "peers": [str(Path(folder).resolve()) for folder in options.peers],
    }
    path = options.report or Path(time.strftime("gpu-report-%Y%m%d-%H%M%S.jsonl"))
    report = Report.create(path, header)
    print(f"{header['gpu']}. Saving to {path}", flush=True)
    for ending in (signal.SIGTERM, signal.SIGHUP):  # as Ctrl-C does, these end the workers too
        signal.signal(ending, signal.default_int_handler)
    run_stages(report, deadline=began + 60 * (minutes or (60 if options.tiny else 9.5)))
    return report


if __name__ == "__main__":
    sys.exit(main())
