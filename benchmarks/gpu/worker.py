"""Runs the items of one stage that no other worker has claimed. `runner.py` starts it."""

import faulthandler
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.gpu.report import Outcome, Report

# An item that takes longer counts as hung. Its worker ends, and the next one goes on.
ITEM_SECONDS = 120

_MODULES = {
    "tests": "kernel_tests",
    "graphs": "kernel_tests",
    "slice": "whole_model",
    "copies": "copies",
    "compile": "measure",
    "timing": "measure",
    "sweep": "measure",
}


class Item(NamedTuple):
    case: str
    name: str
    run: Callable[[], Outcome]


@dataclass(frozen=True)
class Work:
    report: Report
    stage: str
    index: int  # among the stage's workers

    @property
    def rehearsal(self) -> bool:
        return self.report.header["rehearsal"]

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.rehearsal else torch.device("cuda", 0)

    def do(self, items: Iterator[Item]) -> None:
        for case, name, run in items:
            if not self.report.claim(self.stage, case, name):
                continue
            if not self.rehearsal and self.stage != "slice":  # whose items compile a whole model
                faulthandler.dump_traceback_later(ITEM_SECONDS, exit=True, file=sys.__stderr__)
            try:
                outcome = run()
            except Exception:
                outcome = Outcome("failed", traceback.format_exc(limit=-6))
            if not self.rehearsal:
                # After a fault on the GPU this raises, and the runner starts a sound process.
                _synchronize(outcome.detail)
            faulthandler.cancel_dump_traceback_later()
            self.report.add(self.stage, case, name, outcome)
            if not self.rehearsal and torch.cuda.current_stream() != torch.cuda.default_stream():
                sys.exit("A capture that failed has left its stream in use.")


def _synchronize(detail: str) -> None:
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        sys.exit(f"{detail}\n{error}")
    torch.cuda.empty_cache()  # other workers need the room


def main(path: str, stage: str, index: str) -> None:
    faulthandler.enable()
    work = Work(Report(Path(path)), stage, int(index))
    sys.path += work.report.header["peers"]
    if work.rehearsal:
        from tests.interpreter import speed_up_interpreter

        warnings.simplefilter("ignore")
        speed_up_interpreter()
    import_module(f"benchmarks.gpu.{_MODULES[stage]}").run(work)


if __name__ == "__main__":
    main(*sys.argv[1:])
