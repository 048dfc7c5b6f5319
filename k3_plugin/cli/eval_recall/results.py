"""Adds up the trials, and shows them as heat maps for a terminal and for a browser."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from k3_plugin.cli.eval_recall.asking import Trial
from k3_plugin.cli.reporting.page import Cell, heat_map, page, section, tag
from k3_plugin.cli.reporting.text import table

_BLOCKS = " ░▒▓█"


class Grid(NamedTuple):
    title: str
    columns: list[str]
    rows: list[tuple[str, list[Cell | None]]]


def recall(trials: Sequence[Trial], warm: bool) -> float:
    return fmean(trial.correct for trial in trials if trial.warm == warm)


def as_text(trials: Sequence[Trial]) -> Iterator[str]:
    def shaded(cell: Cell | None) -> str:
        return "" if cell is None else f"{cell.text} {_BLOCKS[int(cell.shade * 4)] * 2}"

    for grid in _grids(trials):
        rows = [[f"  {label}", *map(shaded, cells)] for label, cells in grid.rows]
        yield table([[grid.title, *grid.columns], *rows]) + "\n"
    yield from _remarks(trials)


def as_page(model: str, trials: Sequence[Trial]) -> str:
    sections = [
        section(grid.title, "Right answers, by length.", heat_map("", grid.columns, grid.rows))
        for grid in _grids(trials)
    ]
    if misses := [trial for trial in trials if not trial.correct]:
        listing = "\n".join(
            f"{t.length:,} tokens, turn {t.turn}, {_cache(t.warm)}: {t.question}\n"
            f"  wanted: {t.answer}\n  got: {t.reply}"
            for t in misses
        )
        body = tag("div", listing, class_="text")
        sections.append(section("Misses", "Each reply that lacks its answer.", body))
    return page(f"Recall of {model}", (tag("p", line) for line in _remarks(trials)), sections)


def _grids(trials: Sequence[Trial]) -> Iterator[Grid]:
    lengths = sorted({trial.length for trial in trials})
    for axis in ("depth", "turn"):
        values = sorted({getattr(t, axis) for t in trials}, key=lambda n: (n is None, n))
        for warm in (False, True):
            rows = []
            for value in values:
                row = [t for t in trials if t.warm == warm and getattr(t, axis) == value]
                label = "unknown" if value is None else f"{value}{'%' * (axis == 'depth')}"
                cells = [_cell([t.correct for t in row if t.length == n]) for n in lengths]
                rows.append((f"{axis} {label}", cells))
            title = f"By {axis}, {_cache(warm)}"
            yield Grid(title, [f"{length:,} tokens" for length in lengths], rows)


def _cell(outcomes: Sequence[bool]) -> Cell | None:
    return Cell(fmean(outcomes), f"{sum(outcomes)}/{len(outcomes)}") if outcomes else None


def _cache(warm: bool) -> str:
    return "warm" if warm else "cold"


def _remarks(trials: Sequence[Trial]) -> Iterator[str]:
    yield (
        f"Recall over {len(trials) // 2} questions: "
        f"{recall(trials, warm=False):.1%} cold, {recall(trials, warm=True):.1%} warm."
    )
    if cut := sum(trial.cut_off and not trial.correct for trial in trials):
        yield f"{cut} of the wrong replies were cut off. Raise --max-tokens."
    if not any(trial.cached_tokens for trial in trials if trial.warm):
        yield "The server reported no cache hit, so the warm runs may have been cold."
