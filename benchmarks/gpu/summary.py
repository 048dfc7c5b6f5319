"""Prints a report: the figures first, and last whatever went wrong."""

from itertools import groupby
from textwrap import indent

from benchmarks.gpu.report import COPY, OURS, WHOLE_STAGE, Outcome, Record, Report, tally
from benchmarks.gpu.tiles import winners

# These only prepare and tune, so it is no failure if their time runs out.
_OPTIONAL = ("compile", "sweep")
_MOST_PROBLEMS = 12


def problems(report: Report) -> list[Record]:
    records = report.records()
    ended = {record.stage for record in records if record.item == WHOLE_STAGE}
    absent = Outcome("unfinished", "The run ended before this stage did.")
    records += [
        Record(stage, "", WHOLE_STAGE, 0, absent)
        for stage in report.header["stages"]
        if stage not in ended
    ]
    tested = [record for record in records if record.stage in ("tests", "graphs")]
    if report.header.get("tests") and tested and all(r.item == WHOLE_STAGE for r in tested):
        records.append(tested[0]._replace(outcome=Outcome("failed", "--tests chose no test.")))
    return [
        record
        for record in records
        if record.outcome.status not in ("passed", "skipped")
        and not (record.outcome.status == "unfinished" and record.stage in _OPTIONAL)
    ]


def summarize(report: Report) -> str:
    header = report.header
    lines = [f"\n{header['gpu']}; {header['versions']}"]
    if header["rehearsal"]:
        lines.append("This is a rehearsal. Its times say nothing of a GPU.")
    for stage in ("slice", "copies", "timing"):
        lines += _figures([r for r in report.records(stage) if r.item != WHOLE_STAGE])
    lines += _best_tiles(report)
    lines.append("")
    cut_short = {r.stage for r in report.records() if r.outcome.status == "unfinished"}
    for stage in header["stages"]:
        lines.append(f"{stage}: {tally(report, stage)}{', and cut short' * (stage in cut_short)}")

    found = problems(report)
    for stage, case, item, _, outcome in found[:_MOST_PROBLEMS]:
        status = "was running when the run ended" if outcome.status == "started" else outcome.status
        lines.append(f"\n{status.upper()}: {', '.join(filter(None, (stage, case, item)))}")
        lines += [indent(line, "    ") for line in outcome.detail.splitlines()[-6:]]
    if len(found) > _MOST_PROBLEMS:
        lines.append(f"\nThe report has {len(found) - _MOST_PROBLEMS} more problems.")
    return "\n".join(lines)


def _figures(records: list[Record]) -> list[str]:
    lines, bandwidth = [], next((_rate(r, "bytes") for r in records if r.case == COPY), 0.0)
    for case, group in groupby(records, lambda record: record.case):
        lines.append(f"\n{case}")
        ours = 0.0
        for record in group:
            figures = record.outcome.figures
            seconds, text = figures.get("seconds", 0.0), ""
            if seconds:
                text = f"{seconds * 1e3:10.3f} ms"
            if rate := _rate(record, "bytes"):
                text += f"{rate / 1e9:7.0f} GB/s"
                text += f" ({rate / bandwidth:4.0%} of a copy)" if bandwidth else ""
            if rate := _rate(record, "flops"):
                text += f"{rate / 1e12:7.1f} TFLOP/s"
            if record.item == OURS:
                ours = seconds
            elif ours and seconds:
                text += f"  ours is {seconds / ours:.2f}x as fast"
            remark = (record.outcome.detail.splitlines() or [""])[-1]
            status = "" if record.outcome.status == "passed" else f"{record.outcome.status}: "
            lines.append(f"  {record.item:<14}{text}  {status}{remark}".rstrip())
    return lines


def _rate(record: Record, amount: str) -> float:
    figures = record.outcome.figures
    return figures.get(amount, 0) / figures["seconds"] if figures.get("seconds") else 0.0


def _best_tiles(report: Report) -> list[str]:
    lines = [
        f"  {record.item}: {gain:.2f}x as fast on {record.case}"
        for record, gain in winners(report).values()
    ]
    return ["\nBetter tiles, for --adopt", *lines] if lines else []
