"""Runs our kernels, their peers and other tile sizes on each case, and compares the results.

The stage `compile` only runs them, in many processes at once, which fills Triton's cache. Then
`timing` and `sweep` time them, alone on the GPU.
"""

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from unittest import mock

import torch
import triton
from torch import Tensor

from benchmarks.gpu.case import Case, Trial, difference, worst_row_difference
from benchmarks.gpu.peers import MissingPeerError
from benchmarks.gpu.report import COPY, OURS, Outcome, Report
from benchmarks.gpu.suite import real_cases, tiny_cases
from benchmarks.gpu.tiles import neighbours
from benchmarks.gpu.timers import gpu_seconds
from benchmarks.gpu.worker import Item, Work
from k3_kernels.triton_runtime import current_gpu
from k3_kernels.triton_tiles import Tiles

# A few roundings to bf16 stay well below this. A peer called wrongly does not.
_AGREEMENT = 0.03
_MILLISECONDS = {"compile": 0, "timing": 400, "sweep": 120}


def run(work: Work) -> None:
    if work.rehearsal:
        # Peers tune by timing on a GPU. Here any one configuration will do.
        triton.runtime.Autotuner.prune_configs = lambda self, kwargs: self.configs[:1]
        triton.runtime.Autotuner._bench = lambda *args, **kwargs: [0.0] * 3
    with torch.no_grad():
        work.do(_without_crashes(_items(work), work.report))


def _without_crashes(items: Iterator[Item], report: Report) -> Iterator[Item]:
    """Skips what crashed or hung before. Every item of a case also runs ours, to compare with."""
    crashed = {(r.case, r.item) for r in report.records() if r.outcome.status == "crashed"}
    skipped = Outcome("skipped", "It crashed earlier, or ours did.")
    for item in items:
        is_safe = crashed.isdisjoint({(item.case, item.name), (item.case, OURS)})
        yield item if is_safe else item._replace(run=lambda: skipped)


def _items(work: Work) -> Iterator[Item]:
    if work.stage == "timing":
        yield Item(COPY, "torch", partial(_copy, work))
    if work.stage != "sweep":
        # The interpreter gets the peers' bf16 products wrong.
        for contest in _contests(work, tiny_dtype=torch.float32):
            yield Item(contest.case.name, OURS, contest.ours)
            for name, build in contest.case.peers.items():
                yield Item(contest.case.name, name, partial(contest.rival, build))
    if work.stage != "timing":
        for contest in _contests(work, tiny_dtype=torch.bfloat16):
            if contest.case.swept:
                yield Item(contest.case.name, OURS, contest.ours)
            for launch in contest.case.swept:
                others = neighbours(launch, current_gpu().row[launch])
                for name, tiles in others[:1] if work.rehearsal else others:
                    yield Item(contest.case.name, name, partial(contest.with_tiles, launch, tiles))


def _contests(work: Work, tiny_dtype: torch.dtype) -> Iterator["Contest"]:
    suite = tiny_cases(work.device, tiny_dtype) if work.rehearsal else real_cases(work.device)
    for op in work.report.header["ops"]:
        for number, build in enumerate(suite[op], 1):
            torch.manual_seed(0)
            try:
                contest = Contest(build(), _MILLISECONDS[work.stage])
            except Exception:  # most likely the GPU's memory is short, and a later case may fit
                failure = Outcome("failed", traceback.format_exc(limit=-6))
                work.report.add(work.stage, f"{op}, case {number}", "making its inputs", failure)
            else:
                yield contest


def _copy(work: Work) -> Outcome:
    source = torch.randn(2**10 if work.rehearsal else 2**28, device=work.device)
    seconds = gpu_seconds(partial(torch.empty_like(source).copy_, source), False, 400)
    return Outcome("passed", figures={"seconds": seconds, "bytes": 2 * source.nbytes})


@dataclass(frozen=True)
class Contest:
    case: Case
    milliseconds: int  # to time each contender for; 0 only compares them

    @cached_property
    def _expected(self) -> Tensor:
        return self.case.ours().result()

    def ours(self) -> Outcome:
        """Runs ours twice on the same input, so a result that changes shows a race."""
        if self.case.reference:
            error = worst_row_difference(self._expected, self.case.reference())
            if not error <= _AGREEMENT:
                return Outcome("failed", f"It differs from the reference kernels by {error:.1e}.")
        return self._enter(self.case.ours)

    def rival(self, build: Callable[[], Trial]) -> Outcome:
        self._expected  # noqa: B018 (computed first, or our failure would count as the rival's)
        try:
            return self._enter(build)
        except (MissingPeerError, triton.OutOfResources) as reason:
            return Outcome("skipped", str(reason))
        except Exception as reason:  # a rival that cannot run is no fault of our kernels
            return Outcome("skipped", f"It failed: {type(reason).__name__}: {str(reason)[-300:]}")

    def with_tiles(self, launch: str, tiles: Tiles) -> Outcome:
        self._expected  # noqa: B018 (computed first, with the table's own tiles)
        with mock.patch.dict(current_gpu().row, {launch: tiles}):
            return self.rival(self.case.ours)._replace(tiles={launch: dict(tiles)})

    def _enter(self, build: Callable[[], Trial]) -> Outcome:
        case, trial = self.case, build()
        compare = worst_row_difference if build is case.ours else difference
        error = compare(trial.result(), self._expected)
        if not error <= _AGREEMENT:
            return Outcome("failed", f"It differs from the first run of ours by {error:.1e}.")
        figures = {"difference": error, "bytes": case.bytes_moved, "flops": case.flops}
        if self.milliseconds:
            figures["seconds"] = gpu_seconds(trial.run, case.in_graph, self.milliseconds)
        return Outcome("passed", figures=figures)
