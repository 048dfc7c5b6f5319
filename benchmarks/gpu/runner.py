"""Runs each stage in processes of its own, within its share of the time.

A fault on a GPU spoils its whole process. So when a worker dies, the item that it was on is
recorded as crashed, and a new worker goes on with the next.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu import ROOT
from benchmarks.gpu.report import WHOLE_STAGE, Outcome, Report, Status, tally

WORKER = (sys.executable, "-m", "benchmarks.gpu.worker")

# The stages that run together, and their share of the time. What a phase leaves goes to the rest.
_PHASES = {
    ("tests", "graphs", "slice"): 45,
    ("copies",): 5,
    ("compile",): 22,
    ("timing",): 16,
    ("sweep",): 12,
}
_IN_PARALLEL = ("tests", "compile")  # whatever is timed has the GPU to itself
STAGES = tuple(stage for phase in _PHASES for stage in phase)
_LOG_TAIL = 3000


def run_stages(report: Report, deadline: float, command: Sequence[str] = WORKER) -> None:
    chosen = report.header["stages"]
    phases = [([s for s in phase if s in chosen], share) for phase, share in _PHASES.items()]
    phases = [(stages, share) for stages, share in phases if stages]
    while phases:
        now, (stages, share) = time.monotonic(), phases[0]
        end = now + (deadline - now) * share / sum(share for _, share in phases)
        with tempfile.TemporaryDirectory() as scratch:
            _run_phase(report, stages, end, command, Path(scratch))
        for stage in stages:
            print(f"{stage}: {tally(report, stage)}, by {time.monotonic() - now:.0f} s", flush=True)
        del phases[0]


def _run_phase(
    report: Report, stages: list[str], end: float, command: Sequence[str], scratch: Path
) -> None:
    began, working = time.monotonic(), []
    endings = dict.fromkeys(stages, Outcome("passed"))
    try:
        for stage in stages:
            count = report.header["workers"] if stage in _IN_PARALLEL else 1
            working += [_Worker(report, stage, index, command, scratch) for index in range(count)]
        while working and time.monotonic() < end:
            time.sleep(0.05)
            for worker in [worker for worker in working if worker.process.poll() is not None]:
                working.remove(worker)
                if worker.process.returncode == 0:
                    continue
                if worker.settle("crashed"):
                    working.append(_Worker(report, worker.stage, worker.index, command, scratch))
                else:  # another would get no further
                    endings[worker.stage] = Outcome("crashed", worker.last_words())
    except BaseException:
        endings = dict.fromkeys(stages, Outcome("unfinished", "It was interrupted."))
        raise
    finally:
        for worker in working:
            worker.settle("unfinished")
            if endings[worker.stage].status == "passed":
                endings[worker.stage] = Outcome("unfinished", "Its time ran out. Raise --minutes.")
        for stage, outcome in endings.items():
            figures = {"seconds": time.monotonic() - began}
            report.add(stage, "", WHOLE_STAGE, outcome._replace(figures=figures))


class _Worker:
    def __init__(
        self, report: Report, stage: str, index: int, command: Sequence[str], scratch: Path
    ) -> None:
        self.report, self.stage, self.index = report, stage, index
        self.log = scratch / f"{stage}-{index}.log"
        variables = {"TMPDIR": str(scratch)}
        if stage in _IN_PARALLEL:
            variables["OMP_NUM_THREADS"] = "1"
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, str(report.path.resolve()), stage, str(index)],
                cwd=ROOT,
                env=os.environ | variables,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    def settle(self, status: Status) -> bool:
        """Ends the worker, and the item that it was on. Returns whether it had reached any."""
        # The lock keeps it from dying in the middle of a line.
        with self.report.locked(), suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a hung GPU can keep a killed process alive
            self.process.wait(5)
        own = [r for r in self.report.records(self.stage) if r.process == self.process.pid]
        for record in own:
            if record.outcome.status == "started":
                self.report.add(*record[:3], Outcome(status, self.last_words()))
        return bool(own)

    def last_words(self) -> str:
        tail = self.log.read_text(errors="replace")[-_LOG_TAIL:]
        return f"The worker ended with status {self.process.returncode}.\n{tail}".strip()
