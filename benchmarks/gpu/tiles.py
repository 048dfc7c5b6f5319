"""Proposes other tile sizes to try, and writes a report's best into the kernels' table."""

import json
from pathlib import Path

from benchmarks.gpu.report import OURS, Record, Report, ReportError
from k3_kernels.triton_tiles import TABLE, Row, Tiles, read_rows

# A smaller gain may be noise.
_LEAST_GAIN = 1.03

_STAGES, _WARPS = (1, 2, 3, 4, 5), (2, 4, 8, 16)
_PER_THREAD = (8, 16, 32, 64, 128)
_SPLIT = {
    "heads": (16, 32, 64),
    "keys": (16, 32, 64, 128),
    "strip": (32, 64, 128),
    "resident": (1, 2, 3, 4),
    "warps": _WARPS,
    "stages": _STAGES,
}
_EXPERTS = {"outputs": (32, 64, 128, 256), "tokens": (16, 32, 64, 128), "warps": _WARPS}
_KEYS = {"keys": (32, 64, 128, 256), "warps": _WARPS, "stages": _STAGES}
# The values that each size may take. A tile of `mla_flash` has at most `mla_expand`'s 128 keys.
CHOICES = {
    "attn_res_few": {"entries": (1, 2, 4, 8), "per_thread": _PER_THREAD},
    "attn_res_many": {"entries": (1, 2, 4), "per_thread": _PER_THREAD},
    "attn_res_score": {"block": (32, 64, 128), "warps": _WARPS, "stages": _STAGES},
    "attn_res_blend": {"per_thread": _PER_THREAD, "strip_per_thread": (16, 32, 64, 128)},
    "kda_decode": {"per_thread": (32, 64, 128)},
    "kda_prepare": {"warps": (4, 8)},
    "kda_scan": {"stages": _STAGES},
    "mla_split_few_heads": _SPLIT | {"heads": (16,)},
    "mla_split_many_heads": _SPLIT,
    "mla_expand": {"ranks": (32, 64, 128), "warps": (4, 8), "stages": _STAGES},
    "mla_flash": {
        "queries": (32, 64, 128, 256),
        "keys": (32, 64, 128),
        "warps": _WARPS,
        "stages": _STAGES,
    },
    "indexer_decode": _KEYS,
    "indexer_prefill": _KEYS | {"columns": (64, 128, 256)},
    "experts_few": _EXPERTS | {"stages": _STAGES},
    "experts_many": _EXPERTS | {"stages": _STAGES},
}


def neighbours(launch: str, tiles: Tiles) -> list[tuple[str, Tiles]]:
    """Returns, with names, the tiles that are one step away. A second sweep goes a step further."""
    choices, found = CHOICES[launch], []
    moves = [(size,) for size in choices]
    if "warps" in list(choices)[1:]:  # a tile and its warps may only pay together
        moves.append((next(iter(choices)), "warps"))
    for sizes in moves:
        larger = {s: min((n for n in choices[s] if n > tiles[s]), default=0) for s in sizes}
        smaller = {s: max((n for n in choices[s] if n < tiles[s]), default=0) for s in sizes}
        found += [change for change in (larger, smaller) if all(change.values())]
    return [(f"{launch} {_spell(change)}", {**tiles, **change}) for change in found]


def winners(report: Report) -> dict[str, tuple[Record, float]]:
    """Returns each launch's fastest tiles and their gain, if they beat those that were in use."""
    timed = [r for r in report.records("sweep") if r.outcome.figures.get("seconds")]
    before = {r.case: r.outcome.figures["seconds"] for r in timed if r.item == OURS}
    best: dict[str, tuple[Record, float]] = {}
    for record in timed:
        gain = before.get(record.case, 0) / record.outcome.figures["seconds"]
        for launch in record.outcome.tiles if record.outcome.status == "passed" else ():
            if gain > (best[launch][1] if launch in best else _LEAST_GAIN):
                best[launch] = record, gain
    return best


def adopt(report: Report, table: Path = TABLE) -> list[str]:
    """Changes the row of the report's GPU, and returns a line for each change."""
    architecture, rows = report.header["architecture"], read_rows(table)
    if report.header["rehearsal"]:
        raise ReportError(f"{report.path} is of a rehearsal, whose times say nothing of a GPU.")
    if not architecture.startswith(("sm_", "gfx")):
        raise ReportError(f"{report.path} names no GPU's architecture, but {architecture!r}.")
    row, lines = dict(rows.get(architecture, {})), []
    for launch, (record, gain) in winners(report).items():
        tiles, default = record.outcome.tiles[launch], rows["default"].get(launch, {})
        fits = default and tiles.keys() == default.keys()
        if not fits or any(n not in CHOICES[launch].get(s, [default[s]]) for s, n in tiles.items()):
            raise ReportError(f"{report.path} has tiles that this version lacks: {record.item}.")
        row[launch] = {size: n for size, n in tiles.items() if n != default[size]}
        sizes = _spell(tiles)
        lines.append(f"{architecture} {launch} {sizes}: {gain:.2f} times as fast on {record.case}")
    if lines:
        rows[architecture] = {launch: tiles for launch, tiles in row.items() if tiles}
        table.write_text(_format(rows))
    return lines


def _spell(tiles: Tiles) -> str:
    return " ".join(f"{size}={value}" for size, value in tiles.items())


def _format(rows: dict[str, Row]) -> str:
    """Writes JSON with one launch on a line."""

    def block(name: str) -> str:
        lines = [f'    "{launch}": {json.dumps(tiles)}' for launch, tiles in rows[name].items()]
        return f"  {json.dumps(name)}: {{\n" + ",\n".join(lines) + "\n  }"

    return "{\n" + ",\n".join(map(block, rows)) + "\n}\n"
