"""Adds up the trials, and shows them as heat maps for a terminal and for a browser."""

from collections.abc import Iterator, Sequence
from itertools import product
from statistics import fmean

from k3_plugin.cli.eval_recall.asking import Trial
from k3_plugin.cli.reporting.page import Cell, HeatMap, render_page
from k3_plugin.cli.reporting.text import table

_BLOCKS = " ░▒▓█"
_RUNS = {False: "cold", True: "warm"}


def recall(trials: Sequence[Trial]) -> dict[str, float]:
    """Returns the share of right answers among the cold trials, and among the warm ones."""
    return {run: fmean(t.correct for t in trials if t.warm == warm) for warm, run in _RUNS.items()}


def as_text(trials: Sequence[Trial]) -> Iterator[str]:
    def shaded(cell: Cell | None) -> str:
        return "" if cell is None else f"{cell.text} {_BLOCKS[int(cell.shade * 4)] * 2}"

    for title, _, columns, rows, _ in _heat_maps(trials):
        body = [[f"  {label}", *map(shaded, cells)] for label, cells in rows.items()]
        yield table([[title, *map(str, columns)], *body]) + "\n"
    yield from _remarks(trials)


def as_page(model: str, trials: Sequence[Trial]) -> bytes:
    misses = [trial for trial in trials if not trial.correct]
    stacks = [[heat_map] for heat_map in _heat_maps(trials)]
    return render_page(f"Recall of {model}", remarks=_remarks(trials), stacks=stacks, misses=misses)


def _heat_maps(trials: Sequence[Trial]) -> Iterator[HeatMap]:
    lengths = sorted({trial.length for trial in trials})
    columns = [f"{length:,} tokens" for length in lengths]
    for (axis, unit), warm in product([("depth", "%"), ("turn", "")], _RUNS):
        rows = {}
        for value in sorted({getattr(t, axis) for t in trials}, key=lambda n: (n is None, n)):
            row = [t for t in trials if t.warm == warm and getattr(t, axis) == value]
            label = f"{axis} unknown" if value is None else f"{axis} {value}{unit}"
            rows[label] = [_cell([t.correct for t in row if t.length == n]) for n in lengths]
        yield HeatMap(f"By {axis}, {_RUNS[warm]}", "Right answers, by length.", columns, rows)


def _cell(outcomes: Sequence[bool]) -> Cell | None:
    return Cell(fmean(outcomes), f"{sum(outcomes)}/{len(outcomes)}") if outcomes else None


def _remarks(trials: Sequence[Trial]) -> Iterator[str]:
    shares = ", ".join(f"{share:.1%} {run}" for run, share in recall(trials).items())
    yield f"Recall over {len(trials) // 2} questions: {shares}."
    if cut := sum(trial.cut_off and not trial.correct for trial in trials):
        yield f"{cut} of the wrong replies were cut off. Raise --max-tokens."
    if not any(trial.cached_tokens for trial in trials if trial.warm):
        yield "The server reported no cache hit, so the warm runs may have been cold."
