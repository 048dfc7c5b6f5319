"""Check, time and tune the Triton kernels on this GPU, and save a report as it goes."""

import argparse
import os
import platform
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.gpu import ROOT
from benchmarks.gpu.report import Report, ReportError
from benchmarks.gpu.runner import STAGES, run_stages
from benchmarks.gpu.summary import problems, summarize
from benchmarks.gpu.tiles import adopt

_OPS = ["attn_res", "kda", "mla", "indexer", "experts", "rows"]
_BYTES_PER_WORKER = 8 * 2**30
_MOST_WORKERS = 16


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
    header = _examine_machine(options.tiny) | {
        "rehearsal": options.tiny,
        "stages": [stage for stage in STAGES if stage in options.stages],
        "ops": options.ops,
        "tests": options.tests,
        "peers": [str(Path(folder).resolve()) for folder in options.peers],
    }
    path = options.report or Path(time.strftime("gpu-report-%Y%m%d-%H%M%S.jsonl"))
    report = Report.create(path, header)
    print(f"{header['gpu']}. Saving to {path}", flush=True)
    run_stages(report, deadline=began + 60 * (minutes or (60 if options.tiny else 9.5)))
    return report


def _examine_machine(tiny: bool) -> dict[str, Any]:
    import torch

    from k3_kernels.kernel_set import KernelsUnavailableError
    from k3_kernels.triton_runtime import current_gpu, describe

    if tiny:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    elif not torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET") == "1":
        raise ReportError("This needs a GPU, and TRITON_INTERPRET unset. --tiny needs neither.")
    try:
        description = describe(torch.device("cpu" if tiny else "cuda"))
    except KernelsUnavailableError as error:
        raise ReportError(str(error)) from None
    # Most of the time goes into compiling, on the CPU, so several processes share the GPU.
    room = 1 if tiny else torch.cuda.mem_get_info()[0] // _BYTES_PER_WORKER
    return {
        "gpu": description,
        "architecture": current_gpu().architecture,
        "versions": f"torch {torch.__version__}, Python {platform.python_version()}, {_commit()}",
        "workers": max(min(len(os.sched_getaffinity(0)), room, _MOST_WORKERS), 1),
    }


def _commit() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.check_output(
            command, cwd=ROOT, stderr=subprocess.DEVNULL, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "not a git checkout"


if __name__ == "__main__":
    sys.exit(main())
