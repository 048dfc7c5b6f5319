"""Reads the report of an earlier run, and says what has changed since."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from k3_plugin.cli.reporting.checks import Check
from k3_plugin.cli.verify import signature
from k3_plugin.cli.verify.ledger import Disagreement
from k3_plugin.errors import K3Error

FORMAT = 1
Report = Mapping[str, Any]


def read_report(path: Path) -> Report:
    try:
        report = json.loads(path.read_bytes())  # given bytes, json accepts a byte-order mark
    except OSError as error:
        raise K3Error(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise K3Error(f"{path} is not valid JSON: {error}.") from None
    if problem := _problem(report):
        raise K3Error(f"{path} {problem}. Write one with `k3 verify MODEL --output FILE`.")
    return report


def _problem(report: Any) -> str | None:
    if not isinstance(report, dict) or "format" not in report:
        return "is not a report"
    if report["format"] != FORMAT:
        return f"has format {report['format']!r}, but this release reads {FORMAT}"
    if not isinstance(report.get("versions"), dict):
        return "has no versions"
    if not isinstance(report.get("fingerprint"), str):
        return "has no checkpoint's fingerprint"
    if not isinstance(layers := report.get("signatures"), list) or not layers:
        return "has no signatures of layers"
    for layer, parts in enumerate(layers):
        if not isinstance(parts, dict) or not all(_is_grid(parts.get(p)) for p in signature.PARTS):
            return f"has a damaged signature for layer {layer}"
    return None


def _is_grid(rows: Any) -> bool:
    return (
        isinstance(rows, list)
        and len(rows) == signature.TOKENS
        and all(isinstance(row, list) and len(row) == signature.COLUMNS for row in rows)
        and all(type(n) in (int, float) and abs(n) < math.inf for row in rows for n in row)
    )


def first_change(now: Report, then: Report) -> Disagreement | None:
    for layer, (ours, theirs) in enumerate(
        zip(now["signatures"], then["signatures"], strict=False)
    ):
        for part in signature.PARTS:
            if not (moved := signature.distance(ours[part], theirs[part])) <= signature.TOLERANCE:
                return Disagreement(layer, part, f"its output has moved by {moved:.2g}")
    return None


def compare_reports(now: Report, then: Report) -> Iterator[Check]:
    ours, theirs = now["versions"], then["versions"]
    changed = [
        f"{name} {theirs.get(name)} → {ours.get(name)}"
        for name in {**theirs, **ours}
        if ours.get(name) != theirs.get(name)
    ]
    yield Check("earlier versions", "ok", "; ".join(changed) or "the same")

    if now["fingerprint"] == then["fingerprint"]:
        yield Check("earlier weights", "ok", "the same fingerprint")
    else:
        detail = f"the fingerprint was {then['fingerprint'][:16]}"
        yield Check("earlier weights", "failed", detail, "These are other weights, or damaged.")

    name, counts = "earlier outputs", [len(report["signatures"]) for report in (now, then)]
    if change := first_change(now, then):
        yield Check(name, "failed", str(change), "Compare the weights, configs and versions.")
    elif counts[0] != counts[1]:
        detail = f"this run covers {counts[0]} layers, and that one {counts[1]}"
        yield Check(name, "failed", detail, "Compare two full runs of one model.")
    else:
        yield Check(name, "ok", f"all {counts[0]} layers agree within {signature.TOLERANCE:g}")
